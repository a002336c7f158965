from torch.multiprocessing.reductions import rebuild_storage_filename, shared_cache, storage_from_cache

from drynpu import missing as _missing
from drynpu.npu.patches import share_between_processes as _add_reductions_methods
from drynpu.npu.reductions import (
    _npu_reduce_event,
    _npu_reduce_storage,
    _npu_reduce_tensor,
    rebuild_npu_event,
    rebuild_npu_tensor,
)

__getattr__ = _missing.attribute_hook(__name__)
__all__ = ["rebuild_npu_event", "rebuild_npu_tensor"]
