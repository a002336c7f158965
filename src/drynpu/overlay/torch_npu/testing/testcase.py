from drynpu import missing as _missing
from drynpu.npu.testing.case import TestCase, run_tests

__getattr__ = _missing.attribute_hook(__name__)
