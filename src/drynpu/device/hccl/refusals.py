"""Everything that HCCL refuses, as data. `refuse` is the one place that raises it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from drynpu.device.rules.enforce import error_code_line

# Of each dtype that HCCL can carry, the name that its errors use.
DTYPE_NAMES = {
    torch.bool: "at::kByte/at::kBool",
    torch.uint8: "at::kByte/at::kBool",
    torch.int8: "at::kChar",
    torch.int16: "at::kShort",
    torch.int32: "at::kInt",
    torch.int64: "at::kLong",
    torch.uint16: "at::ScalarType::UInt16",
    torch.uint32: "at::ScalarType::UInt32",
    torch.uint64: "at::ScalarType::UInt64",
    torch.float16: "at::kHalf",
    torch.bfloat16: "at::kBFloat16",
    torch.float32: "at::kFloat",
    torch.float64: "at::kDouble",
    torch.float8_e4m3fn: "at::ScalarType::Float8_e4m3fn",
    torch.float8_e5m2: "at::ScalarType::Float8_e5m2",
}
SCATTER_REDUCIBLE = frozenset(
    {torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}
)
REDUCIBLE = SCATTER_REDUCIBLE | {torch.bool, torch.uint8}  # all_reduce and reduce carry these two as int32
PREMULTIPLIABLE = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
REFUSED_OPS = frozenset({"BAND", "BOR", "BXOR"})
CONFIG_TYPES = {  # of Options.hccl_config; HCCL ignores other keys
    **dict.fromkeys(("hccl_buffer_size", "hccl_exec_timeout", "hccl_op_expansion_mode", "hccl_sdma_qos"), int),
    **dict.fromkeys(("hccl_job_id", "hccl_world_rank_id", "qos_service_level", "qos_traffic_class"), int),
    **dict.fromkeys(("group_name", "hccl_algo", "hccl_buffer_name", "hccl_retry_enable", "hccl_retry_params"), str),
}

_PARAMETER = "ERR02001 DIST invalid parameter"
_TYPE = "ERR02002 DIST invalid type"
_VALUE = "ERR02003 DIST invalid value"
_UNSUPPORTED = "ERR02007 DIST feature not supported"
_HCCL = "ERR02200 DIST call hccl api failed"


@dataclass(frozen=True)
class Refusal:
    phrase: str  # the card's key phrase, with fields for the facts
    code: str
    # "source": the vendor's ProcessGroupHCCL.cpp or HCCLUtils.cpp checks it. "inferred": the vendor's code passes it
    # on to CANN, which is closed, and it cannot work there. The phrase is then ours.
    basis: Literal["source", "inferred"] = "source"
    error: type[Exception] = RuntimeError


REFUSALS = {
    "hccl-dtype": Refusal("Unsupported data type for HCCL process group: {dtype}", _UNSUPPORTED),
    "hccl-reduce-dtype": Refusal("HCCL {function}: Unsupported data type {dtype}", _UNSUPPORTED),
    "hccl-reduce-op": Refusal("Cannot use ReduceOp.{op} with HCCL", _UNSUPPORTED),
    "hccl-premul-dtype": Refusal("PreMulSum Data type must be half, float, bfloat16 or double", _TYPE),
    "hccl-host-or-sparse": Refusal("Tensors must be NPU and dense", _TYPE),
    "hccl-contiguous": Refusal("Tensors must be contiguous", _TYPE),
    "hccl-dense": Refusal("Tensors must be non-overlapping and dense", _TYPE),
    "hccl-empty-list": Refusal("Tensor list must be nonempty", _PARAMETER),
    "hccl-one-tensor": Refusal("Tensor list mustn't be larger than the number of available NPUs", _VALUE),
    "hccl-list-dtype": Refusal("Tensors must have identical type", _TYPE),
    "hccl-list-card": Refusal("Tensors must be on same NPU device", _TYPE),
    "hccl-list-length": Refusal(
        "Tensor list input to {function} must match number of collective participants", _PARAMETER
    ),
    "hccl-list-size": Refusal("All tensor operands to scatter/gather must have the same size", _PARAMETER),
    "hccl-output-card": Refusal(
        "Corresponding input/output tensors to {function} must all reside on the same device", _PARAMETER
    ),
    "hccl-gather-dtype": Refusal("output tensor must have the same type as input tensor", _PARAMETER),
    "hccl-gather-size": Refusal("output tensor size must be equal to world_size times input tensor size", _PARAMETER),
    "hccl-scatter-dtype": Refusal("input tensor must be the same type as the output tensor", _TYPE),
    "hccl-scatter-size": Refusal("input tensor must be the same size as output size times world size", _PARAMETER),
    "hccl-all-to-all-size": Refusal("Tensors are not equal in size or data type", _PARAMETER),
    "hccl-all-to-all-scalar": Refusal("Scalar tensors (0-dim tensors) are not supported in alltoall", _UNSUPPORTED),
    "hccl-split-equal": Refusal("Tensor's dim 0 does not divide equally across group size", _PARAMETER),
    "hccl-split-count": Refusal("Number of tensor splits not equal to group size", _TYPE),
    "hccl-split-sum": Refusal("Split sizes doesn't match total dim 0 size", _TYPE),
    "hccl-any-source": Refusal("ProcessGroupHCCL does not support recv from any source; give src", _UNSUPPORTED),
    "hccl-all-gather-coalesced": Refusal("Backend hccl does not support allgather_coalesced", _UNSUPPORTED),
    "hccl-peer": Refusal("invalid root rank or peer: {peer}, in a group of {size}", _PARAMETER, error=ValueError),
    "hccl-config-type": Refusal("Value type of {key} should be {kind}.", _TYPE),
    "hccl-config-timeout": Refusal("Value type of hccl_exec_timeout exceeds INT32_MAX(2147483647).", _TYPE),
    "hccl-shared-card": Refusal(
        "HCCL needs a card for each rank, but ranks {first} and {second} are on the same physical device, card {card}. "
        "Call torch.npu.set_device(local_rank) first, and give drynpu enough cards with --devices",
        _HCCL,
        basis="inferred",
    ),
}


def refuse(rule: str, call: object, **facts: object) -> None:
    """Fail as the card does. `call` prints as what the user called."""
    refusal = REFUSALS[rule]
    raise refusal.error(f"{refusal.phrase.format(**facts)}{error_code_line(refusal.code)}\ndrynpu: {rule}, in {call}")
