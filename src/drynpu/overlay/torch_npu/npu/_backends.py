from drynpu.device import missing as _missing
from drynpu.device.runtime.properties import get_soc_version

__getattr__ = _missing.attribute_hook(__name__)
