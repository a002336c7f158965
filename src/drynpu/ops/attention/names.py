"""What each form of attention for inference calls its arguments. An error names them as the caller does."""

from __future__ import annotations

from typing import NamedTuple


class Names(NamedTuple):
    heads: str = "num_heads"
    scale: str = "scale"
    query_lengths: str = "actual_seq_lengths"
    key_lengths: str = "actual_seq_lengths_kv"
    out_scale: str = "quant_scale2"
    out_offset: str = "quant_offset2"
    wants_lse: str = "softmax_lse_flag"
    # The scale, offset and mode of a quantised key or value.
    factors: tuple[str, str, str] = ("{}_antiquant_scale", "{}_antiquant_offset", "{}_antiquant_mode")
    sparse_modes: tuple[int, ...] = (0, 1, 2, 3, 4)


JOINT_FACTORS = ("antiquant_scale", "antiquant_offset", "antiquant_mode")  # of key and value, stacked

FUSED = Names()
PROMPT = Names(scale="scale_value")
INCREMENTAL = Names(scale="scale_value", key_lengths="actual_seq_lengths")
V2 = Names(
    heads="num_query_heads",
    scale="softmax_scale",
    query_lengths="actual_seq_qlen",
    key_lengths="actual_seq_kvlen",
    out_scale="quant_scale_out",
    out_offset="quant_offset_out",
    wants_lse="return_softmax_lse",
    factors=("dequant_scale_{}", "dequant_offset_{}", "{}_quant_mode"),
    sparse_modes=(0, 1, 2, 3, 4, 9),
)
