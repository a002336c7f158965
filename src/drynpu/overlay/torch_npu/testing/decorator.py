from drynpu import missing as _missing
from drynpu.npu.testing.variants import Dtypes, Formats, instantiate_tests

__getattr__ = _missing.attribute_hook(__name__)
