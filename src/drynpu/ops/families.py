"""Every family of operators. Importing one records its operators."""

# ruff: noqa: F401
from drynpu.ops import (
    activations,
    adamw,
    batch_norm,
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
    recurrent,
    rotary,
    rotary_tables,
    routing,
    sampling,
    transposed_matmul,
    wider_products,
)
from drynpu.ops.attention import atb, forms, merging, training
from drynpu.ops.communicating import experts, matmuls
from drynpu.ops.registry import OPERATORS
