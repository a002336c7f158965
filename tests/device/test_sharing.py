"""Tensors between processes. One child serves the tests, and runs the code that they send."""

import gc
import os
import pickle
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing as mp
from torch.multiprocessing import reductions
from torch.utils.dlpack import from_dlpack, to_dlpack

import torch_npu
from helpers import assert_same

SERVER = """
import torch
argument += 1
while message := pipe.recv_bytes().decode():
    try:
        answer = eval(message)
    except Exception as error:
        answer = f"{type(error).__name__}: {error}"
    pipe.send(answer)
    del answer
"""


class Child:
    def __init__(self):
        context = mp.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.queue, self.argument = context.Queue(), torch.zeros(2, device="npu")
        names = {"pipe": far_end, "queue": self.queue, "argument": self.argument, "held": []}
        self.process = context.Process(target=exec, args=(SERVER, names), daemon=True)
        self.process.start()
        far_end.close()

    def __call__(self, expression):
        self.pipe.send_bytes(expression.encode())
        assert self.pipe.poll(200)
        return self.pipe.recv()

    def give(self, *values):
        self.queue.put(values)
        assert self("held.clear() or held.extend(queue.get())") is None

    def stop(self):
        if self.process.is_alive():
            self.pipe.send_bytes(b"")
            self.process.join(60)


@pytest.fixture(scope="module")
def child():
    child = Child()
    yield child
    child.stop()
    assert child.process.exitcode == 0


def allocated():
    gc.collect()
    torch.npu.ipc_collect()
    return torch.npu.memory_allocated()


def test_an_argument_of_a_process_is_shared(child):
    assert child("str(argument.device)") == "npu:0"
    assert_same(child.argument, torch.ones(2))


def test_each_side_sees_the_others_writes(child):
    base, charged = torch.arange(6.0, device="npu"), child("torch.npu.memory_allocated()")
    child.give(base, base.view(2, 3).T[1:], base)
    base += 10
    assert child("held[1].neg_().tolist(), held[1].device.index") == ([[-11, -14], [-12, -15]], 0)
    assert_same(base, torch.tensor([10.0, -11, -12, 13, -14, -15]))
    child.give(base[:1], base[1:])
    assert child("held[0].untyped_storage() is held[1].untyped_storage()") is True
    assert child("torch.npu.memory_allocated()") == charged


def test_kinds_of_tensor_keep_their_nature(child):
    child.give(
        torch.nn.Parameter(torch.ones(2, device="npu")),
        torch.nn.Parameter(torch.ones(2, dtype=torch.int8, device="npu"), requires_grad=False),
        torch.ones((), dtype=torch.bfloat16, device="npu", requires_grad=True),
        torch.empty(0, 3, device="npu:1"),
        torch.eye(2).to_sparse().npu(),
        torch.ones(2),
    )
    assert child("[(type(t).__name__, t.requires_grad, str(t.device), t.to_dense().sum().item()) for t in held]") == [
        ("Parameter", True, "npu:0", 2),
        ("Parameter", False, "npu:0", 2),
        ("Tensor", True, "npu:0", 1),
        ("Tensor", False, "npu:1", 0),
        ("Tensor", False, "npu:0", 2),
        ("Tensor", False, "cpu", 2),
    ]
    assert child("held[2].dtype, held[3].shape") == (torch.bfloat16, (0, 3))


def test_memory_stays_charged_until_the_receiver_lets_go(child):
    child.give()
    before = allocated()
    child.queue.put(torch.full((1000,), 7.0, device="npu"))
    assert child("held.append(queue.get()) or held[0].sum().item()") == 7000
    assert allocated() == before + 4096
    assert child("held.pop().sum().item()") == 7000
    assert allocated() == before


def test_the_child_can_send_its_own_but_not_what_it_received(child):
    assert_same(child("torch.arange(3, device='npu')"), torch.arange(3))
    assert "received from another process" in child("argument.untyped_storage()._share_npu_()")
    assert "not resizable" in child("argument.resize_(100)")


def test_a_library_can_move_a_handle_to_another_card(child):
    tensor = torch.zeros(2, device="npu")
    rebuild, arguments = reductions.reduce_tensor(tensor)
    assert (len(arguments), arguments[6]) == (15, 0)
    message = pickle.dumps((rebuild, (*arguments[:6], 1, *arguments[7:])))
    assert b"torch_npu.multiprocessing.reductions" in message and b"drynpu.device" not in message
    child.give(*pickle.loads(message))
    for _ in range(2):
        assert child("held[0](*held[1]).add_(1).device.index") == 1
    assert_same(tensor, torch.full((2,), 2.0))
    del tensor
    assert "has freed it" in child("held[0](*held[1])")


def test_an_event_goes_to_its_card(child):
    event = torch.npu.Event(interprocess=True)
    event.record(torch.npu.default_stream(1))
    child.give(event)
    assert child("held[0].synchronize(), held[0].device.index, held[0].ipc_handle()") == (None, 1, event.ipc_handle())


