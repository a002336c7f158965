from torch._C._distributed_c10d import _verify_params_across_processes

from drynpu.hccl.process_group import ProcessGroupHCCL
from drynpu.npu.utilities.parallel_store import ParallelStore
