"""What HCCL refuses. An inferred rule is one that the vendor leaves to CANN; its phrase is ours."""

from typing import Literal

from drynpu.ascend.rule import Rule

_PARAMETER = "ERR02001 DIST invalid parameter"
_TYPE = "ERR02002 DIST invalid type"
_VALUE = "ERR02003 DIST invalid value"
_UNSUPPORTED = "ERR02007 DIST feature not supported"
_HCCL = "ERR02200 DIST call hccl api failed"

# The card's own limits, which gloo does not share. The other rules are about calls that are wrong anywhere.
_COMPUTABLE = {
    "hccl-reduce-dtype": "Reduce in float32 or int64.",
    "hccl-reduce-op": "Use MIN or MAX for flags, or all_gather and combine.",
    "hccl-shared-card": "Call torch.npu.set_device(local_rank) first, and give drynpu enough cards with --devices.",
    "hccl-dtype": "View the tensor as a dtype that HCCL carries.",
    "hccl-format-offset": "Send a clone of the slice, or keep each part in a tensor of its own.",
    "hccl-premul-dtype": "Multiply first, or reduce in float32.",
    "hccl-all-gather-coalesced": "Coalesce calls of all_gather_into_tensor.",
    **dict.fromkeys(("hccl-contiguous", "hccl-dense"), "Pass tensor.contiguous()."),
    **dict.fromkeys(("hccl-list-card", "hccl-output-card"), "Keep a call's tensors on this rank's card."),
    **dict.fromkeys(("hccl-config-type", "hccl-config-timeout"), "Correct the value in Options.hccl_config."),
}
_CURES = {**_COMPUTABLE, "hccl-host-or-sparse": "Pass dense npu tensors, or make the group with 'cpu:gloo,npu:hccl'."}


def _refusal(
    name: str,
    phrase: str,
    code: str,
    basis: Literal["source", "inferred"] = "source",
    error: type[Exception] = RuntimeError,
) -> Rule:
    evidence = "Ascend/pytorch, ProcessGroupHCCL.cpp and HCCLUtils.cpp"
    cure = _CURES.get(name, "Correct the call's arguments.")
    return Rule(name, "error", basis, evidence, phrase, cure, phrase + ", in {call}", code, error, name in _COMPUTABLE)


def _failure(name: str, cure: str) -> Rule:
    evidence = "Ascend/pytorch, ProcessGroupHCCL.cpp, whose watchdog ends the process; the wording is ours"
    return Rule(name, "error", "inferred", evidence, "{brief}", cure, "{detail}", fails_run=True)


HCCL_RULES = (
    _failure("hccl-mismatch", "Make the same calls, in the same order, on every rank."),
    _failure("hccl-timeout", "Find the rank that skips this call, or give the group a longer timeout."),
    _failure("hccl-lost-rank", "Find why the other rank ended, or skipped this call."),
    _failure("hccl-unmatched", "Give every send its recv, and make every collective on all of the group's ranks."),
    _refusal("hccl-dtype", "Unsupported data type for HCCL process group: {dtype}", _UNSUPPORTED),
    _refusal("hccl-reduce-dtype", "HCCL {function}: Unsupported data type {dtype}", _UNSUPPORTED),
    _refusal("hccl-reduce-op", "Cannot use ReduceOp.{op} with HCCL", _UNSUPPORTED),
    _refusal("hccl-premul-dtype", "PreMulSum Data type must be half, float, bfloat16 or double", _TYPE),
    _refusal("hccl-host-or-sparse", "Tensors must be NPU and dense", _TYPE),
    _refusal("hccl-contiguous", "Tensors must be contiguous", _TYPE),
    _refusal("hccl-format-offset", "For a tensor of internal format, it's storage_offset must be 0", _UNSUPPORTED),
    _refusal("hccl-dense", "Tensors must be non-overlapping and dense", _TYPE),
    _refusal("hccl-empty-list", "Tensor list must be nonempty", _PARAMETER),
    _refusal("hccl-one-tensor", "Tensor list mustn't be larger than the number of available NPUs", _VALUE),
    _refusal("hccl-list-dtype", "Tensors must have identical type", _TYPE),
    _refusal("hccl-list-card", "Tensors must be on same NPU device", _TYPE),
    _refusal(
        "hccl-list-length", "Tensor list input to {function} must match number of collective participants", _PARAMETER
    ),
    _refusal("hccl-list-size", "All tensor operands to scatter/gather must have the same size", _PARAMETER),
    _refusal(
        "hccl-output-card",
        "Corresponding input/output tensors to {function} must all reside on the same device",
        _PARAMETER,
    ),
    _refusal("hccl-gather-dtype", "output tensor must have the same type as input tensor", _PARAMETER),
    _refusal("hccl-gather-size", "output tensor size must be equal to world_size times input tensor size", _PARAMETER),
    _refusal("hccl-scatter-dtype", "input tensor must be the same type as the output tensor", _TYPE),
    _refusal("hccl-scatter-size", "input tensor must be the same size as output size times world size", _PARAMETER),
    _refusal("hccl-all-to-all-size", "Tensors are not equal in size or data type", _PARAMETER),
    _refusal("hccl-all-to-all-scalar", "Scalar tensors (0-dim tensors) are not supported in alltoall", _UNSUPPORTED),
    _refusal("hccl-split-equal", "Tensor's dim 0 does not divide equally across group size", _PARAMETER),
    _refusal("hccl-split-count", "Number of tensor splits not equal to group size", _TYPE),
    _refusal("hccl-split-sum", "Split sizes doesn't match total dim 0 size", _TYPE),
    _refusal("hccl-any-source", "ProcessGroupHCCL does not support recv from any source; give src", _UNSUPPORTED),
    _refusal("hccl-all-gather-coalesced", "Backend hccl does not support allgather_coalesced", _UNSUPPORTED),
    _refusal("hccl-peer", "invalid root rank or peer: {peer}, in a group of {size}", _PARAMETER, error=ValueError),
    _refusal("hccl-config-type", "Value type of {key} should be {kind}.", _TYPE),
    _refusal("hccl-config-timeout", "Value type of hccl_exec_timeout exceeds INT32_MAX(2147483647).", _TYPE),
    _refusal(
        "hccl-shared-card",
        "HCCL needs a card for each rank, but ranks {first} and {second} are on the same physical device, card {card}",
        _HCCL,
        basis="inferred",
    ),
)
