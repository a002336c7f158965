"""The API under test: what kind of thing it is, and how to stand between it and its callers."""

from __future__ import annotations

import contextlib
import ctypes
import dis
import enum
import functools
import gc
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from drynpu.consistency.worker.describe import walk
from drynpu.consistency.worker.literals import literal

# It is given the real function, and a call's arguments. A method's first is its receiver.
Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_MISSING = object()
_CLASS_METHODS = (classmethod, types.ClassMethodDescriptorType)
_NO_WORK = frozenset(["RESUME", "NOP", "LOAD_CONST", "RETURN_VALUE", "RETURN_CONST", "COPY_FREE_VARS"])


class Subject:
    """`kind` is function, method, class, property (of an instance), constant or module."""

    def __init__(self, name: str) -> None:
        found, parts = walk(name), name.split(".")
        self.name, self.member = name, parts[-1]
        # An attribute that __init__ sets is not on the class.
        self.parent: Any = [None, *found][len(parts) - 1]
        self.target: Any = [*found, _MISSING][len(parts) - 1]
        self.owner: Any = self.parent if inspect.isclass(self.parent) else None
        self.declared: Any = self.target
        if self.owner:
            declared = (vars(cls)[self.member] for cls in self.owner.__mro__ if self.member in vars(cls))
            self.declared = next(declared, self.target)
        self.kind = self._kind()

    def _kind(self) -> str:
        target, declared = self.target, self.declared
        if inspect.ismodule(target):
            return "module"
        if inspect.isclass(target):
            return "constant" if isinstance(target, enum.EnumMeta) or hasattr(target, "__entries") else "class"
        binds = self.owner and hasattr(type(declared), "__get__")
        if callable(target) and type(target).__module__ not in ("typing", "types"):
            return "method" if binds and not isinstance(declared, (staticmethod, *_CLASS_METHODS)) else "function"
        is_field = self.owner and self.member in getattr(self.owner, "__dataclass_fields__", ())
        return "property" if target is _MISSING or is_field or (binds and target is declared) else "constant"

    @property
    def function(self) -> Any:
        """What holds the API's code, parameters and annotations."""
        if self.kind == "class":
            return getattr(self.target, self._constructor or "__init__")
        return getattr(self.declared, "fget", None) or self.target

    @property
    def original(self) -> Any:
        """The function behind any wrappers, even those that do not say what they wrap."""
        function = inspect.unwrap(self.function) if callable(self.function) else self.function
        name = self._constructor if self.kind == "class" else self.member
        if inspect.isfunction(function) and not str(function.__module__).startswith("torch."):
            with contextlib.suppress(ValueError):
                seen = inspect.getclosurevars(function)
                held = [*seen.nonlocals.values(), *seen.globals.values(), *(function.__kwdefaults__ or {}).values()]
                return next((one for one in held if getattr(one, "__name__", None) == name), function)
        return function

    @property
    def _constructor(self) -> str:
        # A class that decides for itself what its instances are may make one of another class, and skip __init__.
        meta = type(self.target)
        is_a_factory = meta.__module__.startswith("torch") and "__instancecheck__" in vars(meta)
        for cls in self.target.__mro__:
            for name in ("__new__", "__init__") if is_a_factory else ("__init__", "__new__"):
                own = vars(cls).get(name)
                if inspect.isfunction(getattr(own, "__func__", own)) or type(own).__name__ == "instancemethod":
                    return name if cls.__module__ != "typing" else ""
        return ""

    @property
    def module(self) -> Any:
        holder = self.target if self.kind == "class" else self.original
        home = sys.modules.get(getattr(holder, "__module__", None) or getattr(self.parent, "__module__", None) or "")
        return home if home and home.__name__.startswith("torch") else [*filter(inspect.ismodule, walk(self.name))][-1]

    @property
    def does_nothing(self) -> bool:
        """As an abstract method does, or a hook that is there to be overridden."""
        code = getattr(self.original, "__code__", None)
        steps = list(dis.get_instructions(code)) if code else []
        return bool(steps) and all(s.opname in _NO_WORK and (s.argval in (None, 0)) for s in steps)

    @property
    def can_be_watched(self) -> bool:
        return self.kind in ("function", "method", "property") or (self.kind == "class" and bool(self._constructor))

    @property
    def initialises(self) -> bool:
        """Whether what `intercepted` sees is `__init__`, whose result is its first argument."""
        return self.kind == "class" and self._constructor == "__init__"

    @contextlib.contextmanager
    def intercepted(self, around: Around) -> Iterator[None]:
        def wrapping(real: Callable[..., Any]) -> Callable[..., Any]:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if torch.compiler.is_dynamo_compiling():
                    return real(*args, **kwargs)
                return around(real, args, kwargs)

            with contextlib.suppress(AttributeError, TypeError):
                functools.update_wrapper(wrapper, real)
            return wrapper

        holder, member, declared = self.parent, self.member, self.declared
        replacement: Any
        if self.kind == "class" and self._constructor:
            holder, member, replacement = self.target, self._constructor, wrapping(self.function)
            replacement = replacement if self.initialises else staticmethod(replacement)
        elif self.kind == "class":
            replacement = _stand_in(self.target, wrapping(self.target))
        elif self.kind == "property":
            replacement = self._property(wrapping)
        elif self.kind == "constant":
            replacement = around(lambda: self.target, (), {})
        elif self.owner and isinstance(declared, _CLASS_METHODS):
            replacement = classmethod(wrapping(lambda cls, *a, **k: declared.__get__(None, cls)(*a, **k)))
        else:
            replacement = wrapping(self.target)
        if not (inspect.ismodule(holder) or inspect.isclass(holder)):  # a member of an instance
            is_its_own = member in getattr(holder, "__dict__", ())
            holder = holder if is_its_own else type(holder)
        if inspect.isclass(holder) and self.kind == "function" and not isinstance(replacement, classmethod):
            replacement = staticmethod(replacement)
        places = [(holder, member)]
        if inspect.ismodule(holder) and not literal(self.target):  # `from module import name` made other names for it
            modules = [module for module in list(sys.modules.values()) if isinstance(module, types.ModuleType)]
            places += [(m, name) for m in modules for name, value in list(vars(m).items()) if self._is(value)]
        before = [(holder, name, vars(holder).get(name, _MISSING)) for holder, name in places]
        try:
            for holder, name in places:
                _assign(holder, name, replacement)
            yield
        finally:
            for holder, name, value in before:
                _assign(holder, name, value)

    def _is(self, value: Any) -> bool:
        return value is self.target or (type(value) is types.MethodType is type(self.target) and value == self.target)

    def _property(self, wrapping: Callable[[Callable[..., Any]], Callable[..., Any]]) -> property:
        declared, member = self.declared, self.member

        def read(instance: Any) -> Any:
            if not inspect.isdatadescriptor(declared) and member in getattr(instance, "__dict__", ()):
                return vars(instance)[member]
            if declared is _MISSING:
                raise AttributeError(member)
            return declared.__get__(instance, type(instance)) if hasattr(declared, "__get__") else declared

        def write(instance: Any, value: Any) -> None:
            vars(instance)[member] = value

        return property(wrapping(read), getattr(declared, "__set__", write))


def _stand_in(real: type, construct: Callable[..., Any]) -> type:
    """For a class whose constructor is compiled."""
    members = {
        "__call__": lambda _, *args, **kwargs: construct(*args, **kwargs),
        "__instancecheck__": lambda _, value: isinstance(value, real),
        "__getattr__": lambda _, name: getattr(real, name),
    }
    return type("StandIn", (type,), members)(real.__name__, (), {})  # type: ignore[no-any-return]


def _assign(holder: Any, name: str, value: Any) -> None:
    if inspect.isclass(holder):
        with contextlib.suppress(TypeError, AttributeError):
            return type.__delattr__(holder, name) if value is _MISSING else type.__setattr__(holder, name, value)
    # A compiled class refuses assignment, and some modules check it.
    members = gc.get_referents(vars(holder))[0] if inspect.isclass(holder) else vars(holder)
    members[name] = value
    if value is _MISSING:
        del members[name]
    if inspect.isclass(holder):
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(holder))
