from drynpu.device import missing as _missing
from drynpu.device.runtime.options import is_jit_compile_false, set_compile_mode

__getattr__ = _missing.attribute_hook(__name__)
