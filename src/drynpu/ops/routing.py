"""Mixture-of-experts routing for inference: send the tokens to their experts, and merge the answers."""

from __future__ import annotations

import torch
from torch import Tensor

from drynpu.ops.call import FLOATS, Call, Out
from drynpu.ops.dtypes import expect_no_reinterpretation
from drynpu.ops.packing import saturate
from drynpu.ops.permute import inverse, merge, take_rows
from drynpu.ops.quantize import quantise_rows
from drynpu.ops.registry import operator

_UNQUANTISED, _STATIC, _DYNAMIC = -1, 0, 1
_RUNNING_TOTALS, _COUNTS, _PAIRS = 0, 1, 2


def _check_quantisation(call: Call, experts: int) -> None:
    tokens, width = call.x.shape
    if call.quant_mode not in (_UNQUANTISED, _STATIC, _DYNAMIC):
        call.refuse(f"quant_mode={call.quant_mode}, which is for other chips,")
    if tokens == 0:  # the adapter returns before any check
        return
    if call.quant_mode == _STATIC:
        call.needs("scale", "offset", when="with quant_mode=0")
    else:
        call.forbids("offset", when="unless quant_mode is 0")
    shapes = {_UNQUANTISED: [[tokens]], _STATIC: [[1]], _DYNAMIC: [[experts, width], [1, width]]}[call.quant_mode]
    for name in ("scale", "offset"):
        call.expect(name, (torch.float32,), *shapes)


def _plan_init_routing(call: Call) -> list[Out]:
    for name in ("x", "expert_idx"):
        if (rank := getattr(call, name).dim()) != 2:
            call.fail(f"The {name} should be 2-Dimension, current is {rank}-Dimension.")
    call.expect("x", (*FLOATS, torch.int8))
    expect_no_reinterpretation(call, x_dtype=call.x)
    (tokens, width), choices = call.x.shape, call.expert_idx.shape[1]
    call.expect_index("expert_idx", torch.int32, (tokens, choices))
    for name, count in (("drop_pad_mode", 2), ("row_idx_type", 2), ("expert_tokens_num_type", 3)):
        call.one_of(name, range(count))
    if not call.active_expert_range or call.drop_pad_mode or call.expert_tokens_num_type == _PAIRS:
        call.require(call.expert_num > 0, f"expert_num must be positive, but got {call.expert_num}")
    active = call.active_expert_range = list(call.active_expert_range or (0, call.expert_num))
    call.require(len(active) == 2, f"The length of list active_expert_range should be 2, current is {len(active)}.")
    call.documented(
        "expert_num", max(call.expert_num, 0), range(1, 5121 if call.expert_tokens_num_type == _PAIRS else 10241)
    )
    if not 0 <= active[0] < active[1] or 0 < call.expert_num < active[1]:
        call.fail(f"active_expert_range must be [start, end] within expert_num, but got {active}")
    experts = active[1] - active[0]
    _check_quantisation(call, experts)
    rows = [tokens * choices if call.active_num <= 0 else min(call.active_num, tokens * choices)]
    if call.drop_pad_mode:
        call.require(call.expert_capacity > 0, "expert_capacity must be positive with drop_pad_mode=1")
        call.require(experts == call.expert_num, "active_expert_range must hold every expert with drop_pad_mode=1")
        call.require(call.row_idx_type == 0, "row_idx_type must be 0 with drop_pad_mode=1")
        rows = [experts, call.expert_capacity]
    return [
        Out((*rows, width), call.x.dtype if call.quant_mode == _UNQUANTISED else torch.int8),
        Out((tokens * choices,), torch.int32),
        Out((call.expert_num, 2) if call.expert_tokens_num_type == _PAIRS else (experts,), torch.int64),
        Out((rows[0] * rows[1] if call.drop_pad_mode else rows[0],), torch.float32),
    ]


def _histogram(call: Call, counts: Tensor) -> Tensor:
    report = counts.new_zeros(call.results[2].shape)
    if not call.expert_tokens_num_flag:
        return report
    if call.expert_tokens_num_type == _PAIRS:
        used = counts.nonzero()[:, 0]
        report[: len(used)] = torch.stack([used + call.active_expert_range[0], counts[used]], 1)
        return report
    return counts.cumsum(0) if call.expert_tokens_num_type == _RUNNING_TOTALS and not call.drop_pad_mode else counts


