"""The vendor's operators that communicate, against what one process computes from every rank's inputs."""

import pytest
import torch
import torch.distributed as dist
from harness import RANK, SIZE, main, same

import torch_npu

HALF = {"rtol": 2e-3, "atol": 2e-3}


def name_of(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("npu")).get_hccl_comm_name(RANK)


def check_matmuls():
    left, right = torch.randn(SIZE, 2 * SIZE, 256).half(), torch.randn(SIZE, 256, 3).half()
    arguments = left[RANK].npu(), right[RANK].npu(), name_of(dist.new_group()), SIZE
    same(
        torch_npu.npu_mm_reduce_scatter_base(*arguments),
        (left.double() @ right.double()).sum(0).chunk(SIZE)[RANK],
        **HALF,
    )
    product, gathered = torch_npu.npu_all_gather_base_mm(*arguments)
    same(gathered, left.flatten(0, 1))
    same(product, left.flatten(0, 1).double() @ right[RANK].double(), **HALF)
    assert torch_npu.npu_all_gather_base_mm(*arguments, gather_output=False)[1].numel() == 0
    with pytest.raises(RuntimeError, match="get_hccl_comm_name"):
        torch_npu.npu_mm_reduce_scatter_base(*arguments[:2], "unknown", SIZE)
    with pytest.raises(RuntimeError, match="world_size must be"):
        torch_npu.npu_all_gather_base_mm(*arguments[:3], 2 * SIZE)


def check_quantised_matmuls():
    left, right = (torch.randint(-9, 9, (SIZE, *shape), dtype=torch.int8) for shape in ((2 * SIZE, 256), (256, 3)))
    rows, columns = torch.rand(SIZE, 2 * SIZE, 1), torch.rand(SIZE, 1, 3)
    arguments = left[RANK].npu(), right[RANK].npu(), name_of(), SIZE
    options = {"x1_scale": rows[RANK].npu(), "x2_scale": columns[RANK].npu(), "output_dtype": torch.float16}
    scattered = torch_npu.npu_mm_reduce_scatter_base(*arguments, **options, comm_mode="aiv")
    same(scattered, ((left * rows) @ (right * columns)).sum(0).chunk(SIZE)[RANK], **HALF)
    product, _ = torch_npu.npu_all_gather_base_mm(*arguments, **options, comm_mode="aiv")
    same(product, (left * rows).flatten(0, 1) @ (right * columns)[RANK], **HALF)
    with pytest.raises(RuntimeError, match="quantization not supported"):
        torch_npu.npu_mm_reduce_scatter_base(*arguments, **options)


def check_tokens_reach_their_experts_and_come_back():
    """Expert e multiplies by e + 1."""
    own, tokens, choices = 3, 5, 2
    experts = own * SIZE
    x, weights = torch.randn(SIZE, tokens, 32).half(), torch.rand(SIZE, tokens, choices)
    anywhere = torch.rand(SIZE, tokens, experts).topk(choices).indices.int()
    first_rank_only = torch.arange(choices, dtype=torch.int32).expand_as(anywhere)
    some = torch.rand(anywhere.shape) < 0.6
    for ids, mask, quant_mode in (
        (anywhere, None, 0),
        (anywhere, some, 0),
        (first_rank_only, None, 0),
        (anywhere, None, 2),
    ):
        active = torch.ones_like(some) if mask is None else mask
        group = name_of(), SIZE, RANK, experts
        masked = {"x_active_mask": None if mask is None else mask[RANK].npu()}
        rows, scales, assist, counts, totals, *_ = torch_npu.npu_moe_distribute_dispatch_v2(
            x[RANK].npu(), ids[RANK].npu(), *group, quant_mode=quant_mode, **masked
        )
        mine = torch.arange(own) + RANK * own
        expected = [x[((ids == expert) & active).any(-1)] for expert in mine]
        same(counts, list(map(len, expected)))
        assert rows.shape == (tokens * SIZE * choices, 32)
        tolerance = {"rtol": 0, "atol": 0.15} if quant_mode else {"rtol": 5e-3, "atol": 5e-3}
        rows = (rows * scales[:, None]).half() if quant_mode else rows
        arrived = rows[: int(counts.sum())]
        same(arrived, torch.cat(expected), **tolerance)
        arrived *= (mine + 1).repeat_interleave(counts.cpu())[:, None].npu()
        combined = torch_npu.npu_moe_distribute_combine_v2(
            rows, ids[RANK].npu(), assist, totals, weights[RANK].npu(), *group, **masked
        )
        same(combined, (x * (weights * active * (ids + 1)).sum(-1, keepdim=True))[RANK], **tolerance)


main(globals())
