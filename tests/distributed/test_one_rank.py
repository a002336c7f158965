"""What needs no second rank: HCCL's refusals, and the backend's own interface."""

import re
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import torch_npu
from drynpu import DrynpuError
from drynpu.ascend.hccl_rules import HCCL_RULES
from helpers import ROOT, assert_same, python
from torch_npu._C._distributed_c10d import ProcessGroupHCCL

REFUSALS = {rule.name: rule for rule in HCCL_RULES}


@pytest.fixture(autouse=True)
def world():
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def ones(*shape, dtype=torch.float32, card=0):
    return torch.ones(shape).to(dtype).to(f"npu:{card}")


def backend():
    return dist.group.WORLD._get_backend(torch.device("npu"))


def all_reduce_coalesced(*tensors):
    return backend().allreduce_coalesced(list(tensors))


def barrier_with(**config):
    options = ProcessGroupHCCL.Options()
    options.hccl_config = config
    dist.barrier(dist.new_group(pg_options=options), device_ids=[0])


def in_nz(tensor):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.npu.config, "allow_internal_format", True)
        return torch_npu.npu_format_cast(tensor, 29)


PREMUL = torch_npu.distributed._make_hccl_premul_sum(2.0)
REFUSED = [
    ("hccl-dtype", "for HCCL process group", lambda: backend().broadcast([ones(2, dtype=torch.complex64)])),
    ("hccl-reduce-dtype", "Unsupported data type at::kDouble", lambda: dist.all_reduce(ones(2, dtype=torch.float64))),
    ("hccl-reduce-dtype", "UInt32", lambda: dist.reduce(ones(2, dtype=torch.uint32), 0)),
    ("hccl-reduce-dtype", "e5m2", lambda: dist.all_reduce(ones(2, dtype=torch.float8_e5m2))),
    ("hccl-reduce-dtype", "kBool", lambda: dist.reduce_scatter(ones(2, dtype=torch.bool), [ones(2, dtype=torch.bool)])),
    ("hccl-reduce-op", "Cannot use ReduceOp.BOR", lambda: dist.all_reduce(ones(2, dtype=torch.int32), ReduceOp.BOR)),
    ("hccl-premul-dtype", "PreMulSum", lambda: dist.all_reduce(ones(2, dtype=torch.int32), PREMUL)),
    ("hccl-host-or-sparse", "must be NPU and dense", lambda: dist.all_gather([torch.ones(2)], ones(2))),
    ("hccl-host-or-sparse", "must be NPU and dense", lambda: backend().allreduce([ones(2).to_sparse()])),
    ("hccl-contiguous", "must be contiguous", lambda: dist.all_reduce(ones(2, 3).T)),
    ("hccl-contiguous", "must be contiguous", lambda: dist.broadcast(ones(4)[::2], 0, async_op=True)),
    ("hccl-contiguous", "must be contiguous", lambda: dist.isend(ones(4)[::2], 0)),
    ("hccl-format-offset", "storage_offset must be 0", lambda: dist.broadcast(in_nz(ones(2, 16, 16))[1], 0)),
    ("hccl-dense", "non-overlapping and dense", lambda: dist.all_gather([ones(4)[::2]], ones(2))),
    ("hccl-empty-list", "nonempty", all_reduce_coalesced),
    ("hccl-one-tensor", "number of available NPUs", lambda: backend().allreduce([ones(2), ones(2)])),
    ("hccl-list-dtype", "identical type", lambda: all_reduce_coalesced(ones(2), ones(2, dtype=torch.int32))),
    ("hccl-list-card", "same NPU device", lambda: all_reduce_coalesced(ones(2), ones(2, card=1))),
    ("hccl-list-length", "number of collective participants", lambda: dist.all_gather([ones(2), ones(2)], ones(2))),
    ("hccl-list-size", "must have the same size", lambda: dist.all_gather([ones(3)], ones(2))),
    ("hccl-output-card", "reduce_scatter must all reside", lambda: dist.reduce_scatter(ones(2), [ones(2, card=1)])),
    ("hccl-gather-dtype", "same type", lambda: dist.all_gather_into_tensor(ones(2, dtype=torch.int32), ones(2))),
    ("hccl-gather-size", "world_size times", lambda: dist.all_gather_into_tensor(ones(3), ones(2))),
    ("hccl-scatter-dtype", "same type", lambda: dist.reduce_scatter_tensor(ones(2, dtype=torch.int32), ones(2))),
    ("hccl-scatter-size", "times world size", lambda: dist.reduce_scatter_tensor(ones(3), ones(2))),
    ("hccl-all-to-all-size", "not equal in size", lambda: dist.all_to_all_single(ones(3), ones(2))),
    ("hccl-all-to-all-scalar", "0-dim", lambda: dist.all_to_all_single(ones(), ones())),
    ("hccl-split-count", "Number of tensor splits", lambda: dist.all_to_all_single(ones(2), ones(2), [1, 1], [2])),
    ("hccl-split-sum", "Split sizes", lambda: dist.all_to_all_single(ones(2), ones(2), [2], [3])),
    ("hccl-any-source", "does not support recv", lambda: dist.recv(ones(2))),
    ("hccl-all-gather-coalesced", "does not support", lambda: dist.all_gather_coalesced([[ones(2)]], [ones(2)])),
    ("hccl-config-type", "hccl_buffer_size should be int", lambda: barrier_with(hccl_buffer_size="200")),
    ("hccl-config-timeout", "exceeds INT32_MAX", lambda: barrier_with(hccl_exec_timeout=2**31)),
    ("hccl-peer", "invalid root rank", lambda: backend().broadcast(ones(2), 3)),
]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("rule", "phrase", "call"), REFUSED, ids=[case[0] for case in REFUSED])
def test_refusal(rule, phrase, call):
    with pytest.raises(REFUSALS[rule].error, match=rf"(?s){re.escape(phrase)}.*, in .*ERR02.*\[{rule}\]"):
        call()
    dist.all_reduce(tensor := ones(2))
    assert_same(tensor, torch.ones(2))


