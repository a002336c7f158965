from drynpu import missing as _missing
from drynpu.npu.utilities.saving import save_async

__getattr__ = _missing.attribute_hook(__name__)
