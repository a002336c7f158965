from drynpu.device import missing as _missing
from drynpu.device.utilities.saving import save_async

__getattr__ = _missing.attribute_hook(__name__)
