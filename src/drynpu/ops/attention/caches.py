"""Keys and values for inference: dense or paged, and in half precision, int8 or packed int4."""

from __future__ import annotations

from enum import IntEnum

import torch
from torch import Tensor

from drynpu.ops.attention.layouts import as_bnsd, measure
from drynpu.ops.attention.names import JOINT_FACTORS
from drynpu.ops.call import FLOATS, Call
from drynpu.ops.packing import INT4_PER_WORD, unpack_int4


class Per(IntEnum):
    """What a quantised cache has one scale for."""

    CHANNEL = 0  # or one for all
    TOKEN = 1
    HEAD = 2
    TOKEN_AND_HEAD = 3
    SLOT = 4  # the scales are paged too
    SLOT_AND_HEAD = 5


_BY_HEAD = (Per.HEAD, Per.TOKEN_AND_HEAD, Per.SLOT_AND_HEAD)


class Cache:
    """One of `key`, `value` and `key_rope`. Making it validates it."""

    def __init__(self, call: Call, name: str, layout: str, heads: int, batch: int) -> None:
        self.call, self.name, self.layout, self.heads = call, name, layout, heads
        self.tensor: Tensor = getattr(call, name)
        self.paged = call.block_table is not None
        if self.paged:
            size, width = self.page_shape(call, name, heads)
            if size != call.block_size or size == 0:
                call.fail(f"block_size is {call.block_size}, but a block of {name} holds {size} tokens")
            self.length = call.block_table.shape[1] * size
        else:
            entries, _, self.length, width = measure(call, name, layout, heads, "num_key_value_heads")
            call.require(entries == batch, f"{name} must have the batch size of query")
        self.width = self.unpacked(width, self.tensor)
        self.factors: list[Tensor | None] = []
        if not self.tensor.is_floating_point():
            self._check_factors()

    @staticmethod
    def unpacked(width: int, tensor: Tensor) -> int:
        return width * INT4_PER_WORD if tensor.dtype == torch.int32 else width

    @staticmethod
    def page_shape(call: Call, name: str, heads: int) -> tuple[int, int]:
        """The tokens of a block, and the width of a head."""
        shape = getattr(call, name).shape
        if len(shape) not in (3, 4, 5):
            call.fail(f"when Page Attention enabled, {name}'s dim should be 3/4/5, but got {len(shape)}")
        if len(shape) < 5:
            return measure(call, name, "BSH" if len(shape) == 3 else "BNSD", heads, "num_key_value_heads")[2:]
        call.require(shape[1] == heads, f"{name} must have num_key_value_heads heads")
        return shape[3], shape[2] * shape[4]  # NZ tiles: [blocks, N, D / tile, block_size, tile]

    def _check_factors(self) -> None:
        call, names = self.call, [name.format(self.name) for name in self.call.names.factors]
        joint = not call.given(names[0]) and hasattr(call, JOINT_FACTORS[0])
        scale_name, offset_name, mode_name = JOINT_FACTORS if joint else names
        call.needs(scale_name, when=f"for a quantised {self.name}")
        self.mode = getattr(call, mode_name, Per.CHANNEL)
        if self.mode:
            call.one_of(mode_name, range(2 if joint else len(Per)))
        scale, offset = getattr(call, scale_name), getattr(call, offset_name)
        call.expect(scale_name, FLOATS, ranks=range(1, 6))
        call.expect_like(offset_name, scale)
        if joint:
            call.require(len(scale) == 2, "antiquant_scale must start with a dimension of 2, for key and value")
            which = ("key", "value").index(self.name)
            scale, offset = scale[which], None if offset is None else offset[which]
        call.require(self._suits(scale), f"the shape of {scale_name} does not suit {mode_name}={self.mode}")
        self.factors = [scale, offset]

    def _suits(self, scale: Tensor) -> bool:
        heads = self.heads if self.mode in _BY_HEAD else 1
        if self.mode in (Per.CHANNEL, Per.HEAD):
            return scale.numel() == heads or (self.mode == Per.CHANNEL and scale.numel() == self.heads * self.width)
        if self.mode in (Per.SLOT, Per.SLOT_AND_HEAD):
            return bool(self.paged and scale.numel() == self.tensor.shape[0] * heads * self.call.block_size)
        tokens = scale.shape[-1] if scale.dim() else 0
        entries = self.call.sequences if self.paged or not self.call.packed else 1
        return bool(scale.numel() == entries * heads * tokens and tokens >= self.length)

    def _gather(self, pages: Tensor, entry: int, tokens: slice) -> Tensor:
        used = self.call.block_table[entry, : -(-tokens.stop // self.call.block_size)]
        self.call.expect_within("block_table", used, 0, len(pages))
        blocks = pages.index_select(0, used)
        if blocks.dim() != 4:
            blocks = blocks.transpose(2, 3).flatten(3) if blocks.dim() == 5 else as_bnsd(blocks, "BSH", self.heads)
        return blocks.transpose(0, 1).flatten(1, 2)[None, :, tokens]

    def read(self, entry: int, tokens: slice) -> Tensor:
        """One sequence's tokens, as [1, heads, length, width]."""
        if self.paged:
            values = self._gather(self.tensor, entry, tokens)
        else:
            whole = as_bnsd(self.tensor, self.layout, self.heads)
            values = whole[min(entry, len(whole) - 1), None, :, tokens]
        return self._dequantised(values, entry, tokens) if self.factors else values

    def _dequantised(self, values: Tensor, entry: int, tokens: slice) -> Tensor:
        heads = self.heads if self.mode in _BY_HEAD else 1

        def aligned(factor: Tensor) -> Tensor:
            if self.mode in (Per.CHANNEL, Per.HEAD):
                return factor.reshape(self.heads if factor.numel() > 1 else 1, 1, -1)
            if self.mode in (Per.SLOT, Per.SLOT_AND_HEAD):
                return self._gather(factor.reshape(len(self.tensor), heads, -1, 1), entry, tokens)
            by_entry = factor.reshape(-1, heads, factor.shape[-1], 1)
            return by_entry[min(entry, len(by_entry) - 1), :, tokens]

        scale, offset = self.factors
        values = (unpack_int4(values) if values.dtype == torch.int32 else values).float()
        if offset is not None:
            values += aligned(offset)
        return values if scale is None else values.mul_(aligned(scale))
