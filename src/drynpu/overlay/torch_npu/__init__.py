"""drynpu's stand-in for the vendor's torch_npu. It only re-exports; the code lives in `drynpu`."""

import _drynpu_overlay

with _drynpu_overlay.collector_paused():
    _drynpu_overlay.import_drynpu()

    from drynpu.findings import record as _record

    _record.join_the_run()

    from drynpu import boot as _boot
    from drynpu import missing as _missing
    from drynpu import ops as _ops
    from drynpu.npu import older as _older
    from drynpu.npu import transfer as _transfer
    from drynpu.npu.patches import UNSUPPORTED_DTYPES as unsupported_dtype
    from drynpu.ops.formats import Format
    from torch_npu import npu, utils
    from torch_npu.version import __version__

    __getattr__ = _missing.attribute_hook(__name__, ParallelStore="drynpu.npu.utilities.parallel_store:ParallelStore")

    _boot.boot(npu)
    globals().update(_ops.exports())
    _missing.adopt(__name__)
    _older.apply()
    _transfer.follow_environment()
