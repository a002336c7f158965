from drynpu.device import missing as _missing
from drynpu.device.testing.distributed import init_pg, with_comms
from drynpu.device.testing.skips import skipIfUnsupportMultiNPU

__getattr__ = _missing.attribute_hook(__name__)
