"""Attention for inference under its four names: fused, its v2, prompt and incremental."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from drynpu.ops.attention import inference
from drynpu.ops.attention.caches import Cache
from drynpu.ops.attention.layouts import measure
from drynpu.ops.attention.names import FUSED, INCREMENTAL, PROMPT, V2, Names
from drynpu.ops.call import HALVES, Call, Out
from drynpu.ops.dtypes import dtype_argument, expect_no_reinterpretation
from drynpu.ops.registry import operator

_HIGH_PRECISION_MODES = 10  # the prompt operator takes a sparse mode plus this
_ABSENT_FROM_SOME = (
    *("block_table", "query_padding_size", "kv_padding_size", "query_rope", "key_rope", "learnable_sink"),
    *("key_shared_prefix", "value_shared_prefix", "actual_shared_prefix_len", "softmax_lse_flag"),
)
_TYPED = ("query", "key", "value", "query_rope", "key_rope", *(f"dequant_scale_{x}" for x in ("query", "key", "value")))
_WORKSPACE = "Checks the arguments. The workspace is empty, since the card's is not modelled"


def _plan(call: Call, names: Names, **fixed: Any) -> list[Out]:
    vars(call).update({name: getattr(call, name, None) for name in _ABSENT_FROM_SOME}, names=names, **fixed)
    return inference.plan(call)


def _plan_fused(call: Call) -> list[Out]:
    if not call.key.is_floating_point():  # otherwise there is nothing for it to scale
        call.refuse_given("key_rope_antiquant_scale")
    return _plan(call, FUSED)


def _plan_v2(call: Call) -> list[Out]:
    if call.query.dtype != torch.int8:
        call.forbids("dequant_scale_query", when="unless query is int8")
    call.refuse_given("dequant_scale_key_rope", "quant_scale_p")
    expect_no_reinterpretation(call, **{f"{name}_dtype": getattr(call, name) for name in _TYPED})
    results = _plan(call, V2)
    dtype_argument(call, "out_dtype", (results[0].dtype,))
    call.expect("learnable_sink", (torch.bfloat16, call.query.dtype), [call.num_query_heads])
    return results


def _into(call: Call, names: Names) -> tuple[Tensor, ...]:
    call.require(len(call.out) == 2, f"expected tuple of 2 elements but got {len(call.out)}: out is (result, lse)")
    fused = getattr(torch.ops.npu, call.operator).default
    result, lse = fused(**{argument.name: getattr(call, argument.name) for argument in fused._schema.arguments})
    for target, value in zip(call.out, [result, lse] if getattr(call, names.wants_lse) else [result], strict=False):
        if (target.shape, target.dtype) != (value.shape, value.dtype):
            call.fail(f"out must hold a {value.dtype} tensor of shape {list(value.shape)}")
        target.copy_(value)
    return tuple(call.out)


def _plan_outputs(call: Call, names: Names) -> list[Out]:
    call.names = names
    batch, rows, _ = inference.check_query(call)
    if call.block_table is None:
        width = measure(call, "value", call.layouts[0], call.kv_heads, "num_key_value_heads")[3]
    else:
        width = Cache.page_shape(call, "value", call.kv_heads)[1]
    return inference.results(call, batch, rows, Cache.unpacked(width, call.value))


def _zeros(call: Call) -> list[Tensor]:
    return call.allocate(zeroed=True)


def _record(name: str, names: Names, plan: Any, limits: str) -> None:
    operator(name, plan, limits=limits)(inference.attend)
    operator(f"{name}.out", None, only_delegates=True)(partial(_into, names=names))
    operator(f"_{name}_get_max_workspace", lambda call: plan(call) and [Out([0], torch.uint8)], limits=_WORKSPACE)(
        _zeros
    )
    operator(f"_{name}_infer_output", partial(_plan_outputs, names=names), limits="Zeros, to pass as `out`")(_zeros)


_record(
    "npu_fused_infer_attention_score",
    FUSED,
    _plan_fused,
    "float16 or bfloat16; dense, paged, int8 or int4 keys. Refused: an int8 query, and with quantised keys a shared "
    "prefix or `key_rope_antiquant_scale`",
)
_record(
    "npu_fused_infer_attention_score_v2",
    V2,
    _plan_v2,
    "The same, with `learnable_sink` and the tree mask of `sparse_mode=9`. Refused: an int8 query, reserved tensors",
)


def _plan_prompt(call: Call) -> list[Out]:
    call.expect("key", HALVES if call.query.is_floating_point() else (torch.int8,))
    if call.sparse_mode - _HIGH_PRECISION_MODES in range(5):
        call.sparse_mode -= _HIGH_PRECISION_MODES
    call.one_of("input_layout", ("BSH", "BSND", "BNSD", "BNSD_BSND", "NSD", "TND"))
    return _plan(call, PROMPT)[:1]


def _plan_incremental(call: Call) -> list[Out]:
    call.one_of("input_layout", ("BSH", "BSND", "BNSD"))
    results = _plan(call, INCREMENTAL, sparse_mode=0, pre_tokens=0, next_tokens=0)[:1]
    call.require(call.decoding, "query must hold one token for each sequence")
    return results


def _result_only(call: Call) -> Tensor:
    return inference.attend(call)[0]


operator(
    "npu_prompt_flash_attention",
    _plan_prompt,
    limits="With a mask, the default `next_tokens=0` makes it causal. Refused: an int8 query, `padding_mask`",
)(_result_only)

operator(
    "npu_incre_flash_attention",
    _plan_incremental,
    limits="One query token; `actual_seq_lengths` is for the keys. Refused: `padding_mask`",
)(_result_only)
