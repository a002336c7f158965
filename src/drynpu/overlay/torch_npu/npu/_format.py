from drynpu import missing as _missing
from drynpu.ops.formats import Format

__getattr__ = _missing.attribute_hook(__name__)
