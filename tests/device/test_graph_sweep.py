"""For each operator, a replay equals eager code or the capture is refused, as sync debug mode refuses."""

import itertools
import re

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from drynpu.ops.families import OPERATORS as FUSED
from operator_cases import CASES
from sweeps import sampled

OPERATORS = {
    op.full_name: op
    for op in op_db
    if torch.float32 in op.supported_dtypes("cpu") and not re.search("jiterator|empty|sparse", op.full_name)
}
ALWAYS = ["nonzero", "index_put", "nn.functional.dropout", "nn.functional.batch_norm", "where"]


def on_the_card(sample):
    values = tree_map_only(torch.Tensor, lambda x: x.detach().npu(), (sample.input, sample.args, sample.kwargs))
    return tree_map_only(str, lambda text: "npu" if text == "cpu" else text, values)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def waits(call):
    torch.npu.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError as error:
        return "[sync-debug]" in str(error)
    finally:
        torch.npu.set_sync_debug_mode("default")
    return False


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sampled(OPERATORS, 25, ALWAYS))
def test_a_replay_equals_eager_code_or_the_capture_is_refused(name, monkeypatch):
    monkeypatch.setattr(torch, "manual_seed", lambda seed: None)  # which OpInfo calls before a random operator
    op = OPERATORS[name]
    for sample in itertools.islice(op.sample_inputs("cpu", torch.float32), 6):

        def call(values):
            return op(values[0], *values[1], **values[2])

        state, graph = torch.npu.get_rng_state(), torch.npu.NPUGraph()
        try:
            expected = call(on_the_card(sample))
        except RuntimeError:  # a rule of the card's, or an argument that belongs on the host
            continue
        buffers, originals = on_the_card(sample), on_the_card(sample)
        if waits(lambda originals=originals: call(originals)):
            with pytest.raises(RuntimeError, match="107027"), torch.npu.graph(graph):
                call(buffers)
            continue
        for buffer in tensors(buffers):
            if buffer.is_floating_point() and buffer.is_contiguous():
                buffer.mul_(0.5)
        with torch.npu.graph(graph):
            results = call(buffers)
        for buffer, original in zip(tensors(buffers), tensors(on_the_card(sample)), strict=True):
            if buffer.is_contiguous():
                buffer.copy_(original)
        torch.npu.set_rng_state(state)
        graph.replay()
        for result, value in zip(tensors(results), tensors(expected), strict=True):
            torch.testing.assert_close(result.cpu(), value.cpu(), equal_nan=True)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", sampled(CASES, 12), ids=str)
def test_a_fused_operator_and_its_gradient_replay_as_they_run(case):
    operator, arguments = FUSED[case.overload], case.arguments()

    def call(values):
        tracked = [x.detach().requires_grad_() if is_float(x) and operator.backward else x for x in values[:-1]]
        results = tensors(case.outcome(case.function(*tracked, **values[-1]), tracked))
        outputs, inputs = ([x for x in tensors(tree) if x.requires_grad] for tree in (results, tracked))
        if outputs:
            results += torch.autograd.grad(outputs, inputs, list(map(torch.ones_like, outputs)), allow_unused=True)
        return tensors(results)

    def is_float(value):
        return isinstance(value, torch.Tensor) and value.is_floating_point()

    def placed():
        args, kwargs = case.place(arguments[:-1], arguments[-1])
        return *args, kwargs

    buffers, graph = placed(), torch.npu.NPUGraph()
    for buffer in filter(is_float, tensors(buffers)):
        buffer.mul_(0.5)
    with torch.npu.graph(graph):
        results = call(buffers)
    for buffer, original in zip(tensors(buffers), tensors(arguments), strict=True):
        buffer.copy_(original)
    state = torch.npu.get_rng_state()
    graph.replay()
    torch.npu.set_rng_state(state)
    torch.testing.assert_close(results, call(placed()), equal_nan=True, rtol=0, atol=0)
