from drynpu import missing as _missing
from drynpu.npu.testing.distributed import init_pg, with_comms
from drynpu.npu.testing.skips import skipIfUnsupportMultiNPU

__getattr__ = _missing.attribute_hook(__name__)
