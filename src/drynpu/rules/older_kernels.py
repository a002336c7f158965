"""The calls that the card runs with its older `aclop` kernels, which a graph cannot capture."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from drynpu import enforce
from drynpu.ascend.chips import DATA
from drynpu.rules.kernels import source
from drynpu.rules.predicates import predicate
from drynpu.state import options
from drynpu.state.capture import capture
from drynpu.state.formats import internal_format_of

enforce.SWITCHES["capture-aclop"] = lambda: capture.recorder is not None

_CONVOLUTIONS = ("convolution", "_convolution", "convolution_backward")
_PRODUCTS = ("mm", "mm.out", "bmm", "bmm.out", "addmm", "addmm.out")
_ONE_LAYER_WITH_BIASES = 4


@cache
def _kinds() -> dict[str, str]:
    lines = (DATA / "older_kernels.tsv").read_text(encoding="utf-8").splitlines()
    rows = (line.split("\t") for line in lines if not line.startswith("#"))
    return {operator: kind for operators, kind in rows for operator in operators.split()}


def why_older(operator: str, arguments: Mapping[str, Any], tensors: Sequence[Tensor]) -> str | None:
    """For a call that reaches a capture as one kernel. The switches decide, so the answer is never remembered."""
    kind = _kinds().get(operator)
    if kind and not options.is_jit_compile_false():
        return "with jit_compile on"
    if operator in _CONVOLUTIONS:
        is_older = options.config.allow_internal_format and not options.are_compatible_impl_enabled()
        return "with allow_internal_format on" if is_older and arguments["weight"].dim() != 5 else None
    if operator == "_cdist_backward" and (0 <= arguments["p"] <= 2 or arguments["p"] == math.inf):
        return "for this p"
    if operator == "copy_" and arguments["src"].device.type == "cpu" and internal_format_of(arguments["self"]):
        return "from the host into an internal format"  # vllm-project/vllm-ascend 15415
    formats = [name for tensor in tensors if (name := internal_format_of(tensor))]
    if operator in _PRODUCTS and formats == [internal_format_of(arguments["mat2"])] == ["FRACTAL_NZ"]:
        is_float32 = "addmm" not in operator and arguments["mat2"].dtype == torch.float32
        return "for a float32 weight in NZ" if is_float32 else None
    return f"for a tensor in {formats[0]}" if formats and (kind == "base-formats" or operator in _PRODUCTS) else None


def _cell(x: Tensor) -> Any:
    return torch.lstm_cell(x[0, 0], (x[0, 0], x[0, 0]), x[0].flatten(0, 1), x[0].flatten(0, 1))


@predicate("capture-aclop", "lstm_cell", evidence="Ascend/op-plugin, op_plugin_functions.yaml", example=_cell)
def lstm_cell(**_: object) -> str:
    return "always"


@predicate(
    "capture-aclop",
    "lstm.input lstm.data",
    evidence=source("LSTM"),
    example=lambda x: torch.lstm(
        x[0], (x[0, :1], x[0, :1]), [x[0].flatten(0, 1)] * 2, False, 1, 0, False, False, False
    ),
)
def lstm(params: Sequence[Tensor], **_: object) -> str | None:
    is_plain = len(params) == _ONE_LAYER_WITH_BIASES and params[0].dtype != torch.bfloat16
    return None if is_plain else "unless it is one layer in one direction, with biases, and not in bfloat16"


@predicate(
    "capture-aclop",
    "gru.input",
    argument="input",
    traits="bfloat16",
    evidence=source("GRU"),
    example=lambda x: torch.gru(
        (y := x[0].bfloat16()), y[:1], [y[:3].flatten(0, 1)] * 2, False, 1, 0, False, False, False
    ),
)
def gru_in_bfloat16(**_: object) -> str:
    return "in bfloat16"
