from drynpu.device import missing as _missing
from drynpu.device.testing.case import TestCase, run_tests

__getattr__ = _missing.attribute_hook(__name__)
