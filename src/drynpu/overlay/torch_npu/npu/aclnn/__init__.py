import sys

from drynpu import missing as _missing
from drynpu.npu.aclnn import AclnnModule, flags, set_flags
from drynpu.npu.backends import version

__getattr__ = _missing.attribute_hook(__name__)
sys.modules[__name__].__class__ = AclnnModule
