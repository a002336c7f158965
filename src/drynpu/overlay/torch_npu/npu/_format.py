from drynpu.device import missing as _missing
from drynpu.device.ops.formats import Format

__getattr__ = _missing.attribute_hook(__name__)
