"""Breaks one API on the npu alone, in every Python that has this folder on its path. For `score_verify.py`.

PLANTED_FAULT is "KIND API", or several with semicolons. It shares no code with the faults that `drynpu verify` plants.
A call is spoilt if one of its tensors is on the npu, or if it has none and the process has the device.
"""

import contextlib
import copy
import enum
import functools
import importlib.abc
import importlib.util
import inspect
import os
import pkgutil
import sys


def devices_in(value, seen, depth=0):
    torch = sys.modules["torch"]
    if id(value) in seen or depth > 6 or len(seen) > 3000 or inspect.isroutine(value) or inspect.isclass(value):
        return set()
    seen.add(id(value))
    if isinstance(value, torch.Tensor | torch.UntypedStorage):
        with torch._C.DisableTorchFunction():
            return {value.device.type}
    if isinstance(value, dict | list | tuple):
        parts = list(value.values() if isinstance(value, dict) else value)
    else:
        parts = [] if inspect.ismodule(value) else list(object.__getattribute__(value, "__dict__").values())
    found = set()
    for part in parts:
        with contextlib.suppress(AttributeError):
            found |= devices_in(part, seen, depth + 1)
    return found


def is_hit(*arguments):
    devices = devices_in(arguments, set()) - {"meta"}
    return "npu" in devices if devices else "torch_npu" in sys.modules


def spoil_one_attribute(value):
    state = getattr(value, "__dict__", {})
    plain = (bool, int, float, str, sys.modules["torch"].Tensor)
    for name in sorted(state, key=lambda name: name.startswith("_")):
        if isinstance(state[name], plain):
            state[name] = wrong(state[name])
            return True
    return False


def wrong(value):
    """In one detail, where it has details."""
    if isinstance(value, sys.modules["torch"].Tensor):
        return ~value if value.dtype == sys.modules["torch"].bool else value + 1
    if isinstance(value, enum.Enum):
        return None
    if isinstance(value, bool) or value is None:
        return not value
    if isinstance(value, int | float | str):
        return value + ("x" if isinstance(value, str) else 1)
    if isinstance(value, list | tuple) and value:
        changed = [wrong(value[0]), *value[1:]]
        return type(value)(*changed) if hasattr(value, "_fields") else type(value)(changed)
    if type(value) is dict and value:
        return dict(list(value.items())[1:])
    if inspect.isfunction(value):
        return functools.wraps(value)(lambda *args, **kwargs: wrong(value(*args, **kwargs)))
    if inspect.isgenerator(value):
        return (wrong(item) for item in value)
    with contextlib.suppress(Exception):
        if not callable(value) and (other := copy.copy(value)) is not value and spoil_one_attribute(other):
            return other
    return None


def broken(real, kind, is_init=False):
    @functools.wraps(real)
    def wrapper(*args, **kwargs):
        if sys.modules["torch"].compiler.is_dynamo_compiling() or not is_hit(args, kwargs):
            return real(*args, **kwargs)
        if kind == "skips":
            return None
        result = real(*args, **kwargs)
        if kind == "raises" or (is_init and not spoil_one_attribute(args[0])):
            raise RuntimeError("a planted fault")
        return None if is_init else wrong(result)

    return wrapper


def plant(kind, api):
    holder, _, name = api.rpartition(".")
    owner = pkgutil.resolve_name(holder)
    if inspect.ismodule(getattr(owner, name, None)):  # a function that hides its module
        owner = getattr(owner, name)
    real, declared = getattr(owner, name, None), inspect.getattr_static(owner, name, None)
    if inspect.isclass(real) and not isinstance(real, enum.EnumMeta):
        is_a_factory = "__instancecheck__" in vars(type(real)) and type(real).__module__.startswith("torch")
        if is_a_factory or (real.__init__ is object.__init__ and real.__new__ is not object.__new__):
            real.__new__ = staticmethod(broken(real.__new__, kind))
        else:
            real.__init__ = broken(real.__init__, kind, is_init=True)
    elif inspect.isclass(owner) and isinstance(declared, classmethod):
        setattr(owner, name, classmethod(broken(declared.__func__, kind)))
    elif inspect.isclass(owner) and inspect.isdatadescriptor(declared):
        setattr(owner, name, property(broken(lambda self: declared.__get__(self), kind), declared.__set__))
    elif inspect.isroutine(real) and inspect.isclass(owner):
        setattr(owner, name, (staticmethod if isinstance(declared, staticmethod) else lambda f: f)(broken(real, kind)))
    elif callable(real) and not inspect.isclass(real):
        vars(owner)[name] = broken(real, kind)
    elif real is not None and is_hit():
        setattr(owner, name, wrong(real))
    elif real is None:
        raise LookupError(f"{api} is no attribute of its class")


class AfterTorch(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)
        run = spec.loader.exec_module

        def exec_module(module):
            run(module)
            for fault in os.environ["PLANTED_FAULT"].split(";"):
                plant(*fault.split())

        spec.loader.exec_module = exec_module
        return spec


if "PLANTED_FAULT" in os.environ:
    sys.meta_path.insert(0, AfterTorch())
