import copy
import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_npu
from agreement import findings_of
from helpers import assert_same


def captured(function, **options):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, **options):
        result = function()
    return graph, result


def network():
    layers = nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6), nn.ReLU(), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(18, 3)
    return nn.Sequential(*layers).npu()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_replay_reads_the_captured_buffers_and_runs_no_python(mode):
    calls, scale, layer = [], [2.0], nn.Linear(4, 4).npu()
    source = buffer = torch.zeros(3, 4, device="npu")

    def work():
        calls.append(torch.npu.is_current_stream_capturing())
        return (layer(source).t()[1:].reshape(-1) * scale[0]).softmax(0)

    with mode():
        graph, result = captured(work)
    address, scale[0], source = result.data_ptr(), 5.0, torch.ones(3, 4, device="npu")
    for _ in range(2):
        buffer.normal_()
        graph.replay()
        assert_same(result, (layer(buffer).t()[1:].reshape(-1) * 2).softmax(0).cpu())
    assert calls == [True] and result.data_ptr() == address and not torch.npu.is_current_stream_capturing()


def test_capture_itself_does_no_work():
    counter, state = torch.ones(2, device="npu"), torch.npu.get_rng_state()
    graph, (doubled, _) = captured(lambda: (counter.add_(1) * 2, torch.rand(2, device="npu")))
    assert counter.tolist() == [1, 1] and doubled.tolist() == [0, 0] and state.equal(torch.npu.get_rng_state())
    graph.replay()
    graph.replay()
    assert counter.tolist() == [3, 3] and doubled.tolist() == [6, 6]


def test_buffers_may_hold_anything_during_capture():
    tokens, table = torch.full((2,), 10**6, device="npu"), torch.randn(5, 3, device="npu")
    graph, rows = captured(lambda: nn.functional.embedding(tokens, table))
    tokens.copy_(torch.tensor([4, 1]))
    graph.replay()
    assert_same(rows, table.cpu()[[4, 1]])


def test_writes_through_views_and_out_arguments():
    source = torch.zeros(4, device="npu")

    def work():
        grown, scratch = torch.empty(0, device="npu"), torch.empty(2, 4, device="npu")
        scratch[0], scratch[1] = source, 7.0
        torch.cumsum(scratch.t_(), 0, out=grown)
        return grown + 1, torch.complex(source, source).conj()[None] * torch.complex(source, -source)[:, None]

    graph, results = captured(work)
    source.normal_()
    graph.replay()
    for result, expected in zip(results, work(), strict=True):
        assert_same(result, expected.cpu())


def test_a_whole_training_step():
    model, batch = network(), torch.randn(5, 4, 8, device="npu")
    twin = copy.deepcopy(model)

    def step(module):
        optimizers[module].zero_grad()
        loss = module(batch).square().mean()
        loss.backward()
        optimizers[module].step()
        return loss

    optimizers = {module: torch.optim.Adam(module.parameters(), capturable=True) for module in (model, twin)}
    step(model), step(twin)
    graph, loss = captured(lambda: step(model))
    for _ in range(3):
        batch.normal_()
        graph.replay()
        assert_same(loss, step(twin).cpu())
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_each_replay_draws_what_eager_code_would():
    weight, own = torch.ones(64, device="npu", requires_grad=True), torch.Generator("npu")

    def work():
        noisy = checkpoint(lambda x: nn.functional.dropout(x.exp()) * x, weight, use_reentrant=False)
        return noisy, *torch.autograd.grad(noisy.sum(), weight), torch.rand(3, device="npu", generator=own)

    graph, results = captured(work)
    torch.manual_seed(5), own.manual_seed(6)
    expected = [[tensor.cpu() for tensor in work()] for _ in range(2)]
    torch.manual_seed(5), own.manual_seed(6)
    for values in expected:
        graph.replay()
        for result, value in zip(results, values, strict=True):
            assert_same(result, value)
    with pytest.raises(RuntimeError, match="only if new seed is the same"):
        captured(lambda: torch.npu.manual_seed(77))


