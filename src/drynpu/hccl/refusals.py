"""What HCCL takes. Its refusals are in `drynpu.ascend.hccl_rules`."""

from __future__ import annotations

from typing import Any

import torch

from drynpu import enforce
from drynpu.findings.locate import NOWHERE, Place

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
REFUSED_OPS = frozenset({"BAND", "BOR", "BXOR"})
CONFIG_TYPES = {  # of Options.hccl_config; HCCL ignores other keys
    **dict.fromkeys(("hccl_buffer_size", "hccl_exec_timeout", "hccl_op_expansion_mode", "hccl_sdma_qos"), int),
    **dict.fromkeys(("hccl_job_id", "hccl_world_rank_id", "qos_service_level", "qos_traffic_class"), int),
    **dict.fromkeys(("group_name", "hccl_algo", "hccl_buffer_name", "hccl_retry_enable", "hccl_retry_params"), str),
}


def refuse(rule: str, call: object, **facts: Any) -> None:
    """Fail as the card does, unless the rule is off. `call` prints as what the user called."""
    enforce.refuse(rule, call=call, **facts)


def record(rule: str, text: str, place: Place | None = None) -> tuple[str, bool]:
    """For a call that has failed, whatever the policy: its error, and whether the rule is on."""
    brief = text.partition("\ngloo said")[0].removeprefix("hccl: ").replace(".\n  ", ". ").replace("\n  ", "; ")
    error = enforce.refusal(rule, place=None if place == NOWHERE else place, brief=brief, detail=text)
    return str(error or text), not enforce.is_allowed(rule)
