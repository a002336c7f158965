"""Calls on two ranks that would hang or corrupt on a card."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import RANK, main, same

SHORT = timedelta(seconds=1)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="npu")


def fails(calls, *phrases):
    """Each rank makes its own call, and gets an error with every phrase."""
    with pytest.raises(RuntimeError) as caught:
        calls[RANK]()
    assert all(phrase in str(caught.value) for phrase in phrases), str(caught.value)


def impatient_group():
    group = dist.new_group()
    group._get_backend(torch.device("npu"))._set_default_timeout(SHORT)
    return group


def check_different_collectives():
    calls = [lambda: dist.all_reduce(ones(2)), lambda: dist.broadcast(ones(2), 0)]
    fails(calls, "the collective", "rank 0: all_reduce(float32[2], op=SUM)", "rank 1: broadcast(float32[2], src=0)")
    fails([dist.barrier, calls[0]], "rank 0: barrier()", "rank 1: all_reduce(")


def check_different_arguments():
    def reducing(*tensors):
        return [lambda tensor=tensor: dist.all_reduce(tensor, async_op=True).wait() for tensor in tensors]

    fails(reducing(ones(2), ones(3000)), "the shape", "rank 0: all_reduce(float32[2]", "1: all_reduce(float32[3000]")
    fails(reducing(ones(2, 3), ones(3, 2)), "the shape", "float32[2, 3]", "float32[3, 2]")
    fails(reducing(ones(2), ones(2, dtype=torch.int32)), "the dtype", "rank 1: all_reduce(int32[2]")
    fails([lambda: dist.broadcast(ones(2), RANK)] * 2, "the root", "src=0", "src=1")
    fails([lambda: dist.all_reduce(ones(2)), lambda: dist.all_reduce(ones(2), dist.ReduceOp.MAX)], "the reduce op")


def check_different_sizes():
    own = ones(RANK + 2)
    gathering = [lambda: dist.all_gather([own.clone(), own.clone()], own)] * 2
    fails(gathering, "rank 0 sends 2 x float32, and rank 1 expects 3 x float32", "rank 1: all_gather(float32[3] ->")
    fails([lambda: dist.all_to_all_single(ones(3), ones(3), [1, 2], [1, 2])] * 2, "input_splits=[1, 2]")
    fails([lambda: dist.all_to_all_single(ones(3), ones(3))] * 2, "does not divide equally")


def check_unmatched_messages():
    fails([lambda: dist.send(ones(9), 1), lambda: dist.recv(ones(2), 0)], "0: send(float32[9]", "1: recv(float32[2]")
    fails([lambda: dist.send(ones(2), 1, tag=1), lambda: dist.recv(ones(2), 0, tag=2)], "the tag", "tag=1", "tag=2")
    batch = [dist.P2POp(dist.isend, ones(2), 1 - RANK), dist.P2POp(dist.irecv, ones(3), 1 - RANK)]
    fails([lambda: dist.batch_isend_irecv(batch)[0].wait()] * 2, "the shape")


def check_a_failure_that_no_work_reported_comes_out_once_at_the_next_wait_for_the_card():
    for wait in (torch.npu.synchronize, torch.accelerator.synchronize, dist.barrier):
        dist.all_reduce(ones(2 + RANK), async_op=True)
        fails([wait] * 2, "the shape", "[hccl-mismatch]")
        wait()


def check_two_ranks_on_one_card():
    fails([lambda: dist.all_reduce(torch.ones(2, device="npu:0"))] * 2, "ranks 0 and 1", "card 0", "set_device")


def check_the_group_survives_a_disagreement():
    dist.all_reduce(tensor := ones(2))
    same(tensor, [2, 2])


def check_both_ranks_send_first():
    group = impatient_group()
    dist.barrier()
    fails([lambda: dist.send(ones(2), 1 - RANK, group)] * 2, f"rank {RANK}: send(float32[2], dst={1 - RANK})")


def check_a_rank_that_skips_a_call():
    group = impatient_group()
    if RANK == 0:
        fails([lambda: dist.all_reduce(ones(2), group=group)], "timed out after 1 s, waiting for rank 1", "all_reduce(")
        fails([lambda: dist.barrier(group)], "group has failed")
    dist.barrier()
    dist.reinit_process_group(group)._get_backend(torch.device("npu"))._set_default_timeout(60 * SHORT)
    dist.all_reduce(tensor := ones(2), group=group)
    same(tensor, [2, 2])


def check_the_vendors_timeout_variable():
    os.environ["HCCL_EXEC_TIMEOUT"] = "1"
    group = dist.new_group()
    del os.environ["HCCL_EXEC_TIMEOUT"]
    if RANK == 0:
        fails([lambda: dist.recv(ones(2), 1, group)], "timed out after 1 s")
    dist.barrier()


def check_a_recv_that_is_never_matched_does_not_hold_up_the_end():
    group = dist.new_group()
    work = dist.irecv(ones(2), 1 - RANK, group)
    dist.destroy_process_group(group)
    fails([work.wait] * 2, "recv(float32[2]")


def check_a_rank_that_never_joins_a_group():
    if RANK == 0:
        fails([lambda: dist.new_group(timeout=SHORT)], "rank 1 of [0, 1] never arrived")


main(globals())
