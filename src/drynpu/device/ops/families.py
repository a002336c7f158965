"""Every family of operators. Importing one records its operators."""

# ruff: noqa: F401
from drynpu.device.ops import (
    activations,
    adamw,
    block_quant,
    cache_writes,
    casts,
    delta_rule,
    dropout,
    fused_quant,
    gating,
    grouped_matmul,
    latent_cache,
    loss,
    norms,
    permute,
    quant_matmul,
    quantize,
    rotary,
    rotary_tables,
    routing,
    sampling,
    transposed_matmul,
)
from drynpu.device.ops.attention import atb, forms, merging, training
from drynpu.device.ops.registry import OPERATORS
