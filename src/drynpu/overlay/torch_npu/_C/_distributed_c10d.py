from torch._C._distributed_c10d import _verify_params_across_processes

from drynpu.device.hccl.process_group import ProcessGroupHCCL
from drynpu.device.utilities.parallel_store import ParallelStore
