"""Where the card differs from the CPU, as data, each rule with its basis.

The vendor's source, a run on cards or a public error report is enough to refuse. Its docs alone are wrong in both
directions, so they only make a note.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterable

from drynpu.ascend.adapter_rules import ADAPTER_RULES
from drynpu.ascend.graph_rules import GRAPH_RULES
from drynpu.ascend.hccl_rules import HCCL_RULES
from drynpu.ascend.porting import PORTING_RULES
from drynpu.ascend.rule import Rule
from drynpu.errors import DrynpuError

_UNSUPPORTED = "ERR01007 OPS feature not supported"
_ACL = "ERR00100 PTA call acl api failed"
_BAD_PARAMETER = (
    "{operator}: NPU function error: call {kernel} failed, error code is 161002\nAclNN_Parameter_Error(EZ1001): "
)
_BAD_DTYPE = _BAD_PARAMETER + "Tensor not implemented for {dtype}{accepted}."
_RUNS = "Ascend/pytorch, its nightly runs on cards"
_AS_RECORDED = "Convert to a dtype in which the recording shows it running, or do this step on the CPU."
_USE_FLOAT32 = "Use float32 on the NPU; NumPy's arrays are float64 unless told otherwise."


_RULES = (
    Rule(
        "float64-downcast", "note", "source", "Ascend/pytorch, ToKernelNpu.cpp",
        "converting to float64 on the device gives float32",
        "Do float64 work on the CPU, or write it for float32.",
        "Device do not support double dtype, so the cast gives float32.",
    ),
    Rule(
        "float64-kernel", "error", "run", f"{_RUNS}; huggingface/diffusers 10428; sgl-project/sglang 29011",
        "{operator} has no kernel for {dtype}", _USE_FLOAT32, _BAD_DTYPE, _ACL,
    ),
    Rule(
        "complex-kernel", "error", "run", f"{_RUNS}; vllm-project/vllm-omni 4911 and 6571; flagos-ai/FlagGems 3267",
        "{operator} has no kernel for {dtype}",
        "Work on torch.view_as_real(x), and go back with torch.view_as_complex.", _BAD_DTYPE, _ACL,
    ),
    Rule(
        "integer-kernel", "error", "run", _RUNS,
        "{operator} has no kernel for {dtype}",
        "Convert to a dtype that `drynpu rules OPERATOR` lists as accepted, often int64 or float32.", _BAD_DTYPE, _ACL,
    ),
    Rule(
        "bool-kernel", "error", "run", f"{_RUNS}; flagos-ai/FlagGems, benchmark/test_cumprod.py",
        "{operator} has no kernel for {dtype}", "Convert the mask to numbers first, with .int() or .float().",
        _BAD_DTYPE, _ACL,
    ),
    Rule(
        "half-kernel", "error", "run", _RUNS,
        "{operator} has no kernel for {dtype}", "Do this step in float32, and convert its result back.",
        _BAD_DTYPE, _ACL,
    ),
    Rule(
        "float8-kernel", "error", "report", "xLLM-AI/xllm 1427",
        "{operator} has no kernel for {dtype}",
        "Use bfloat16, or make the tensor as uint8 and view it as float8.", _BAD_DTYPE, _ACL,
    ),
    Rule(
        "unsigned-kernel", "error", "report", "Ascend/pytorch 83 and 158",
        "{operator} has no kernel for {dtype}", "Use a signed type, such as int64.", _BAD_DTYPE, _ACL,
    ),
    Rule(
        "mask-dtype", "error", "report", "Ascend/pytorch 45",
        "{operator} got a mask of {dtype}", "Pass a bool mask, such as mask != 0.",
        _BAD_PARAMETER + "mask expected scalar type DT_BOOL but found {dtype}.", _ACL,
    ),
    Rule(
        "mixed-dtypes", "error", "report", "vllm-project/vllm-omni 6664",
        "{operator} got {detail}", "Convert the input to the weight's dtype, or keep the weight in float32.",
        _BAD_PARAMETER + "Expected both tensors to have same dtype, but found {detail}.", _ACL,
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
        "recorded-kernel", "error", "recording", "the file that --recording names",
        "{operator} has no kernel for {dtype}, by the recording", _AS_RECORDED, _BAD_DTYPE, _ACL,
    ),
    Rule(
        "recorded-check", "error", "recording", "the file that --recording names",
        "{operator} refuses {dtype}, by the recording", _AS_RECORDED, "", "ERR01002 OPS invalid type",
    ),
    Rule(
        "documented-dtype", "note", "docs", "Ascend/pytorch, the native API tables",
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
        "host-fallback", "note", "source", "the resolved list of kernels in the torch_npu wheel",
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
        "{brief}", "Use a smaller batch, or activation checkpointing.", "{detail}", error=MemoryError,
    ),
    Rule(
        "fused-arguments", "error", "source", "Ascend/op-plugin, each operator's own checks and page",
        "{operator}: {detail}", "Correct the argument that is named.", "{operator}: {failure}{detail}",
        "ERR01001 OPS invalid parameter", has_result=False,
    ),
    Rule(
        "fused-limit", "error", "report",
        "Ascend/op-plugin, each operator's own checks and page; vllm-project/vllm-ascend 2847, 5603, 6524, 9632, 9780, "
        "12907 and 16359; sgl-project/sglang 39609",
        "{operator}: {detail}", "Stay within the card's limit, or use torch's own operators for this case.",
        "{operator}: {failure}{detail}", "ERR01001 OPS invalid parameter",
    ),
    Rule(
        "documented-size", "note", "docs", "Ascend/op-plugin, each operator's page",
        "{operator}: {detail}", "Try this size on a card.",
    ),
    Rule(
        "fused-differs", "note", "source", "Ascend/op-plugin, opapi and atb; Ascend/pytorch, optim",
        "{operator}: on the card, {detail}", "Do not rely on the result that you get here.",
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
RULES = {rule.name: rule for rule in (*_RULES, *ADAPTER_RULES, *GRAPH_RULES, *HCCL_RULES, *PORTING_RULES)}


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