SYNCS = {
    "item": lambda x: x.sum().item(),
    "branch": lambda x: 1 if x.any() else 0,
    "cpu": lambda x: x.cpu(),
    "tolist": lambda x: x.tolist(),
    "print": str,
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "unique": lambda x: x.unique(),
    "from the host": lambda x: torch.ones(3).npu(),
    "from a list": lambda x: torch.tensor([1.0], device="npu"),
    "from a number": lambda x: torch.tensor(1.0, device="npu"),
    "from a host scalar": lambda x: torch.tensor(1.0).npu(),
    "from pageable memory": lambda x: torch.ones(3).to("npu", non_blocking=True),
    "to pageable memory": lambda x: torch.ones(3).copy_(x, non_blocking=True),
    "scalars into a list": lambda x: torch.tensor([x.sum(), x.max()]),
    "format": lambda x: f"{x.sum():.2f}",
    "numpy": lambda x: x.numpy(force=True),
    "save": lambda x: torch.save(x, io.BytesIO()),
    "storage": lambda x: x.untyped_storage()[0],
    "size from a tensor": lambda x: torch.zeros(x.long().sum(), device="npu"),
    "slice by a tensor": lambda x: x[: x.long()[0]],
    "contains": lambda x: 2 in x,
    "allclose": lambda x: x.allclose(x),
    "write through a mask": lambda x: x.index_put_((x > 0,), x * 2),
    "host indices": lambda x: x[torch.arange(2)],
    "listed indices": lambda x: x[[0, 1]],
    "host fallback": lambda x: x.digamma().polygamma(1),
    "scatter_reduce": lambda x: x.scatter_reduce(0, x.long(), x, "amax"),
    "stream": lambda x: torch.npu.current_stream().synchronize(),
}
UNSEEN_BY_DEBUG_MODE = {
    "device": lambda x: torch.npu.synchronize(),
    "empty_cache": lambda x: torch.npu.empty_cache(),
    "event": lambda x: torch.npu.current_stream().record_event().synchronize(),
    "accelerator": lambda x: torch.accelerator.synchronize(),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("sync", (SYNCS | UNSEEN_BY_DEBUG_MODE).values(), ids=SYNCS | UNSEEN_BY_DEBUG_MODE)
def test_a_host_sync_during_capture_raises(sync, mode):
    source, graph = torch.ones(3, device="npu"), torch.npu.NPUGraph()
    with pytest.raises(RuntimeError, match="107027"), mode(), torch.npu.graph(graph):
        sync(source.add_(1))
    assert source.tolist() == [1, 1, 1] and torch.npu.current_stream() == torch.npu.default_stream()
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()


@pytest.mark.parametrize("name", SYNCS | UNSEEN_BY_DEBUG_MODE)
def test_sync_debug_mode_reports_the_same_calls(name):
    source = torch.ones(3, device="npu")
    torch.npu.set_sync_debug_mode("error")
    try:
        if name in SYNCS:
            with pytest.raises(RuntimeError, match=r"(?s)called a synchronizing NPU operation.*\[sync-debug\]"):
                SYNCS[name](source)
        else:
            UNSEEN_BY_DEBUG_MODE[name](source)
    finally:
        torch.npu.set_sync_debug_mode("default")


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_other_threads_draw_their_own_numbers_during_a_capture_and_a_replay():
    drawn, stream = [], torch.npu.Stream()

    def draw(_=None):
        drawn.append(in_another_thread(lambda: torch.rand(4, device="npu").cpu()))

    def work():
        first = torch.rand(4, device="npu")
        draw(), torch.npu._launch_host_func(stream, draw, None)
        return first, torch.rand(4, device="npu")

    graph, results = captured(work, stream=stream)
    graph.replay(), draw()
    torch.manual_seed(0)
    in_order = [drawn[0], *(result.cpu() for result in results), *drawn[1:]]
    assert_same(torch.stack([torch.rand(4, device="npu") for _ in in_order]), torch.stack(in_order))


def test_a_generator_cannot_be_made_or_positioned_in_a_capture():
    own, state = torch.Generator("npu").manual_seed(3), torch.npu.get_rng_state()
    for rule, misuse in [
        ("capture-generator", lambda: torch.Generator("npu")),
        ("capture-generator", lambda: own.manual_seed(4)),
        ("capture-generator", lambda: own.set_offset(8)),
        ("capture-generator", own.get_offset),
        ("capture-host-state", lambda: torch.rand(1, device="npu", generator=own.manual_seed(3))),
        ("capture-host-state", lambda: torch.npu.set_rng_state(state)),
    ]:
        with pytest.raises(RuntimeError, match=rule):
            captured(misuse)
    assert (own.initial_seed(), own.get_offset()) == (3, 0) and state.equal(torch.npu.get_rng_state())


HOST_WORK = {
    "a counter": lambda x, host: x * host[0].add_(1),
    "a counter's value": lambda x, host: x * (host.add_(1) * 2)[0].item(),
    "a random scalar": lambda x, host: x * torch.rand(()),
    "random values": lambda x, host: x.copy_(host.copy_(torch.randn(3) + 1), non_blocking=True),
    "a buffer used twice": lambda x, host: (x.copy_(host, non_blocking=True), host.fill_(2)),
    "a result not yet there": lambda x, host: host.copy_(x, non_blocking=True).sum(),
    "as a list": lambda x, host: x.to("cpu", non_blocking=True).tolist(),
    "as a scalar": lambda x, host: x * x.sum().to("cpu", non_blocking=True),
}


@pytest.mark.parametrize("work", HOST_WORK.values(), ids=HOST_WORK)
def test_host_work_that_a_replay_would_need_is_refused(work):
    source, host = torch.ones(3, device="npu"), torch.ones(3).pin_memory()
    with pytest.raises(RuntimeError, match="capture-host-state"):
        captured(lambda: work(source, host))


def test_a_host_scalar_keeps_its_captured_value_and_a_change_is_noted():
    source, scale = torch.ones(3, device="npu"), torch.tensor(2.0)
    graph, result = captured(lambda: source * scale)
    assert not findings_of(graph.replay)[1]
    scale.fill_(3)
    assert [rule for rule, *_ in findings_of(graph.replay)[1]] == ["capture-host-constant"]
    assert_same(result, torch.full((3,), 2.0))


def test_a_round_trip_through_pinned_memory_is_captured():
    source, calls = torch.ones(3, device="npu"), torch.zeros(())

    def work():
        calls.add_(1)
        offsets = torch.tensor([1.0, 2, 3]).mul_(2).pin_memory().to("npu", non_blocking=True)
        return source.to("cpu", non_blocking=True).to("npu", non_blocking=True) + offsets

    graph, result = captured(work)
    source.fill_(5)
    graph.replay()
    assert_same(result, torch.tensor([7.0, 9, 11]))


OPTIMIZERS = {  # with whether it can be captured, once it has its state
    "Adam": (torch.optim.Adam, False),
    "RMSprop": (torch.optim.RMSprop, False),
    "Adagrad": (torch.optim.Adagrad, False),
    "NpuFusedAdamW": (torch_npu.optim.NpuFusedAdamW, False),
    "capturable NAdam": (lambda weights: torch.optim.NAdam(weights, capturable=True), True),
    "capturable foreach AdamW": (lambda weights: torch.optim.AdamW(weights, capturable=True, foreach=True), True),
    "fused AdamW": (lambda weights: torch.optim.AdamW(weights, fused=True), True),
    "SGD": (lambda weights: torch.optim.SGD(weights, momentum=0.9), True),
}


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize(("make", "is_capturable"), OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_an_optimizer_replays_as_it_steps_or_is_refused(make, is_capturable, is_warm):
    weights = [torch.ones(4, device="npu", requires_grad=True) for _ in range(2)]
    for weight in weights:
        weight.grad = torch.arange(4.0, device="npu")
    graphed, eager = (make([weight]) for weight in weights)
    if is_warm:
        graphed.step(), eager.step()
    if not (is_warm and is_capturable):
        with pytest.raises(RuntimeError, match="capturable"):
            captured(graphed.step)
        return
    graph, _ = captured(graphed.step)
    for _ in range(3):
        graph.replay(), eager.step()
    assert_same(weights[0].detach(), weights[1].detach().cpu())


def test_a_kernel_that_the_capture_would_miss_is_refused():
    source, stream = torch.ones(2, device="npu"), torch.npu.Stream()

    def on_the_stream():
        with torch.npu.stream(stream):
            source.add_(1)

    def without_modes():
        with torch._C._DisableTorchDispatch():
            source.add_(1)

    for work in (lambda: in_another_thread(on_the_stream), without_modes):
        with pytest.raises(NotImplementedError, match="cannot capture add_"):
            captured(work, stream=stream)
    on_the_stream()
    assert_same(source, torch.full((2,), 2.0))


def test_what_does_not_wait_is_captured():
    labels, scores = torch.tensor([2, 0], device="npu"), torch.randn(2, 3, device="npu")
    pinned, back, factor = torch.zeros(3).pin_memory(), torch.zeros(3).pin_memory(), torch.tensor(2.0)

    def work():
        moved = pinned.to("npu", non_blocking=True) * factor
        back.copy_(moved, non_blocking=True)
        chosen = torch.where(scores > 0, scores, -1.0)[labels.clamp(max=1)] + nn.functional.one_hot(labels, 3)
        repeated = scores.repeat_interleave(2, 0).sum(0) + torch.ones(2).sum().item()
        return chosen + repeated + moved + nn.functional.cross_entropy(scores, labels)

    graph, result = captured(work)
    pinned.fill_(4), factor.fill_(3)
    graph.replay()
    assert back.tolist() == [8, 8, 8]
    factor.fill_(2)
    assert_same(result, work().cpu())


def test_custom_and_compiled_code_is_captured_as_its_kernels():
    calls, source = [], torch.zeros(3, device="npu")

    @torch.library.custom_op("graph_test::triple", mutates_args=())
    def triple(value: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return value * 3

    compiled = torch.compile(lambda value: value.sin() + 1)
    compiled(source)
    graph, result = captured(lambda: compiled(triple(source)))
    source.normal_()
    graph.replay()
    assert_same(result, (source.cpu() * 3).sin() + 1)
    assert calls == [1]


def test_autocast_is_as_it_was_at_capture():
    left = torch.randn(4, 4, device="npu")
    graph, result = captured(lambda: left @ left)
    with torch.autocast("npu"):
        graph.replay()
        half_graph, half = captured(lambda: left @ left)
    half_graph.replay()
    assert_same(result, (left @ left).cpu())
    assert_same(half, (left.half() @ left.half()).cpu())


def test_a_graph_keeps_no_memory_for_what_the_program_dropped():
    source = torch.ones(2**18, device="npu")

    def work():
        value = source
        for _ in range(20):
            value = value + 1
        return value.sum()

    before = torch.npu.memory_allocated()
    torch.npu.reset_peak_memory_stats()
    graph, total = captured(work)
    graph.replay()
    assert total.item() == 21 * 2**18 and torch.npu.max_memory_allocated() - before < 3 * source.nbytes


def test_one_graph_feeds_another_on_the_second_card():
    source = torch.zeros(2, device="npu:1")
    with torch.npu.device(1):
        first, middle = captured(lambda: source + 1)
        second, result = captured(lambda: middle * torch.full((2,), 3.0, device="npu"), pool=first.pool())
    source.fill_(4)
    first.replay(), second.replay()
    assert result.device.index == 1 and result.tolist() == [15, 15]


@pytest.mark.parametrize("by_hand", [False, True])
def test_attention_lengths_can_be_updated(by_hand):
    query, key = (torch.randn(1, 2, length, 16, dtype=torch.half, device="npu") for length in (1, 9))
    options = {"num_heads": 2, "input_layout": "BNSD"}
    attend, out, stream = torch_npu.npu_fused_infer_attention_score, torch.empty_like(query), torch.npu.Stream()
    workspace = torch_npu._npu_fused_infer_attention_score_get_max_workspace(query, key, key, **options)

    def work(length):
        outputs = [out, torch.empty(1, device="npu")]
        attend.out(query, key, key, actual_seq_lengths_kv=[length], workspace=workspace, out=outputs, **options)

    def grouped():
        torch.npu.graph_task_group_begin(stream)
        work(2)
        return torch.npu.graph_task_group_end(stream), out * 2

    graph, (handle, doubled) = captured(grouped, stream=stream, auto_dispatch_capture=not by_hand)
    if by_hand:
        torch.npu.graph_task_update_begin(stream, handle)
        work(7)
        torch.npu.graph_task_update_end(stream)
    else:
        graph.update(cpu_update_input=[{"actual_seq_lengths_kv": [7]}])
    graph.replay()
    assert workspace.is_npu
    assert_same(doubled, attend(query, key, key, actual_seq_lengths_kv=[7], **options)[0].cpu() * 2)


def test_graphed_callables_train_like_plain_ones():
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2)).npu()
    twin, sample = copy.deepcopy(model), torch.zeros(3, 2, device="npu", requires_grad=True)

    def loss_of(output):
        return {"loss": output.square().sum()}

    graphed, graphed_loss = torch.npu.make_graphed_callables(
        (model, loss_of), ((torch.zeros(3, 4, device="npu"),), (sample,))
    )
    for _ in range(2):
        batch = torch.randn(3, 4, device="npu")
        for module, criterion in ((graphed, graphed_loss), (twin, loss_of)):
            module.zero_grad()
            criterion(module(batch))["loss"].backward()
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            assert_same(ours.grad, theirs.grad.cpu())


def test_a_host_function_runs_at_each_replay():
    seen = []
    graph, _ = captured(lambda: torch.npu._launch_host_func(torch.npu.current_stream(), seen.append, 5))
    graph.replay(), graph.replay()
    assert seen == [5, 5]


def test_misuse_is_refused(tmp_path, monkeypatch):
    source = torch.ones(1, device="npu")
    graph, _ = captured(lambda: source + 1)
    graph.debug_dump(str(tmp_path / "graph.json"))
    assert [task["name"] for task in json.loads((tmp_path / "graph.json").read_text())] == ["aten.add.Tensor"]
    for phrase, misuse in {
        "non-default stream": torch.npu.NPUGraph().capture_begin,
        "already owns a captured graph": torch.npu.graph(graph).__enter__,
        "before capture_begin": graph.capture_end,
        "Cannot prepare for replay": lambda: captured(graph.replay),
        "auto_dispatch_capture=True": lambda: graph.update([{}]),
        "Unknown capture error mode": lambda: captured(list, capture_error_mode="lax"),
        "same device": lambda: captured(lambda: source + torch.ones(2)),
    }.items():
        with pytest.raises(RuntimeError, match=phrase):
            misuse()
        assert torch.npu.current_stream() == torch.npu.default_stream()
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    with pytest.raises(RuntimeError, match="TASK_QUEUE_ENABLE = 2"):
        captured(list)
