"""`torch_npu.distributed`."""

from torch._C._distributed_c10d import _make_nccl_premul_sum as _make_hccl_premul_sum
from torch.distributed import is_available

from drynpu import missing as _missing
from drynpu.hccl.functions import (
    all_gather_into_tensor_uneven,
    is_hccl_available,
    reduce_scatter_tensor_uneven,
    reinit_process_group,
)
from drynpu.npu.utilities.parallel_store import ParallelStore

__getattr__ = _missing.attribute_hook(__name__)
