"""Notes on what the transfer leaves for the user to edit. Each wrapper does what it wraps, and nothing else changes.

torch asks CUDA many things for itself, so a call counts only if it comes from outside torch.
"""

from __future__ import annotations

import atexit
import inspect
import os
import re
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from drynpu import core, enforce
from drynpu.ascend import transfer
from drynpu.ascend.porting import npu_variable_for
from drynpu.ascend.rules import RULES
from drynpu.core.untraced import untraced
from drynpu.findings import record
from drynpu.findings.locate import Place, caller_of_ours, places
from drynpu.state import lifecycle

Function = Callable[..., Any]
Check = Callable[..., None]

# Set by launchers and container images, whatever the device.
_NOT_THE_USERS = re.compile(r".*(ASYNC_ERROR_HANDLING|VERSION|HOME|_DIR)")
_variables: dict[str, Place | None] = {}  # that are still to be noted, each with the line that set it
_noted_variables: set[str] = set()


def watched(function: Function, check: Check) -> Function:
    """`check` gets the call's arguments first."""
    checking: Check = untraced(lambda *args, **kwargs: check(*args, **kwargs))

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            checking(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def note(rule: str, detail: str, /, *_: Any, **__: Any) -> None:
    if caller_of_ours() != "torch":
        enforce.refuse(rule, detail=detail, operator=detail)


def functions_left_to_cuda(module: Any) -> list[str]:
    names = (name for name in module.__all__ if inspect.isfunction(getattr(module, name, None)))
    return [name for name in names if not transfer.replaces(f"{module.__name__}.{name}")]


def check_moving(_: Any, device: Any = None, *args: Any, **kwargs: Any) -> None:
    if isinstance(device, str | torch.device) and str(device).startswith("cuda"):
        note("cuda-device", "the argument of .cuda()")


def check_type(_: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
    if isinstance(dtype, str) and dtype.startswith("torch.cuda."):
        note("cuda-device", repr(dtype))


def check_file_name(name: Any = None, /, *args: Any, **kwargs: Any) -> None:
    if isinstance(name, str) and "cuda" in name:
        note("transfer-renames-file", repr(name))


def check_capability(detail: str, /, *args: Any, **kwargs: Any) -> None:
    if not core.variable("TORCH_NPU_DEVICE_CAPABILITY"):
        note("cuda-capability", detail)


def check_autocast_question(name: str, /, *args: Any, **kwargs: Any) -> None:
    """A library's is noted only when the answer is wrong."""
    if not (args or kwargs) and (torch._C.is_autocast_enabled("npu") or caller_of_ours() == "user"):
        note("cuda-api", f"torch.{name}()")


def check_setting(owner: str, _: Any, name: str, value: Any) -> None:
    """Libraries set these for whatever device there is, and nothing is lost by it."""
    if not name.startswith("_") and caller_of_ours() == "user":
        note("cuda-setting", f"{owner}.{name}")


def answer_traced_is_cuda(answer: Function, tensor: Any, translator: Any) -> Any:
    place = translator.f_code.co_filename, translator.lineno or 0
    is_torchs = str(translator.f_globals.get("__name__")).partition(".")[0] == "torch"
    if (
        tensor.device is not None
        and tensor.device.type == "npu"
        and not is_torchs
        and not enforce.is_allowed("cuda-test")
    ):
        rule = RULES["cuda-test"]
        record.add(rule, "is_cuda", partial(rule.summary.format, detail="is_cuda under torch.compile"), [place])
    return answer(tensor, translator)


class _CudaWanted:
    """The result of `torch.cuda._lazy_init`, which torch's C++ calls when a CUDA device has reached it unconverted.

    It would do so only once. It lets go of this just after noting that it has, which is the moment to make it forget.
    """

    def __init__(self) -> None:
        self._forget = core.native.require_cuda_init

    def __del__(self) -> None:
        self._forget()


def noting_unconverted_devices(initialize: Function) -> Function:
    @wraps(initialize)
    @untraced
    def _lazy_init() -> _CudaWanted:
        initialize()
        note("cuda-device", "an argument that the transfer does not convert")
        return _CudaWanted()

    return _lazy_init


def watch_variables() -> None:
    """They are looked at when the device starts, by when a program has set the NPU's own as well."""
    _variables.update(dict.fromkeys(os.environ))
    lifecycle._lazy_call(_note_variables)
    atexit.register(lambda: _note_variables(only_with_a_line=True))


def check_variable(name: Any, value: Any) -> None:
    if npu_variable_for(name := os.fsdecode(name)) and caller_of_ours() != "torch":
        _variables[name] = places()[0]
        if lifecycle.state.initialized:
            _note_variables(os.environ | {name: os.fsdecode(value)})


def _note_variables(environment: Any = os.environ, only_with_a_line: bool = False) -> None:
    while _variables:
        name, place = _variables.popitem()
        own, value = npu_variable_for(name), environment.get(name, "")
        if not own or name in _noted_variables or _NOT_THE_USERS.fullmatch(name) or (only_with_a_line and not place):
            continue
        # With no value, or -1, it is meant to hide the GPUs.
        if value not in ("", "-1") and not any(other.startswith(own) for other in environment):
            _noted_variables.add(name)
            enforce.refuse("cuda-variable", place=place, detail=name, operator=name)
