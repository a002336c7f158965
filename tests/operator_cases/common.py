"""What a case is, and the makers and naive formulas that several families share."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_npu
from drynpu.ops.families import OPERATORS

HALF, BFLOAT = torch.float16, torch.bfloat16


class Case(NamedTuple):
    overload: str
    arguments: Callable  # gives the positional arguments, then a dict of keywords
    naive: Callable  # gives the leading results; None is not compared
    label: str = ""
    writes: tuple = ()  # the positions of arguments that it overwrites. They follow its results

    def __str__(self):
        return f"{self.overload}-{self.label}" if self.label else self.overload

    @property
    def function(self):
        return getattr(torch_npu, self.overload.partition(".")[0])

    @property
    def op(self):
        return getattr(self.function, self.overload.partition(".")[2] or "default")

    def place(self, args, kwargs, device="npu"):
        """Copies on the card, but for those that the operator takes on the host."""
        names, on_host = [each.name for each in self.op._schema.arguments], OPERATORS[self.overload].host_arguments
        moved, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device), (args, kwargs))
        return [old if name in on_host else new for name, old, new in zip(names, args, moved, strict=False)], kwargs

    def outcome(self, results, args):
        """The results, and what was overwritten, as one flat list."""
        return [value for value in tree_leaves([results, [args[at] for at in self.writes]]) if value is not None]

    def run(self, args, kwargs, function=None):
        args, kwargs = self.place(args, kwargs)
        return self.outcome((function or self.function)(*args, **kwargs), args)


def to_npu(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().npu(), tree)


def to_double(tree):
    return tree_map_only(torch.Tensor, lambda x: x.detach().double() if x.is_floating_point() else x, tree)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def ints(*shape, limit=128, dtype=torch.int8):
    return torch.randint(-limit, limit, shape, dtype=dtype)


def gradients_of(function, inputs, grad):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(function(*inputs), inputs, grad)


def cases(names, arguments, naive, label=""):
    return [Case(name, arguments, naive, label) for name in names.split()]


def attention(query, key, value, scale, hidden=None, bias=0, kept=1, sink=None):
    """On [batch, heads, length, width]. Gives the result, and each row's largest score and sum."""
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = query @ key.mT * scale + bias
    if hidden is not None:
        scores = scores.masked_fill(hidden.bool(), -math.inf)
    if sink is not None:
        scores = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:3], 1)], -1)
    peak = scores.detach().amax(-1, keepdim=True)
    terms = (scores - peak.nan_to_num(neginf=0)).exp()
    total = terms.sum(-1, keepdim=True)
    return (terms[..., : key.shape[2]] / total.clamp(min=1e-300) * kept) @ value, peak, total


def qkv(rows=5, dtype=torch.float32):
    return randn(2, 4, rows, 8, dtype=dtype), randn(2, 2, 6, 8, dtype=dtype), randn(2, 2, 6, 8, dtype=dtype)


def rms_norm(x, gamma, epsilon=1e-6):
    rstd = 1 / (x.square().mean(list(range(-gamma.dim(), 0)), keepdim=True) + epsilon).sqrt()
    return x * rstd * gamma, rstd


def rotation(width, mode):
    matrix = torch.zeros(width, width)
    for pair in range(width // 2):
        first, second = (pair, pair + width // 2) if mode == "half" else (2 * pair, 2 * pair + 1)
        matrix[first, second], matrix[second, first] = 1, -1
    return matrix


def rotary(x, cos, sin, mode="half"):
    return x * cos + x @ rotation(x.shape[-1], mode).to(x) * sin


def to_int8(values):
    return values.round().clamp(-128, 127).to(torch.int8)


def pack(values):
    words = sum((values[..., place::8].long() % 16) * 16**place for place in range(8))
    return torch.where(words >= 2**31, words - 2**32, words).int()


def unpack(words):
    if words.dtype != torch.int32:
        return words.double()
    if words.stride(-1) != 1:
        return unpack(words.mT).mT
    digits = torch.stack([words.long() // 16**place % 16 for place in range(8)], -1).flatten(-2)
    return torch.where(digits > 7, digits - 16, digits).double()


def int4(*shape):
    return pack(ints(*shape, limit=8))


def dynamic_quant(x, top=127):
    scale = x.abs().amax(-1) / top
    values = (x / scale[..., None]).nan_to_num()
    return to_int8(values) if top == 127 else pack(values.round()), scale


def packed_scale(scale, offset=0):
    return (scale.float().view(torch.int32).long() % 2**32) // 2**13 * 2**13 + 2**46 + offset % 512 * 2**37
