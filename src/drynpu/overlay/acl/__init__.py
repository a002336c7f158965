"""drynpu's stand-in for CANN's Python module. It does not import torch."""

import _drynpu_overlay

_drynpu_overlay.import_drynpu()

from drynpu.machine import acl as _acl

if not _acl.yield_to_namesake():
    from acl import rt
    from drynpu.machine.acl import finalize, get_soc_name, init

    __getattr__ = _acl.attribute_hook(__name__)
