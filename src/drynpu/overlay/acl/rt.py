from drynpu.machine import acl as _acl
from drynpu.machine.acl import get_device_count, memcpy

__getattr__ = _acl.attribute_hook(__name__)
