from drynpu.device import missing as _missing
from drynpu.device.testing.variants import Dtypes, Formats, instantiate_tests

__getattr__ = _missing.attribute_hook(__name__)
