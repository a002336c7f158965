import sys

from drynpu.device import missing as _missing
from drynpu.device.runtime.aclnn import AclnnModule, flags, set_flags
from drynpu.device.runtime.backends import version

__getattr__ = _missing.attribute_hook(__name__)
sys.modules[__name__].__class__ = AclnnModule
