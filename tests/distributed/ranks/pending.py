"""Calls that are still pending on rank 0, because rank 1 is late."""

import pickle
import time
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import torch
import torch.distributed as dist
from harness import RANK, main, same

import torch_npu
from drynpu import enforce

COUNT = 2**16


def full(value, count=COUNT):
    return torch.full((count,), float(value), device="npu")


def late():
    dist.barrier()
    time.sleep(0.15 * RANK)


def exchange(output, tensor):
    return dist.batch_isend_irecv([dist.P2POp(dist.isend, tensor, 1 - RANK), dist.P2POp(dist.irecv, output, 1 - RANK)])


def sent(tensor):
    return pickle.loads(ForkingPickler.dumps(tensor))


def check_a_call_keeps_its_input():
    calls = {
        2: lambda output, tensor: dist.reduce_scatter_tensor(output[: COUNT // 2], tensor, async_op=True),
        1: lambda output, tensor: exchange(output, tensor)[0],
    }
    changes = [
        lambda tensor: tensor.untyped_storage().resize_(0),
        lambda tensor: tensor.resize_(4 * COUNT),
        lambda tensor: tensor.set_(),
        lambda tensor: (sent(tensor), tensor.untyped_storage().resize_(0)),
    ]
    for expected, call in calls.items():
        for change in changes:
            output, tensor = full(0), full(1)
            late()
            work = call(output, tensor)
            change(tensor)
            _reusers = [full(7) for _ in range(4)]
            work.wait()
            same(output[: COUNT // 2], full(expected, COUNT // 2).cpu())


def check_a_freed_output_is_not_written_over_other_tensors():
    late()
    work = dist.all_reduce(output := full(1), async_op=True)
    output.untyped_storage().resize_(0).resize_(4 * COUNT)
    others = [output.fill_(7), *(full(7) for _ in range(4))]
    work.wait()
    assert torch.stack(others).eq(7).all()


def check_an_output_that_is_sent_away_gets_its_result():
    output = full(1)
    late()
    work = dist.all_reduce(output[1:], async_op=True)
    received = sent(output)
    work.wait()
    same(torch.stack([output[:2], received[:2]]), [[1, 2], [1, 2]])


def check_what_waits_for_the_card_waits_for_every_group():
    group = dist.new_group()
    waits = [torch.npu.synchronize, torch.accelerator.synchronize, torch.npu.empty_cache, dist.barrier]
    for wait in [*waits, getattr(torch.accelerator, "empty_cache", torch.npu.empty_cache)]:
        total, received = full(1), full(0)
        late()
        dist.all_reduce(total, group=group, async_op=True)
        dist.isend(full(3), 1 - RANK, group), dist.irecv(received, 1 - RANK, group)
        wait()
        same(torch.stack([total[-1], received[-1]]), [2, 3])


def check_another_cards_synchronize_does_not_wait():
    host = dist.new_group(backend="gloo")
    work = dist.irecv(received := full(0), 1 - RANK)
    torch.npu.synchronize(1 - RANK)
    dist.barrier(host)
    dist.send(full(3), 1 - RANK)
    work.wait()
    same(received[-1], 3)


def check_a_wait_covers_the_earlier_calls_on_its_stream():
    received = full(0)
    if RANK == 0:
        dist.irecv(received, 1)
        dist.send(full(3), 1)
    else:
        dist.recv(received, 0)
        time.sleep(0.15)
        dist.send(full(3), 0)
    same(received[-1], 3)


def check_a_callback_can_synchronize():
    late()
    first = dist.all_reduce(full(1), async_op=True).get_future().then(lambda done: torch.npu.synchronize())
    dist.all_reduce(total := full(1))
    first.wait()
    same(total[-1], 2)


def check_a_full_card_waits_for_memory_that_calls_hold():
    torch.npu.empty_cache()
    torch.npu.set_per_process_memory_fraction(40 * 2**20 / torch.npu.get_device_properties().total_memory)
    late()
    dist.all_reduce(full(1, 6 * 2**20), async_op=True)
    same(full(5, 6 * 2**20)[0], 5)
    torch.npu.set_per_process_memory_fraction(1.0)


def check_the_end_of_a_group_waits_for_its_messages():
    group, received = dist.new_group(), full(0)
    time.sleep(0.5 * RANK)
    dist.isend(full(3), 1 - RANK, group), dist.irecv(received, 1 - RANK, group)
    dist.destroy_process_group(group)
    same(received[-1], 3)


def check_a_replay_keeps_messages_in_flight():
    tensor, received, graph = full(0), full(0), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        sending = dist.isend(tensor, 1 - RANK)
        doubled = tensor * 2
        dist.irecv(received, 1 - RANK).wait(), sending.wait()
        total = doubled + received
        tensor.zero_()
    tensor.fill_(RANK + 1)
    graph.replay()
    same(total[-1], 4 + RANK)


def check_an_allowed_call_is_computed():
    with mock.patch.object(enforce, "is_allowed", lambda rule: True):
        table = torch.arange(6, device="npu").view(3, 2) * (RANK + 1)
        dist.all_reduce(table[:, 0], torch_npu.distributed._make_hccl_premul_sum(2.0))
        same(table, [[0, RANK + 1], [12, 3 * (RANK + 1)], [24, 5 * (RANK + 1)]])
        dist.all_gather(list(table.unbind(1)), full(RANK + 1, 3).long())
        same(table, [[1, 2]] * 3)
        dist.all_gather_coalesced([[row] for row in table[:2]], [full(RANK + 5, 2).long()])
        same(table[:2], [[5, 5], [6, 6]])


main(globals())
