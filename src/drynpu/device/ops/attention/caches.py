"""Keys and values for inference: dense or paged, and in half precision, int8 or packed int4."""

from __future__ import annotations

import torch
from torch import Tensor

from drynpu.device.ops.attention.layouts import as_bnsd, measure
from drynpu.device.ops.call import FLOATS, Call
from drynpu.device.ops.packing import INT4_PER_WORD, unpack_int4

_PER_TOKEN = 1


class Cache:
    """One of `key`, `value` and `key_rope`. Making it validates it."""

    def __init__(self, call: Call, name: str, layout: str, heads: int, batch: int) -> None:
        self.call, self.name, self.layout, self.heads = call, name, layout, heads
        self.tensor: Tensor = getattr(call, name)
        self.paged = call.block_table is not None
        if self.paged:
            self._measure_pages()
        else:
            entries, _, self.length, self.width = measure(call, name, layout, heads, "num_key_value_heads")
            call.require(entries == batch, f"{name} must have the batch size of query")
        if self.tensor.dtype == torch.int32:
            self.width *= INT4_PER_WORD
        self.factors: list[Tensor | None] = []
        if not self.tensor.is_floating_point():
            self._check_factors(batch)

    def _measure_pages(self) -> None:
        call, tensor = self.call, self.tensor
        call.expect(self.name, (tensor.dtype,), ranks=(3, 4, 5))
        self.layout = "BSH" if tensor.dim() == 3 else "BNSD"
        if tensor.dim() == 5:  # NZ tiles: [blocks, N, D / tile, block_size, tile]
            size, self.width = tensor.shape[3], tensor.shape[2] * tensor.shape[4]
            call.require(tensor.shape[1] == self.heads, f"{self.name} must have num_key_value_heads heads")
        else:
            _, _, size, self.width = measure(call, self.name, self.layout, self.heads, "num_key_value_heads")
        if size != call.block_size or size == 0:
            call.fail(f"block_size is {call.block_size}, but a block of {self.name} holds {size} tokens")
        self.length = call.block_table.shape[1] * size

    def _check_factors(self, batch: int) -> None:
        call = self.call
        separate = call.given(f"{self.name}_antiquant_scale")
        prefix = f"{self.name}_antiquant" if separate else "antiquant"
        call.needs(f"{prefix}_scale", when=f"for a quantised {self.name}")
        self.mode = getattr(call, f"{prefix}_mode", 0)
        if self.mode not in (0, _PER_TOKEN):
            call.refuse(f"{prefix}_mode={self.mode}")
        scale, offset = getattr(call, f"{prefix}_scale"), getattr(call, f"{prefix}_offset")
        call.expect(f"{prefix}_scale", FLOATS, ranks=range(1, 6))
        call.expect_like(f"{prefix}_offset", scale)
        if not separate:
            call.require(len(scale) == 2, "antiquant_scale must start with a dimension of 2, for key and value")
            which = ("key", "value").index(self.name)
            scale, offset = scale[which], None if offset is None else offset[which]
        if self.mode == _PER_TOKEN:
            fits = scale.dim() > 0 and scale.numel() == batch * scale.shape[-1] and scale.shape[-1] >= self.length
        else:
            fits = scale.numel() == 1 or scale.numel() == self.heads * self.width
        call.require(fits, f"the shape of {prefix}_scale does not suit {prefix}_mode={self.mode}")
        self.factors = [scale, offset]

    def read(self, entry: int, tokens: slice) -> Tensor:
        """One sequence's tokens, as [1, heads, length, width]."""
        if self.paged:
            pages = self.call.block_table[entry, : -(-tokens.stop // self.call.block_size)]
            self.call.expect_within("block_table", pages, 0, len(self.tensor))
            blocks = self.tensor.index_select(0, pages)
            blocks = (
                blocks.transpose(2, 3).flatten(3) if blocks.dim() == 5 else as_bnsd(blocks, self.layout, self.heads)
            )
            values = blocks.transpose(0, 1).flatten(1, 2)[None, :, tokens]
        else:
            whole = as_bnsd(self.tensor, self.layout, self.heads)
            values = whole[min(entry, len(whole) - 1), None, :, tokens]
        return self._dequantised(values, entry, tokens) if self.factors else values

    def _dequantised(self, values: Tensor, entry: int, tokens: slice) -> Tensor:
        def aligned(factor: Tensor) -> Tensor:
            if self.mode == _PER_TOKEN:
                return factor.reshape(-1, factor.shape[-1])[entry, tokens, None]
            return factor.reshape(self.heads if factor.numel() > 1 else 1, 1, -1)

        scale, offset = self.factors
        values = (unpack_int4(values) if values.dtype == torch.int32 else values).float()
        if offset is not None:
            values += aligned(offset)
        return values if scale is None else values.mul_(aligned(scale))
