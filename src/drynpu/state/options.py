"""Switches that pick among the card's kernels. They are kept and can be read back; values stay true."""

from __future__ import annotations

import warnings
from enum import IntEnum
from typing import Any

from drynpu import core, missing
from drynpu.state.lifecycle import _lazy_init

_CHOICES = {
    "ACL_PRECISION_MODE": ("allow_fp32_to_fp16", "must_keep_origin_dtype"),
    "ACL_OP_SELECT_IMPL_MODE": ("high_performance", "high_precision"),
    "ACL_AICORE_NUM": tuple(map(str, range(1, 33))),
    "ACL_OP_DEBUG_LEVEL": tuple("01234"),
    "ACL_OP_COMPILER_CACHE_MODE": ("disable", "enable", "force"),
}
_DEPRECATED = ("ACL_OP_SELECT_IMPL_MODE", "ACL_OPTYPELIST_FOR_IMPLMODE")
_DUMP_SWITCHES = ("autotune", "mdldumpswitch")
_FREE_FORM = (
    *("ACL_DEBUG_DIR", "ACL_OP_COMPILER_CACHE_DIR", "ACL_OP_DEBUG_OPTION", "ALLOW_CONV_HF32", "ALLOW_MATMUL_HF32"),
    *("ALLOW_INTERNAL_FORMAT", "CUBE_MATH_TYPE", "FORCE_ACLNN_OP_LIST", "MM_BMM_ND_ENABLE", "OP_HOOK_ENABLE"),
    *("NPU_FUZZY_COMPILE_BLACKLIST", "STRONG_CONSISTENCY", "jitCompile", "jitCompileInit"),
    *("autotunegraphdumppath", "mdldumpconfigpath"),
)
_COMPATIBLE = "TORCH_NPU_USE_COMPATIBLE_IMPL"

_values = {
    **dict.fromkeys((*_CHOICES, *_DEPRECATED, *_DUMP_SWITCHES, *_FREE_FORM), ""),
    **{name: core.variable(name.upper()) or "" for name in (_COMPATIBLE, "bmmv2_enable")},
}


def _npu_getOption(name: str) -> bytes | None:
    return _values[name].encode() if name in _values else None


def _npu_setOption(option: dict[str, str]) -> None:
    if not isinstance(option, dict):
        raise TypeError("npu option must be a dict.")
    for name, value in option.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TypeError(f"An option's name and value are strings, but got {name!r}: {value!r}")
        if name not in _values:
            raise RuntimeError(f"invalid npu option name:{name}")
        if name in _DUMP_SWITCHES and value == "enable":
            missing.needs_hardware(f"The option {name}", "CANN's operator dumps")
    _values.update(option)


def set_option(option: dict[str, Any]) -> None:
    if not isinstance(option, dict):
        raise TypeError("npu option must be a dict.")
    texts = {name: str(value) for name, value in option.items()}
    for name, text in texts.items():
        if name in _CHOICES and text not in _CHOICES[name]:
            raise ValueError(f"value of {name} should be in {list(_CHOICES[name])} but got {text}")
        if name in _DEPRECATED:
            warnings.warn(f"{name} will be deprecated: leave it unset.", stacklevel=2)
    _npu_setOption(texts)


def _switch(name: str, on: object) -> None:
    _values[name] = "enable" if on else "disable"


def _is_on(name: str, default: bool) -> bool:
    return _values[name] == "enable" if _values[name] else default


class CubeMathType(IntEnum):
    KEEP_DTYPE = 0
    ALLOW_FP32_DOWN_PRECISION = 1
    USE_FP16 = 2
    USE_HF32 = 3
    FORCE_GRP_ACC_FOR_FP32 = 4
    USE_FP32_ADD = 4


class _Config:
    @property
    def allow_internal_format(self) -> bool:
        return _is_on("ALLOW_INTERNAL_FORMAT", default=False)

    @allow_internal_format.setter
    def allow_internal_format(self, value: bool) -> None:
        _switch("ALLOW_INTERNAL_FORMAT", value)


class _Precision:
    def __init__(self, option: str, default: bool) -> None:
        self._option, self._default = option, default

    @property
    def allow_hf32(self) -> bool:
        return _is_on(self._option, self._default)

    @allow_hf32.setter
    def allow_hf32(self, value: bool) -> None:
        if not isinstance(value, bool):
            raise TypeError(f"allow_hf32 must be a bool, but got {type(value).__name__}")
        _switch(self._option, value)


class _MatmulPrecision(_Precision):
    @property
    def cube_math_type(self) -> CubeMathType | None:
        return CubeMathType(int(_values["CUBE_MATH_TYPE"])) if _values["CUBE_MATH_TYPE"] else None

    @cube_math_type.setter
    def cube_math_type(self, value: CubeMathType) -> None:
        if not isinstance(value, CubeMathType):
            raise TypeError(f"cube_math_type should be one of Enum CubeMathType, but got {type(value)}")
        _values["CUBE_MATH_TYPE"] = str(value.value)


config = _Config()
matmul = _MatmulPrecision("ALLOW_MATMUL_HF32", default=False)
conv = _Precision("ALLOW_CONV_HF32", default=True)


def set_compile_mode(jit_compile: bool = False) -> None:
    _switch("jitCompile", jit_compile)


def is_jit_compile_false() -> bool:
    _lazy_init()
    return not _is_on("jitCompile", default=False)


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    _switch("MM_BMM_ND_ENABLE", is_nd)


def get_mm_bmm_format_nd() -> bool:
    return _is_on("MM_BMM_ND_ENABLE", default=True)


def use_compatible_impl(is_enable: bool) -> None:
    _values[_COMPATIBLE] = "1" if is_enable else "0"
    core.native.forget_verdicts()  # a few depend on it


def are_compatible_impl_enabled() -> bool:
    return _values[_COMPATIBLE] == "1"
