"""The seven most used fused operators against the same maths in plain torch on the CPU, and attention's memory.

Exits with 1 if a limit is missed.
"""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import drynpu

drynpu.activate()

import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from timing import ratios  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

import torch_npu  # noqa: E402

TIME_LIMIT = 1.2
MEMORY_LIMIT = 12  # for ten times the length
TOKENS, HIDDEN, HEADS, EXPERTS, CHOICES = 1024, 2048, 8, 8, 4


def rms_norm(dtype):
    def plain(x, gamma):
        wide = x.float()
        return gamma * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(dtype)

    return plain, torch_npu.npu_rms_norm, [torch.randn(TOKENS, HIDDEN), torch.randn(HIDDEN)]


def in_float32(plain, dtype):
    """As a fused operator computes: in float32, with one rounding at the end."""
    return lambda *inputs: plain(*(tensor.float() for tensor in inputs)).to(dtype)


def rotary_mul_against_half(dtype):
    def plain(x, cos, sin):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    def without_gradients(function):
        return lambda x, cos, sin: function(x, cos.detach(), sin.detach())

    inputs = [torch.randn(1, TOKENS, HIDDEN // 128, 128), *torch.randn(2, 1, TOKENS, 1, 128)]
    return without_gradients(plain), without_gradients(torch_npu.npu_rotary_mul), inputs


def rotary_mul(dtype):
    plain, fused, inputs = rotary_mul_against_half(dtype)
    return in_float32(plain, dtype), fused, inputs


def swiglu_against_half(dtype):
    def plain(x):
        gate, value = x.chunk(2, -1)
        return F.silu(gate) * value

    return plain, torch_npu.npu_swiglu, [torch.randn(TOKENS, 2 * HIDDEN)]


def swiglu(dtype):
    plain, fused, inputs = swiglu_against_half(dtype)
    return in_float32(plain, dtype), fused, inputs


def causal_attention(query, key, value, mask):
    return torch_npu.npu_fusion_attention(query, key, value, HEADS, "BNSD", atten_mask=mask, scale=0.125, sparse_mode=3)


def triangle():
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def fusion_attention(dtype):
    def plain(query, key, value, mask):
        scores = (query.float() @ key.float().mT * 0.125).masked_fill(mask[:TOKENS, :TOKENS], -torch.inf)
        return (scores.softmax(-1) @ value.float()).to(dtype)

    return plain, causal_attention, [*torch.randn(3, 1, HEADS, TOKENS, 64), triangle()]


def fusion_attention_against_sdpa(dtype):
    def plain(query, key, value, _):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=0.125)

    return plain, *fusion_attention(dtype)[1:]


def grouped_matmul(dtype):
    def plain(x, weight, counts):  # in float32, since the CPU's half matmul is many times slower on most processors
        parts = x.split(counts.tolist())
        return torch.cat([(part.float() @ own.float()).to(dtype) for part, own in zip(parts, weight, strict=True)])

    def fused(x, weight, counts):
        return torch_npu.npu_grouped_matmul(
            [x], [weight], group_list=counts, split_item=2, group_type=0, group_list_type=1
        )

    counts = torch.randint(EXPERTS, [TOKENS]).bincount()
    return plain, fused, [torch.randn(TOKENS, HIDDEN), torch.randn(EXPERTS, HIDDEN, 256) / 32, counts]


def moe_token_permute(dtype):
    def plain(tokens, experts):
        order = experts.flatten().argsort(stable=True)
        return tokens.index_select(0, order // CHOICES), order.argsort().int()

    return (
        plain,
        torch_npu.npu_moe_token_permute,
        [torch.randn(TOKENS, HIDDEN), torch.randint(EXPERTS, [TOKENS, CHOICES])],
    )


def moe_token_unpermute(dtype):
    def plain(rows, index, probs):
        return (rows.index_select(0, index).view(TOKENS, CHOICES, -1) * probs[..., None]).sum(1)

    copies = TOKENS * CHOICES
    inputs = [torch.randn(copies, HIDDEN), torch.randperm(copies).int(), torch.rand(TOKENS, CHOICES)]
    return plain, torch_npu.npu_moe_token_unpermute, inputs


JOBS = [rms_norm, moe_token_unpermute, grouped_matmul, fusion_attention, rotary_mul, swiglu, moe_token_permute]
# Against other maths, which rounds at each step or keeps no softmax maximum. These have no limit.
FOR_COMPARISON = [rotary_mul_against_half, swiglu_against_half, fusion_attention_against_sdpa]


def ratio(job, dtype, backward, rounds):
    plain, fused, inputs = job(dtype)
    inputs = [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in inputs]
    on_card = tree_map_only(torch.Tensor, torch.Tensor.npu, inputs)
    expected = tree_leaves(plain(*inputs))[0]
    torch.testing.assert_close(tree_leaves(fused(*on_card))[0].cpu(), expected, atol=0.1, rtol=0.05)

    def contender(function, arguments):
        leaves = [tensor.requires_grad_(backward) for tensor in arguments if tensor.is_floating_point()]
        grad = expected.to(arguments[0].device)
        if backward:
            return lambda: torch.autograd.grad(tree_leaves(function(*arguments))[0], leaves, grad, allow_unused=True)
        return lambda: function(*arguments)

    with mock.patch("time.perf_counter", time.process_time):  # one thread, so CPU time is its time without the waits
        (over_plain,), _ = ratios([contender(plain, inputs), contender(fused, on_card)], rounds)
    return over_plain


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def print_memory(length):
    """The card's peak and the growth of the process's, over a causal forward and backward."""
    mask = triangle().npu()

    def step(length):
        inputs = [
            torch.randn(1, HEADS, length, 64, dtype=torch.float16, device="npu", requires_grad=True) for _ in "qkv"
        ]
        out = causal_attention(*inputs, mask)[0]
        out.backward(torch.ones_like(out))

    step(16)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    torch.npu.reset_peak_memory_stats()
    card, host = torch.npu.memory_allocated(), resident("VmRSS")
    step(length)
    print(torch.npu.max_memory_allocated() - card, resident("VmHWM") - host)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--only", default="", help="a part of a row's name, or 'memory'")
    parser.add_argument("--memory-of", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.memory_of:
        return print_memory(options.memory_of)
    missed = False
    print(f"{'npu time / plain cpu time':32}float32  bfloat16  with backward: float32  bfloat16")
    for job in [job for job in JOBS + FOR_COMPARISON if options.only in job.__name__]:
        passes = (False,) if job is grouped_matmul else (False, True)  # it has no backward
        row = [ratio(job, dtype, back, options.rounds) for back in passes for dtype in (torch.float32, torch.bfloat16)]
        missed |= job in JOBS and max(row) > TIME_LIMIT
        print(f"{job.__name__:30}", *(f"{value:{width}.2f}" for value, width in zip(row, (8, 9, 23, 9), strict=False)))
    if options.only in "memory":
        runs = [[sys.executable, __file__, f"--memory-of={length}"] for length in (1000, 10000)]
        short, long = ([*map(int, subprocess.check_output(run, stderr=subprocess.DEVNULL).split())] for run in runs)
        for name, small, large in zip(("card", "process"), short, long, strict=True):
            print(f"attention's peak, {name}: {small / 2**20:.1f} MiB at 1k tokens, {large / 2**20:.1f} MiB at 10k")
        missed |= long[0] > MEMORY_LIMIT * short[0] or long[1] > MEMORY_LIMIT * max(short)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
