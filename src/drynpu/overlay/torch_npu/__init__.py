"""drynpu's stand-in for the vendor's torch_npu. It only re-exports; the code lives in `drynpu.device`."""

import _drynpu_overlay

_drynpu_overlay.import_drynpu()

from drynpu.findings import record as _record

_record.join_the_run()

from drynpu.device import boot as _boot
from drynpu.device import missing as _missing
from drynpu.device import ops as _ops
from drynpu.device import transfer as _transfer
from drynpu.device.ops import communicating as _communicating
from drynpu.device.ops.formats import Format
from drynpu.device.patches import UNSUPPORTED_DTYPES as unsupported_dtype
from torch_npu import npu, utils
from torch_npu.version import __version__

__getattr__ = _missing.attribute_hook(__name__, ParallelStore="drynpu.device.utilities.parallel_store:ParallelStore")

_boot.boot(npu)
globals().update(_ops.exports(), **_communicating.exports())
_transfer.follow_environment()
