"""Each way to capture a program gives eager's value on eager's device, for inputs other than the example's."""

import pytest
import torch
from torch._functorch.compilers import strip_overloads
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from opinfo import GAPS, OPERATORS, UNINITIALISED, arguments_on, assert_equal, moved, tensors
from sweeps import sampled

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore")]

SAMPLES = 2
ALWAYS = ["nn.functional.conv2d", "nn.functional.conv_transpose1d", "nn.LSTMCell"]  # and never skipped
MODULES = {info.name: info for info in module_db}


class Program(torch.nn.Module):
    """A call, as a function of its tensors alone."""

    def __init__(self, function, args, kwargs):
        super().__init__()
        self.function = function
        self.leaves, self.structure = tree_flatten((args, kwargs))

    def forward(self, *inputs):
        given = iter(inputs)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = tree_unflatten(leaves, self.structure)
        return tuple(tensors(self.function(*args, **kwargs)))


def scripted(program, inputs):
    """TorchScript cannot read OpInfo's wrappers, so an operator is scripted from the source of its graph."""
    if isinstance(program.function, torch.nn.Module):
        return Program(torch.jit.script(program.function), *tree_unflatten(program.leaves, program.structure))
    graph = make_fx(program, pre_dispatch=True)(*inputs)
    strip_overloads(graph)  # which it cannot read either
    return torch.jit.script(graph)


CAPTURES = {
    "trace": lambda program, inputs: torch.jit.trace(program, inputs, check_trace=False),
    "script": scripted,
    "make_fx": lambda program, inputs: make_fx(program)(*inputs),
    "export": lambda program, inputs: torch.export.export(program, inputs).module(),
    "core_aten": lambda program, inputs: torch.export.export(program, inputs).run_decompositions().module(),
}


def check_capture(way, program):
    examples = tensors(program.leaves)

    def other_inputs():
        return [x.detach() * 0.75 if x.is_floating_point() else x.clone() for x in examples]

    captured = CAPTURES[way](program, tuple(x.detach().clone() for x in examples))
    for _ in range(3):  # TorchScript optimises after its first runs
        torch.manual_seed(1)
        actual = tree_leaves(captured(*other_inputs()))
        torch.manual_seed(1)
        expected = program(*other_inputs())
        assert [x.device for x in actual] == [x.device for x in expected]
        assert_equal(actual, expected, rtol=1e-3, atol=1e-4)


def check_on_the_card(way, make_program, card="npu:1"):
    """Nothing, or why torch cannot capture it on the CPU either, which is not ours to fix."""
    program = make_program(card)
    assert all(x.is_npu for x in tensors(program.leaves)[:1])
    try:
        check_capture(way, program)
    except Exception as on_card:
        try:
            check_capture(way, make_program("cpu"))
        except Exception as on_host:
            return f"{type(on_host).__name__}: {' '.join(str(on_host).split())[:80]}"
        raise on_card from None
    return None


def skip_if_none_was_captured(name, reasons):
    if all(reasons):
        assert name not in ALWAYS, reasons
        pytest.skip(f"not captured on the CPU either: {reasons[:1]}")


@pytest.mark.parametrize("way", CAPTURES)
@pytest.mark.parametrize(
    "name",
    sampled([name for name in OPERATORS if name not in {*GAPS, *UNINITIALISED}], 4, always=ALWAYS),
)
def test_an_operator(name, way):
    op = OPERATORS[name]
    # All, since a generator that is collected half read sets the grad mode, and a trace would record that.
    samples = list(op.sample_inputs("cpu", torch.float32))
    reasons = [
        check_on_the_card(way, lambda device, sample=sample: Program(op, *arguments_on(device, op, sample)))
        for sample in samples[:12][-SAMPLES:]
    ]
    skip_if_none_was_captured(name, reasons)


@pytest.mark.parametrize("way", CAPTURES)
@pytest.mark.parametrize("name", sampled(MODULES, 1, always=ALWAYS))
def test_a_module(name, way):
    info = MODULES[name]
    cases = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=False, training=False)
    reasons = []
    for case in cases[:SAMPLES]:

        def make_program(device, case=case):
            made, called = case.constructor_input, case.forward_input
            module = info.module_cls(*made.args, **made.kwargs).to(device).eval()
            args, kwargs = tree_map(lambda value: moved(value, device), (called.args, called.kwargs))
            if info.is_lazy:
                module(*args, **kwargs)
            return Program(module, args, kwargs)

        # Not on the current card, nor on the second: torch 2.14 never frees a traced module, and tests need that empty.
        with torch.npu.device(1):
            reasons.append(check_on_the_card(way, make_program, "npu:0"))
    skip_if_none_was_captured(name, reasons)