def test_what_cannot_be_sent_says_why():
    tensor = torch.ones(2, device="npu", requires_grad=True)
    for value, text in (
        (tensor * 2, "non-leaf"),
        (tensor.untyped_storage(), "NPU storage"),
        (torch.npu.Event(), "interp"),
    ):
        with pytest.raises(RuntimeError, match=text):
            ForkingPickler.dumps(value)


def test_a_dead_senders_handle_is_refused():
    rebuild, arguments = reductions.reduce_tensor(tensor := torch.ones(1, device="npu"))
    assert_same(rebuild(*arguments), tensor.cpu())
    with pytest.raises(RuntimeError, match="to live until the tensor is received"):
        rebuild(*arguments[:7], arguments[7] + b"0000", *arguments[8:])


def round_trip(tensor):
    return pickle.loads(ForkingPickler.dumps(tensor))


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux")
def test_many_tensors_take_no_files_and_give_their_memory_back():
    path = reductions.reduce_tensor(torch.ones(1, device="npu"))[1][7].partition(b":")[2]
    files, blocks = len(os.listdir("/proc/self/fd")), os.stat(path).st_blocks
    received = [round_trip(torch.ones(2000, device="npu")) for _ in range(300)]
    assert len(os.listdir("/proc/self/fd")) <= files and os.stat(path).st_nlink == 0
    assert sum(received).sum().item() == 600_000
    del received
    allocated()
    assert os.stat(path).st_blocks <= blocks


def test_no_write_is_lost_while_another_thread_sends():
    for _ in range(10):
        tensor, writes = torch.zeros(2**20, device="npu"), 0
        sender = threading.Thread(target=round_trip, args=(tensor,))
        sender.start()
        while sender.is_alive() or not writes:
            tensor += 1
            writes += 1
        assert tensor.min().item() == tensor.max().item() == writes


def test_dlpack_shares_memory_on_the_tensors_card():
    tensor = torch.zeros(3, 4, device="npu:1")
    for exchange in (torch.from_dlpack, lambda x: from_dlpack(to_dlpack(x)), lambda x: from_dlpack(x.__dlpack__())):
        view = exchange(tensor.T[1:])
        view += 1
        assert (view.device, view.data_ptr(), view.stride()) == (tensor.device, tensor[0, 1].data_ptr(), (1, 4))
    assert_same(tensor[0], torch.tensor([0.0, 3, 3, 3]))
    assert tensor.__dlpack_device__() == (12, 1) and torch.from_dlpack(torch.ones(1)).is_cpu


def test_a_dlpack_view_follows_its_tensor_to_another_process():
    tensor = torch.ones(4, device="npu")
    view = torch.from_dlpack(tensor[1:])
    tensor += 1
    round_trip(tensor).add_(1)
    round_trip(view).add_(1)
    assert_same(torch.cat([tensor, view]), torch.tensor([3.0, 4, 4, 4, 4, 4, 4]))


def test_a_capsule_keeps_its_bytes():
    before, tensor = allocated(), torch.full((2**20,), 3.0, device="npu")
    kept, freed = to_dlpack(tensor + 1), to_dlpack(tensor)
    tensor.untyped_storage().resize_(0)
    assert allocated() - before > 2**22
    assert (from_dlpack(kept)[-1].item(), from_dlpack(freed)[-1].item(), allocated()) == (4, 3, before)


ON_ITS_ADDRESS = {
    "capsule": to_dlpack,
    "weak reference": torch_npu._C._weak_ref_tensor,
    "address": lambda x: torch_npu._C._construct_storage_from_data_pointer(x.data_ptr() + 4, x.device, 4),
}


@pytest.mark.parametrize("make_alias", ON_ITS_ADDRESS.values(), ids=ON_ITS_ADDRESS)
def test_a_first_send_that_would_leave_an_alias_behind_is_refused(make_alias):
    alias = make_alias(tensor := torch.ones(2, device="npu"))
    with pytest.raises(RuntimeError, match="would be left behind"):
        round_trip(tensor)
    del alias
    round_trip(tensor)
    _alias = make_alias(tensor)
    assert_same(round_trip(tensor), torch.ones(2))


@pytest.mark.parametrize("make_alias", [round_trip, torch.from_dlpack, torch_npu._C._weak_ref_tensor])
def test_a_replay_reaches_the_aliases_of_its_tensors(make_alias):
    source, graph = torch.zeros(2, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = source * 2
    source, result = make_alias(source), make_alias(result)
    source.fill_(3)
    graph.replay()
    assert_same(result, torch.full((2,), 6.0))


@pytest.mark.slow
def test_no_write_of_compiled_code_is_lost_while_another_thread_sends():
    add_one = torch.compile(lambda x: x.add_(1))
    add_one(torch.zeros(2**22, device="npu"))
    for _ in range(10):
        tensor, writes = torch.zeros(2**22, device="npu"), 0
        sender = threading.Thread(target=round_trip, args=(tensor,))
        sender.start()
        while sender.is_alive() or not writes:
            add_one(tensor)
            writes += 1
        assert tensor.min().item() == tensor.max().item() == writes
