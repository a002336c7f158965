"""Every family of operators. Importing one records its operators."""

# ruff: noqa: F401
from drynpu.device.ops import (
    activations,
    adamw,
    block_quant,
    casts,
    dropout,
    grouped_matmul,
    loss,
    norms,
    permute,
    quant_matmul,
    quantize,
    rotary,
    routing,
)
from drynpu.device.ops.attention import inference, training
from drynpu.device.ops.registry import OPERATORS
