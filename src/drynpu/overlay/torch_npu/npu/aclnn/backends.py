from drynpu.device import missing as _missing
from drynpu.device.runtime.backends import version

__getattr__ = _missing.attribute_hook(__name__)
