from drynpu.hccl.functions import is_hccl_available, reinit_process_group