@operator(
    "npu_moe_init_routing_v2",
    _plan_init_routing,
    limits="What the card leaves unwritten is zero. Refused: `quant_mode` above 1",
)
def init_routing(call: Call) -> list[Tensor]:
    if len(call.x) == 0:
        return call.allocate(zeroed=True)
    (first, end), rows = call.active_expert_range, call.results[3].shape[0]
    chosen, experts = call.expert_idx.flatten().long() - first, end - first
    chosen, order = chosen.masked_fill(chosen < 0, torch.iinfo(torch.int32).max).sort(stable=True)
    chosen.clamp_(max=experts)  # all that are not active, behind the others
    counts = torch.bincount(chosen, minlength=experts + 1)
    places, routed = torch.arange(len(order), device=call.device), chosen < experts
    if call.drop_pad_mode:
        in_queue = places - (counts.cumsum(0) - counts)[chosen]
        places, routed = chosen * call.expert_capacity + in_queue, routed & (in_queue < call.expert_capacity)
    row_idx = order if call.row_idx_type else places.masked_fill(~routed, -1)[inverse(order)]

    routed &= places < rows
    sources, owners = order.new_full((rows,), -1), order.new_zeros(rows)
    sources[places[routed]], owners[places[routed]] = order[routed] // call.expert_idx.shape[1], chosen[routed]
    x, scale = take_rows(call.x, sources), torch.zeros(rows, dtype=torch.float32, device=call.device)
    if call.quant_mode == _STATIC:
        x = saturate(x.float() * call.scale + call.offset, torch.int8).masked_fill_(sources[:, None] < 0, 0)
    elif call.quant_mode == _DYNAMIC:
        smooth = 1 if call.scale is None else call.scale if len(call.scale) == 1 else call.scale[owners]
        x, scale = quantise_rows(x.float() * smooth, torch.int8)
    elif call.scale is not None:
        scale = take_rows(call.scale, sources)
    return [x.view(call.results[0].shape), row_idx, _histogram(call, counts[:experts].clone()), scale]


def _plan_finalize_routing(call: Call) -> list[Out]:
    rows = call.expanded_permuted_rows
    call.one_of("drop_pad_mode", range(4))
    call.expect("expanded_permuted_rows", FLOATS, ranks=(3,) if call.drop_pad_mode in (1, 3) else (2,))
    call.expect_index("expanded_src_to_dst_row", torch.int32, ranks=(1,))
    call.expect("scales", FLOATS, ranks=(2,))
    choices = max(1, call.k or 1) if call.scales is None else call.scales.shape[1]
    tokens = call.expanded_src_to_dst_row.shape[0] // choices if call.scales is None else call.scales.shape[0]
    call.expect_index("expanded_src_to_dst_row", torch.int32, (tokens * choices,))
    call.expect_index("export_for_source_row", torch.int32, (tokens, choices))
    for name in ("skip1", "skip2"):
        call.expect(name, (rows.dtype,), (tokens, rows.shape[-1]))
    if call.skip2 is not None:
        call.needs("skip1", when="with skip2")
    if call.bias is not None:
        call.needs("export_for_source_row", when="with bias")
        call.expect("bias", (rows.dtype,), (*call.bias.shape[:1], rows.shape[-1]))
    call.index_shape = tokens, choices
    return [Out((tokens, rows.shape[-1]), rows.dtype)]


@operator(
    "npu_moe_finalize_routing",
    _plan_finalize_routing,
    limits="`drop_pad_mode` 0 and 1 read the index column by column, 2 and 3 row by row; -1 is a dropped copy",
)
def finalize_routing(call: Call) -> Tensor:
    rows, index = call.expanded_permuted_rows.flatten(0, -2), call.expanded_src_to_dst_row
    call.expect_within("expanded_src_to_dst_row", index, -1, len(rows))
    index = (
        index.reshape(call.index_shape) if call.drop_pad_mode in (2, 3) else index.reshape(call.index_shape[::-1]).t()
    )
    out = merge(rows.float(), index, call.scales)
    if call.bias is not None:
        call.expect_within("export_for_source_row", call.export_for_source_row, 0, len(call.bias))
        out += merge(call.bias.float(), call.export_for_source_row, call.scales)
    for skip in (call.skip1, call.skip2):
        if skip is not None:
            out += skip
    return out