def test_every_refusal_is_tested_and_documented():
    with_two_ranks = {"hccl-split-equal", "hccl-shared-card", *(rule.name for rule in HCCL_RULES if rule.fails_run)}
    assert set(REFUSALS) - {case[0] for case in REFUSED} == with_two_ranks
    assert set(re.findall(r"`(hccl-[\w-]+)`", (ROOT / "docs/distributed.md").read_text())) == set(REFUSALS)


def test_a_host_tensor_has_no_backend():
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(2))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float8_e4m3fn])
def test_what_cannot_be_reduced_can_be_moved(dtype):
    output = torch.zeros(2).to(dtype).npu()
    dist.all_gather([output], ones(2, dtype=dtype))
    assert output.cpu().float().tolist() == [1, 1]


def test_a_backend_made_by_hand_serves_a_group():
    store, options = dist.HashStore(), ProcessGroupHCCL.Options()
    options._timeout = timedelta(seconds=5)
    group, made = dist.ProcessGroup(store, 0, 1), ProcessGroupHCCL(store, 0, 1, options)
    made._set_sequence_number_for_group()
    group._register_backend(torch.device("npu"), dist.ProcessGroup.BackendType.CUSTOM, made)
    dist.all_reduce(tensor := ones(2), PREMUL, group)
    assert_same(tensor, torch.full((2,), 2.0))
    assert made.options is options and made._get_sequence_number_for_group() == 1
    group.shutdown()
    with pytest.raises(RuntimeError, match="has been destroyed"):
        group.allreduce(tensor)


def test_a_timeout_that_is_no_number_is_named(monkeypatch):
    monkeypatch.setenv("HCCL_CONNECT_TIMEOUT", "2m")
    with pytest.raises(DrynpuError, match="HCCL_CONNECT_TIMEOUT is '2m'"):
        dist.new_group()


UNSEEN = """
    import drynpu
    drynpu.activate()
    import torch, torch.distributed as dist
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.irecv(torch.ones(2, device="npu"), 0)
"""


def test_a_failure_that_nothing_waits_for_fails_the_process_with_no_launcher():
    assert "nothing waited for failed: hccl: recv(float32[2]" in python(UNSEEN, status=1).stderr


@pytest.mark.slow
def test_a_program_that_means_to_fail_can_allow_it():
    python(UNSEEN, env={"DRYNPU_ALLOW": "hccl-mismatch"})
