"""Each way to capture a program gives eager's value on eager's device, for inputs other than the example's."""

import itertools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from opinfo import GAPS, OPERATORS, UNINITIALISED, arguments_on, assert_equal, moved, tensors
from sweeps import sampled

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore")]

SAMPLES = 2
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
    return torch.jit.script(make_fx(program, pre_dispatch=True)(*inputs))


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
    """What torch cannot capture on the CPU either is not ours to fix."""
    program = make_program(card)
    assert all(x.is_npu for x in tensors(program.leaves)[:1])
    try:
        check_capture(way, program)
    except Exception as on_card:
        try:
            check_capture(way, make_program("cpu"))
        except Exception:
            return
        raise on_card from None


@pytest.mark.parametrize("way", CAPTURES)
@pytest.mark.parametrize(
    "name",
    sampled(
        [name for name in OPERATORS if name not in {*GAPS, *UNINITIALISED}],
        4,
        always=["nn.functional.conv2d", "nn.functional.conv_transpose1d"],
    ),
)
def test_an_operator(name, way):
    op = OPERATORS[name]
    for sample in list(itertools.islice(op.sample_inputs("cpu", torch.float32), 12))[-SAMPLES:]:
        check_on_the_card(way, lambda device, sample=sample: Program(op, *arguments_on(device, op, sample)))


@pytest.mark.parametrize("way", CAPTURES)
@pytest.mark.parametrize("name", sampled(MODULES, 1, always=["nn.LSTMCell"]))
def test_a_module(name, way):
    info = MODULES[name]
    cases = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=False, training=False)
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
            check_on_the_card(way, make_program, "npu:0")
