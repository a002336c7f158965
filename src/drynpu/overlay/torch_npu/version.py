from drynpu import core as _core

__version__ = _core.profile().facts.torch_npu_version
