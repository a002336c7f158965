"""Where the card differs from the CPU, as data, each rule with its basis.

The vendor's source or a public error report is enough to refuse. Its docs alone are wrong in both directions,
so they only make a note.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from drynpu.ascend.graph_rules import GRAPH_RULES
from drynpu.ascend.hccl_rules import HCCL_RULES
from drynpu.ascend.porting import PORTING_RULES
from drynpu.ascend.rule import Rule
from drynpu.errors import DrynpuError

ANY_OPERATOR = "*"
NO_LIMIT = 64  # above torch's own limit on dimensions

DOUBLE = ("DT_DOUBLE",)
COMPLEX = ("DT_COMPLEX32", "DT_COMPLEX64", "DT_COMPLEX128")
UNSIGNED = ("DT_UINT16", "DT_UINT32", "DT_UINT64")
FLOAT8 = ("DT_FLOAT8_E4M3FN", "DT_FLOAT8_E5M2")
FNUZ = ("DT_FLOAT8_E4M3FNUZ", "DT_FLOAT8_E5M2FNUZ")
INTEGERS = ("DT_UINT8", "DT_INT8", "DT_INT16", "DT_INT32", "DT_INT64")

_UNSUPPORTED = "ERR01007 OPS feature not supported"
_ACL = "ERR00100 PTA call acl api failed"
_BAD_PARAMETER = (
    "{operator}: NPU function error: call {kernel} failed, error code is 161002\nAclNN_Parameter_Error(EZ1001): "
)
_BAD_DTYPE = _BAD_PARAMETER + "Tensor not implemented for {dtype}{accepted}."
_USE_FLOAT32 = "Use float32 on the NPU; NumPy's arrays are float64 unless told otherwise."


@dataclass(frozen=True)
class Limit:
    """A rule applies to these operators, for these dtypes or above this rank; with neither, always."""

    rule: str
    operators: str  # without "aten::" or an in-place underscore
    dtypes: tuple[str, ...] = ()
    max_rank: int = NO_LIMIT
    accepted: str = ""  # as the card's error lists them, where a report shows it


_RULES = (
    Rule(
        "float64-downcast", "note", "source", "Ascend/pytorch, ToKernelNpu.cpp",
        "converting to float64 on the device gives float32",
        "Do float64 work on the CPU, or write it for float32.",
        "Device do not support double dtype, so the cast gives float32.",
    ),
    Rule(
        "float64-kernel", "error", "report", "huggingface/diffusers 10428; sgl-project/sglang 29011",
        "{operator} has no kernel for {dtype}", _USE_FLOAT32, _BAD_DTYPE, _ACL,
    ),
    Rule(
        "complex-kernel", "error", "report", "vllm-project/vllm-omni 4911 and 6571; flagos-ai/FlagGems 3267",
        "{operator} has no kernel for {dtype}",
        "Work on torch.view_as_real(x), and go back with torch.view_as_complex.", _BAD_DTYPE, _ACL,
    ),
    Rule(
        "unsigned-kernel", "error", "report", "Ascend/pytorch 83 and 158",
        "{operator} has no kernel for {dtype}", "Use a signed type, such as int64.", _BAD_DTYPE, _ACL,
    ),
    Rule(
        "unsigned-random", "error", "report", "Ascend/pytorch 158",
        "{operator} has no kernel for {dtype}", "Draw int64 values.",
        "{operator}: self scalar_type:UInt64 is not supported ({dtype}).", "ERR01002 OPS invalid type",
    ),
    Rule(
        "float8-cast", "error", "report", "Ascend/pytorch 90",
        "the device cannot convert to or from {dtype}", "Convert float8 on the CPU, or use a bfloat16 checkpoint.",
        "copy_: NPU function error: call aclnnInplaceCopy failed, error code is 561103 ({dtype})", _ACL,
    ),
    Rule(
        "float8-fnuz", "error", "source", "Ascend/pytorch, CalcuOpUtil.cpp",
        "{operator} got {dtype}, for which the device has no type", "Use bfloat16.",
        "{operator}: {dtype} has not been supported", _UNSUPPORTED,
    ),
    Rule(
        "complex-jit", "error", "source", "Ascend/pytorch, TensorFactories.cpp",
        "a complex tensor cannot be created with jit_compile on", "Call torch.npu.set_compile_mode(jit_compile=False).",
        "Current settings do not support Complex dtype.", _UNSUPPORTED,
    ),
    Rule(
        "documented-dtype", "note", "docs", "Ascend/pytorch, the native API tables; CANN's aclnnMm",
        "the vendor's docs do not list {dtype} for {operator}", "Try it on a card, or use float32.",
    ),
    Rule(
        "copy-rank", "error", "report", "sgl-project/sglang 14159",
        "a copy on the device has {rank} dimensions, and 8 is the limit",
        "Merge or drop dimensions before the permute, or do this step on the CPU.",
        _BAD_PARAMETER + "The self tensor cannot be larger than 8 dimensions.", _ACL,
    ),
    Rule(
        "documented-rank", "note", "docs", "Ascend/pytorch, the native API tables",
        "{operator} got {rank} dimensions, more than the vendor's docs allow", "Merge dimensions with reshape.",
    ),
    Rule(
        "channels-last", "error", "source", "Ascend/pytorch, csrc/aten/common",
        "{operator} was asked for a channels-last memory format", "Leave out memory_format on the NPU.",
        "{detail}", _UNSUPPORTED,
    ),
    Rule(
        "device-mismatch", "error", "source", "Ascend/pytorch, torchnpugen/utils.py",
        "{operator} got tensors on two devices", "Move the argument with .to(other.device).",
        "{detail}", "ERR01001 OPS invalid parameter",
    ),
    Rule(
        "sdpa-mask-dtype", "error", "source", "Ascend/op-plugin, ScaledDotProductAttentionKernelNpuOpApi.cpp",
        "the attention mask is neither bool nor of the query's dtype", "Pass a bool mask.",
        "Expected attn_mask dtype to be bool or to match query dtype, but {detail}.", _UNSUPPORTED,
    ),
    Rule(
        "sdpa-math-path", "note", "source", "Ascend/op-plugin, ScaledDotProductAttentionKernelNpuOpApi.cpp",
        "attention builds the whole score matrix, because {detail}",
        "The fused kernel takes 4-D inputs, a bool mask or none, and heads up to 512 wide (float32: by fours).",
    ),
    Rule(
        "sparse-kernel", "error", "source", "Ascend/pytorch, VariableFallbackKernel.cpp",
        "{operator} has no kernel for sparse tensors", "Use to_dense(), or do this step on the CPU.",
        "The operator 'aten::{operator}' is not currently supported on the NPU backend.", _UNSUPPORTED,
    ),
    Rule(
        "host-fallback", "note", "source", "the registration files of Ascend/pytorch and Ascend/op-plugin",
        "{operator} has no NPU kernel, and runs on the host", "It works, slowly: keep it out of hot loops.",
        "The operator '{full_name}' has no NPU kernel and will fall back to run on the CPU.",
    ),
    Rule(
        "host-fallback-disabled", "error", "source", "Ascend/pytorch, CpuFallbackUtils.h",
        "{operator} has no NPU kernel, and may not run on the host", "Unset TORCH_NPU_FALLBACK_CPU_DISABLE.",
        "The operator '{full_name}' has no NPU kernel, but CPU fallback is disabled by "
        "TORCH_NPU_FALLBACK_CPU_DISABLE=1.",
        _UNSUPPORTED,
    ),
    Rule(
        "out-of-memory", "error", "source", "Ascend/pytorch, NPUCachingAllocator.cpp",
        "{brief}", "Use a smaller batch, or activation checkpointing.", "{detail}",
    ),
    Rule(
        "fused-arguments", "error", "source", "Ascend/op-plugin, each operator's own checks and page",
        "{operator}: {detail}", "Correct the argument that is named.", "", "ERR01001 OPS invalid parameter",
        has_result=False,
    ),
    Rule(
        "autocast-bce", "error", "source", "Ascend/pytorch, AutoCastOps.cpp",
        "binary_cross_entropy is refused under autocast",
        "Drop the sigmoid before it, and use binary_cross_entropy_with_logits.",
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.",
    ),
    Rule(
        "invalid-card", "error", "source", "Ascend/pytorch, npu/__init__.py",
        "Invalid {role} id: {index}, with {count} NPU(s) visible", "Give drynpu more cards with --devices.", "",
        "ERR00003 PTA invalid value", AssertionError, has_result=False,
    ),
    Rule(
        "overflow-flag", "error", "source", "Ascend/pytorch, npu/utils.py",
        "Unsupported api when soc_version >= Ascend910B1", "Use npu_check_overflow.", "",
        "ERR00007 PTA feature not supported", has_result=False,
    ),
    Rule(
        "fork-after-init", "error", "source", "Ascend/pytorch, npu/__init__.py",
        "a forked child used the device that its parent had initialised",
        "Start the process with the 'spawn' method, or fork before the first use of the device.",
        "Cannot re-initialize NPU in forked subprocess.",
    ),
)  # fmt: skip
RULES = {rule.name: rule for rule in (*_RULES, *GRAPH_RULES, *HCCL_RULES, *PORTING_RULES)}

_REAL = "DT_UINT8,DT_INT8,DT_INT16,DT_INT32,DT_INT64,DT_BOOL,DT_FLOAT16,DT_FLOAT,DT_BFLOAT16"
_NUMBERS = f"{_REAL},DT_DOUBLE,DT_COMPLEX64,DT_COMPLEX128"
_EXPM1 = "DT_FLOAT,DT_FLOAT16,DT_INT64,DT_BOOL,DT_BFLOAT16"
_LIMITS = (
    Limit("float64-kernel", "repeat_interleave", DOUBLE, accepted=_REAL),
    Limit("complex-kernel", "repeat_interleave", COMPLEX, accepted=_REAL),
    Limit("unsigned-kernel", "repeat_interleave", UNSIGNED, accepted=_REAL),
    Limit("float64-kernel", "expm1", DOUBLE, accepted=_EXPM1),
    Limit("complex-kernel", "expm1", COMPLEX, accepted=_EXPM1),
    Limit("complex-kernel", "index gather", COMPLEX),
    Limit("complex-kernel", "normal", ("DT_COMPLEX32",), accepted=f"{_REAL},DT_DOUBLE"),
    Limit("unsigned-kernel", "add sub", UNSIGNED, accepted=_NUMBERS),
    Limit("unsigned-kernel", "mul div fill zero", ("DT_UINT64",)),
    Limit("unsigned-random", "random", ("DT_UINT64",)),
    Limit("float8-fnuz", ANY_OPERATOR, FNUZ),
    Limit("documented-dtype", "mm addmm bmm baddbmm", (*DOUBLE, *INTEGERS)),
    Limit("documented-dtype", "dot", (*DOUBLE, "DT_INT16", "DT_INT64")),
    Limit("documented-dtype", "abs cat index_select where", COMPLEX),
    Limit("documented-dtype", "polar", DOUBLE),
    Limit("documented-dtype", "fill zero", FLOAT8),
    Limit("documented-rank", "matmul", max_rank=6),
    Limit("documented-rank", "isin where", max_rank=7),
)
# Composites of torch's that are one kernel on the card.
WHOLE = "constant_pad_nd empty_like group_norm"
SPARSE_PRODUCTS = "addmm bmm mm mv hspmm _sparse_sparse_matmul"


@cache
def limits() -> dict[str, list[Limit]]:
    """By operator."""
    lines = Path(__file__).with_name("host_fallbacks.txt").read_text(encoding="utf-8").splitlines()
    by_operator: dict[str, list[Limit]] = {}
    for limit in (*_LIMITS, Limit("host-fallback", " ".join(lines[1:]))):
        for operator in limit.operators.split():
            by_operator.setdefault(operator, []).append(limit)
    return by_operator


def limits_met(operator: str, dtypes: Iterable[str], rank: int) -> list[tuple[Limit, str]]:
    """The limits that a call runs into, each with the dtype at fault, if one is."""
    met = []
    # A name with a namespace is a library's operator that has only a CPU kernel, such as torchvision::nms.
    own = [Limit("host-fallback", operator)] if "::" in operator else limits().get(operator, [])
    for limit in (*own, *limits()[ANY_OPERATOR]):
        dtype = next((dtype for dtype in dtypes if dtype in limit.dtypes), "")
        if dtype or rank > limit.max_rank or (not limit.dtypes and limit.max_rank == NO_LIMIT):
            met.append((limit, dtype))
    return met


def known_rule_names(texts: Iterable[str], known: Collection[str]) -> frozenset[str]:
    """Names separated by commas or spaces, in any letter case and with `_` for `-`."""
    names = frozenset(re.findall(r"[^\s,;\uff0c]+", " ".join(texts).lower().replace("_", "-")))
    for name in sorted(names.difference(known)):
        close = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, known, n=1))
        raise DrynpuError(f"unknown rule {name!r}.{close} `drynpu rules` lists them.")
    return names


def parse_rule_names(texts: Iterable[str]) -> frozenset[str]:
    """Of rules to allow."""
    names = known_rule_names(texts, RULES)
    for name in sorted(name for name in names if not RULES[name].has_result):
        raise DrynpuError(f"{name} cannot be allowed: such a call has no result on any device.")
    return names
