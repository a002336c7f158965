"""Every call's values, on any even number of ranks."""

import functools
import hashlib
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from harness import RANK, SIZE, main, same
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh

import torch_npu
from torch_npu._C._distributed_c10d import ProcessGroupHCCL

RANKS = range(SIZE)
LAST, NEXT, PREVIOUS = SIZE - 1, (RANK + 1) % SIZE, (RANK - 1) % SIZE
REDUCIBLE = [torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32]
MOVABLE = [*REDUCIBLE, torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.float64]
OPS = {
    ReduceOp.SUM: lambda stack: stack.sum(0),
    ReduceOp.PRODUCT: lambda stack: stack.prod(0),
    ReduceOp.MIN: lambda stack: stack.amin(0),
    ReduceOp.MAX: lambda stack: stack.amax(0),
    ReduceOp.AVG: lambda stack: stack.sum(0) / SIZE,
}


def data(rank, *shape, dtype=torch.float32):
    """What a rank holds: small whole numbers, exact in every dtype."""
    return torch.randint(0, 4, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def mine(*shape, dtype=torch.float32):
    return data(RANK, *shape, dtype=dtype).npu()


def everyones(*shape):
    return torch.stack([data(rank, *shape) for rank in RANKS])


def blank(*shape, dtype=torch.float32):
    return torch.full(shape, 9).to(dtype).npu()


def blocking_and_async(check):
    def blocking(collective, *arguments, **options):
        assert collective(*arguments, **options) is None

    def waited(collective, *arguments, **options):
        work = collective(*arguments, **options, async_op=True)
        assert work.wait() and work.is_completed()

    return lambda: [check(call) for call in (blocking, waited)]


@blocking_and_async
def check_reductions(call):
    for dtype in REDUCIBLE:
        for op, combine in OPS.items():
            expected = combine(everyones(SIZE * 2, 3)).to(dtype)
            tensor, share = mine(SIZE * 2, 3, dtype=dtype), blank(2, 3, dtype=dtype)
            call(dist.reduce_scatter_tensor, share, tensor, op)
            same(share, expected.chunk(SIZE)[RANK])
            call(dist.reduce_scatter, share.fill_(9), list(tensor.chunk(SIZE)), op)
            same(share, expected.chunk(SIZE)[RANK])
            call(dist.reduce, tensor, LAST, op)
            same(tensor, expected if RANK == LAST else data(RANK, SIZE * 2, 3))
            call(dist.all_reduce, tensor := mine(SIZE * 2, 3, dtype=dtype), op)
            same(tensor, expected)


def check_bool_and_uint8_reductions():
    for dtype in (torch.bool, torch.uint8):
        for op, combine in OPS.items():
            dist.all_reduce(tensor := mine(16, dtype=dtype), op)
            same(tensor, combine(everyones(16).to(dtype).long()).long().to(dtype))


def check_premul_sum():
    op = torch_npu.distributed._make_hccl_premul_sum(0.5)
    expected = everyones(SIZE).sum(0) / 2
    tensor, share = mine(SIZE), blank(1)
    dist.reduce_scatter_tensor(share, tensor, op)
    same(share, expected[RANK, None])
    torch_npu.distributed.reduce_scatter_tensor_uneven(share.zero_(), tensor, op=op)
    same(share, expected[RANK, None])
    dist.all_reduce(tensor, op)
    same(tensor, expected)


@blocking_and_async
def check_moves(call):
    for dtype in MOVABLE:
        stack = everyones(SIZE, 3).to(dtype)
        own, whole = mine(SIZE, 3, dtype=dtype), functools.partial(blank, SIZE, SIZE, 3, dtype=dtype)
        call(dist.all_gather_into_tensor, output := whole(), own)
        same(output, stack)
        call(dist.all_gather, list(output := whole()), own)
        same(output, stack)
        call(dist.scatter, output := blank(SIZE, 3, dtype=dtype), list(stack.npu()) if RANK == LAST else None, LAST)
        same(output, stack[RANK])
        call(dist.all_to_all_single, output := blank(SIZE, 3, dtype=dtype), own)
        same(output, stack[:, RANK])
        call(dist.all_to_all, list(output := blank(SIZE, 3, dtype=dtype)), list(own))
        same(output, stack[:, RANK])
        call(dist.broadcast, own, LAST)
        same(own, stack[LAST])
    call(dist.barrier)


@blocking_and_async
def check_gather_warns_on_its_destination(call):
    if RANK != LAST:
        return call(dist.gather, mine(RANK + 1), None, LAST)
    outputs = [blank(rank + 1) for rank in RANKS]
    with pytest.warns(UserWarning, match="HCCL doesn't support gather"):
        call(dist.gather, mine(RANK + 1), outputs, LAST)
    same(torch.cat(outputs), torch.cat([data(rank, rank + 1) for rank in RANKS]))


@blocking_and_async
def check_uneven_sizes(call):
    lengths, total = list(RANKS), sum(RANKS)  # rank 0 has nothing
    joined = torch.cat([data(rank, rank, 2) for rank in RANKS])
    call(dist.all_gather, list((output := blank(total, 2)).split(lengths)), mine(RANK, 2))
    same(output, joined)
    call(torch_npu.distributed.all_gather_into_tensor_uneven, output := blank(total, 2), mine(RANK, 2), lengths)
    same(output, joined)

    summed = everyones(total, 2).sum(0).split(lengths)[RANK]
    call(dist.reduce_scatter, output := blank(RANK, 2), list(mine(total, 2).split(lengths)))
    same(output, summed)
    call(torch_npu.distributed.reduce_scatter_tensor_uneven, output := blank(RANK, 2), mine(total, 2), lengths)
    same(output, summed)

    call(dist.all_to_all_single, output := blank(SIZE * RANK, 2), mine(total, 2), [RANK] * SIZE, lengths)
    same(output, everyones(total, 2).split(lengths, dim=1)[RANK].flatten(0, 1))


def check_reduce_scatter_joins_equal_tensors():
    dist.reduce_scatter(output := blank(2), [mine(2 * SIZE - 1)])
    same(output, torch.cat([everyones(2 * SIZE - 1).sum(0), torch.zeros(1)]).chunk(SIZE)[RANK])


def check_odd_tensors():
    for shape in ((), (0,), (2, 0)):
        dist.all_reduce(tensor := mine(*shape))
        same(tensor, everyones(*shape).sum(0))
        dist.broadcast(tensor := mine(*shape), 0)
        same(tensor, data(0, *shape))
    dist.all_reduce(torch.view_as_complex(pairs := mine(3, 2)))
    same(pairs, everyones(3, 2).sum(0))
    dist.all_reduce((matrix := mine(3, 2))[1])
    same(matrix, torch.stack([data(RANK, 3, 2)[0], everyones(3, 2).sum(0)[1], data(RANK, 3, 2)[2]]))
    dist.all_reduce(parameter := torch.nn.Parameter(mine(3)))
    same(parameter, everyones(3).sum(0))
    dist.all_gather(transposed := [blank(3, 2).T for _ in RANKS], mine(2, 3))
    same(torch.stack(transposed), everyones(2, 3))
    dist.broadcast(tensor := mine(6).view(2, 3) if RANK else mine(6), 0)  # the card sees only the count
    same(tensor.flatten(), data(0, 6))


def check_in_place_forms():
    whole = blank(SIZE, 2)
    dist.all_gather_into_tensor(whole, whole[RANK].copy_(mine(2)))
    same(whole, everyones(2))
    whole = mine(SIZE, 2)
    dist.reduce_scatter_tensor(whole[RANK], whole)
    same(whole[RANK], everyones(SIZE, 2).sum(0)[RANK])


@blocking_and_async
def check_modes_do_not_reach_the_host_side(call):
    for mode in (torch.inference_mode, lambda: torch.device("npu"), lambda: torch.autocast("npu")):
        tensor, expected = data(RANK, SIZE), everyones(SIZE).sum(0)
        with mode():
            call(dist.reduce_scatter_tensor, share := blank(1), tensor := tensor.npu(), ReduceOp.AVG)
            call(dist.all_reduce, tensor)
        same(tensor, expected)
        same(share, expected[RANK, None] / SIZE)


def check_nothing_is_charged_to_the_card_or_kept():
    before = torch.npu.memory_allocated()
    tensor, whole = mine(1000), blank(SIZE, 1000)
    torch.npu.reset_peak_memory_stats()
    dist.all_gather_into_tensor(whole, tensor)
    assert torch.npu.max_memory_allocated() == torch.npu.memory_allocated()
    del tensor, whole
    assert torch.npu.memory_allocated() == before


def check_async_calls_return_before_the_others_arrive():
    """Rank 0 only lets the others start once all its own calls have been issued."""
    tensors, token = [mine(4) for _ in range(5)], mine(1)
    if RANK:
        dist.recv(token, 0)
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    if not RANK:
        assert not works[0].is_completed()
        for rank in RANKS[1:]:
            dist.send(token, rank)
    same(works[-1].get_future().then(lambda done: done.value()[0] * 2).wait(), everyones(4).sum(0) * 2)
    same(torch.stack(tensors), everyones(4).sum(0).expand(5, 4))


def check_point_to_point():
    first, second = blank(3), blank(2, dtype=torch.float64)
    works = [dist.isend(mine(3), NEXT), dist.isend(mine(2, dtype=torch.float64), NEXT, tag=7)]
    works += [dist.irecv(first, PREVIOUS), dist.irecv(second, PREVIOUS, tag=7)]
    assert all(work.wait() for work in works)
    same(first, data(PREVIOUS, 3))
    same(second, data(PREVIOUS, 2))
    for target, source in ((NEXT, PREVIOUS), (RANK, RANK)):
        batch = [dist.P2POp(dist.irecv, output := blank(4), source), dist.P2POp(dist.isend, mine(4), target)]
        (work,) = dist.batch_isend_irecv(batch)
        work.wait()
        same(output, data(source, 4))
    backend = dist.group.WORLD._get_backend(torch.device("npu"))
    backend.batch_isend_irecv(["isend", "irecv"], [mine(4), output := blank(4)], [NEXT, PREVIOUS]).wait()
    same(output, data(PREVIOUS, 4))


def check_coalesced_forms():
    lengths = range(1, 200)  # enough for the description of the call to outgrow its first message
    dist.all_reduce_coalesced(tensors := [mine(length) for length in lengths])
    same(torch.cat(tensors), torch.cat([everyones(length).sum(0) for length in lengths]))
    for device in (None, torch.device("npu")):
        wholes, shares = [blank(SIZE, 2), blank(SIZE, 3)], [blank(2), blank(3)]
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            for whole in wholes:
                dist.all_gather_into_tensor(whole, mine(whole.size(1)))
        manager.wait()
        with dist._coalescing_manager(device=device):
            for share, whole in zip(shares, wholes, strict=True):
                dist.reduce_scatter_tensor(share, whole)
        for share, whole in zip(shares, wholes, strict=True):
            same(whole, everyones(len(share)))
            same(share, data(RANK, len(share)) * SIZE)


def check_objects():
    objects = [{"rank": rank, "text": "卡" * 300 * rank} for rank in RANKS]
    dist.all_gather_object(gathered := [None] * SIZE, objects[RANK])
    assert gathered == objects
    dist.gather_object(objects[RANK], gathered := [None] * SIZE if RANK == 0 else None)
    assert gathered == (objects if RANK == 0 else None)
    dist.broadcast_object_list(box := [objects[RANK]], LAST)
    assert box == [objects[LAST]]
    dist.scatter_object_list(box, objects if RANK == 0 else None)
    assert box == [objects[RANK]]
    if RANK % 2:
        dist.recv_object_list(box, RANK - 1)
        assert box == [objects[RANK - 1]]
    else:
        dist.send_object_list(box, RANK + 1)


def functional_calls(tensor):
    world = dist.group.WORLD
    return [
        functional.all_reduce(tensor * 2, "avg", world) + 0,
        functional.all_gather_tensor(tensor, 0, world) + 0,
        functional.reduce_scatter_tensor(tensor, "sum", 0, world) + 0,
        functional.all_to_all_single(tensor, None, None, world) + 0,
        functional.broadcast(tensor, LAST, world) + 0,
        sum(functional.all_reduce_coalesced([tensor, tensor + 1], "max", world)),
        sum(functional.all_gather_into_tensor_coalesced([tensor, tensor + 1], world)),
        sum(functional.reduce_scatter_tensor_coalesced([tensor, tensor + 1], "sum", [0, 0], world)),
    ]


def check_functional_forms(calls=functional_calls):
    stack = everyones(SIZE, 3)
    expected = [stack.mean(0) * 2, stack.flatten(0, 1), stack.sum(0)[RANK, None], stack[:, RANK], stack[LAST]]
    expected += [stack.amax(0) * 2 + 1, stack.flatten(0, 1) * 2 + 1, stack.sum(0)[RANK, None] * 2 + SIZE]
    for result, values in zip(calls(mine(SIZE, 3)), expected, strict=True):
        same(result, values)


def compiled(backend):
    """Run by name."""
    check_functional_forms(torch.compile(functional_calls, backend=backend, fullgraph=True))

    @torch.compile(backend=backend, fullgraph=True)
    def in_place(tensor):
        doubled = tensor * 2
        dist.all_reduce(doubled)
        return doubled + 1

    same(in_place(mine(5)), everyones(5).sum(0) * 2 + 1)
    with pytest.raises(RuntimeError, match="Unsupported data type"):
        in_place(mine(5, dtype=torch.float64))


with_aot_eager = functools.partial(compiled, "aot_eager")
with_inductor = functools.partial(compiled, "inductor")


def check_a_graph_replays_its_collectives():
    tensor, received, graph = blank(4), blank(4), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        dist.all_reduce(doubled := tensor * 2)
        gathered = functional.all_gather_tensor(doubled, 0, dist.group.WORLD) + 1
        works = dist.isend(tensor, NEXT), dist.irecv(received, PREVIOUS)
        assert all(work.wait() for work in works)
    tensor.copy_(mine(4))
    graph.replay()
    same(gathered, everyones(4).sum(0).repeat(SIZE) * 2 + 1)
    same(received, data(PREVIOUS, 4))


def check_gradients():
    tensor = mine(2).requires_grad_()
    whole = differentiable._all_gather_base(blank(2 * SIZE), tensor)
    (whole * mine(2 * SIZE)).sum().backward()
    same(tensor.grad, everyones(2 * SIZE).sum(0).chunk(SIZE)[RANK])
    tensor.grad = None
    (torch.cat(differentiable.all_gather(tensor)) * mine(2 * SIZE)).sum().backward()
    same(tensor.grad, everyones(2 * SIZE).sum(0).chunk(SIZE)[RANK])


def check_subgroups_and_options():
    options = ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": 200, "group_name": "odd"}
    group = dist.new_group(RANKS[1::2], pg_options=options)
    if RANK % 2:
        backend = group._get_backend(torch.device("npu"))
        assert isinstance(backend, ProcessGroupHCCL) and dist.get_backend(group) == backend.name() == "hccl"
        assert backend.options.hccl_config["hccl_buffer_size"] == 200 and backend.get_hccl_comm_name(RANK) == "odd"
        dist.all_reduce(tensor := mine(3), group=group)
        same(tensor, everyones(3)[1::2].sum(0))
        dist.broadcast(tensor := mine(3), LAST, group)
        same(tensor, data(LAST, 3))
        dist.destroy_process_group(group)


def check_a_group_with_gloo_for_the_host():
    group = dist.new_group(backend="cpu:gloo,npu:hccl")
    dist.all_reduce(on_host := data(RANK, 3, dtype=torch.float64), group=group)
    dist.all_reduce(on_card := mine(3), group=group)
    same(on_card, everyones(3).sum(0))
    same(on_card, on_host)
    dist.barrier(group)


def check_a_device_mesh():
    mesh = init_device_mesh("npu", (2, SIZE // 2), mesh_dim_names=("outer", "inner"))
    dist.all_reduce(tensor := mine(3), group=mesh.get_group("outer"))
    same(tensor, everyones(3).view(2, SIZE // 2, 3).sum(0)[RANK % (SIZE // 2)])


def check_bits_do_not_depend_on_timing():
    """The digest is for comparing between runs."""
    values = torch.randn(SIZE * 5000, generator=torch.Generator().manual_seed(RANK)) * 10.0**RANK
    digests = set()
    for late in RANKS:
        results = [blank(5000), values.npu(), values.npu()]
        time.sleep(0.02 * (late == RANK))
        dist.reduce_scatter_tensor(results[0], results[1])
        dist.all_reduce(results[1])
        dist.reduce(results[2], 0)
        digests.add(hashlib.sha256(torch.cat(results).cpu().numpy().tobytes()).hexdigest())
    (digest,) = digests
    print(f"digest {RANK} {digest}\n", end="", flush=True)


def check_deterministic_reductions_sum_in_rank_order():
    parts = [torch.randn(1001, generator=torch.Generator().manual_seed(rank)) for rank in RANKS]
    expected = functools.reduce(torch.add, parts)

    def check():
        for start in (0, 300, 1000):  # an element's bits do not depend on its place
            dist.all_reduce(tensor := parts[RANK][start:].npu())
            same(tensor, expected[start:], atol=0, rtol=0)
        dist.reduce(tensor := parts[RANK].npu(), LAST)
        same(tensor, expected if RANK == LAST else parts[RANK], atol=0, rtol=0)

    with mock.patch.dict(os.environ, {"HCCL_DETERMINISTIC": "True"} if RANK == 1 else {}):
        check()
    torch_npu.npu.set_deterministic_level(1)
    check()
    check_bool_and_uint8_reductions()
    check_premul_sum()
    check_odd_tensors()
    torch_npu.npu.set_deterministic_level(0)


main(globals())
