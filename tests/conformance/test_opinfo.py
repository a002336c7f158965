"""PyTorch's own operator database, on the device against the CPU."""

import itertools
import os
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from opinfo import GAPS, OPERATORS, UNINITIALISED, arguments_on, assert_equal, tensors
from sweeps import WHOLE, sampled

SAMPLES = int(os.environ.get("OPINFO_SAMPLES", 12 if WHOLE else 3))
# The card chooses between the fused and the math path by its own rules, so the CPU may take the other.
TOLERANCES = {"nn.functional.scaled_dot_product_attention": {"atol": 1e-4, "rtol": 1e-5}}


class DeviceWatch(TorchDispatchMode):
    touched = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.touched |= any(leaf.is_npu for leaf in tensors([args, result]))
        return result


def evaluate(op, sample, device):
    """The results, then the gradients."""
    args, kwargs = arguments_on(device, op, sample)
    torch.manual_seed(1)
    results = tree_leaves(op(*args, **kwargs))
    inputs = [leaf for leaf in tensors([args, kwargs]) if leaf.requires_grad]
    outputs = [leaf for leaf in tensors(results) if leaf.requires_grad and leaf.layout == torch.strided]
    if not (inputs and outputs):
        return results
    outputs = [x.abs() if x.is_complex() else x for x in outputs]  # an eigenvector's phase has no gradient
    return [*results, *torch.autograd.grad(outputs, inputs, [torch.ones_like(x) for x in outputs], allow_unused=True)]


def draws_from_host(op, sample, device):
    """Observed, because OpInfo wraps random operators to reseed and does not mark them."""
    drawn = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            before = torch.get_rng_state()
            result = func(*args, **(kwargs or {}))
            drawn.append(not torch.equal(before, torch.get_rng_state()))
            return result

    with Watch():
        evaluate(op, sample, device)
    return any(drawn)


def check(op, sample):
    expected, actual = evaluate(op, sample, "cpu"), evaluate(op, sample, "npu")
    assert [(x.shape, x.dtype) for x in tensors(actual)] == [(x.shape, x.dtype) for x in tensors(expected)]
    if op.name in UNINITIALISED:
        return actual
    try:
        assert_equal(actual, expected, **TOLERANCES.get(op.name, {}))
    except AssertionError:
        if not draws_from_host(op, sample, "cpu"):
            raise
        assert_equal(evaluate(op, sample, "npu"), actual, rtol=0, atol=0)
        assert not draws_from_host(op, sample, "npu")
    return actual


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.xfail(reason=GAPS[name])) if name in GAPS else name for name in OPERATORS],
)
def test_operator_gives_the_cpu_result(name):
    op = OPERATORS[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        differentiable = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
        samples = list(itertools.islice(op.sample_inputs("cpu", torch.float32, requires_grad=differentiable), SAMPLES))
        results = tensors([check(op, sample) for sample in samples])
        if not any(result.is_npu for result in results):  # it returns Python values, or host tensors
            with DeviceWatch() as watch:
                evaluate(op, samples[-1], "npu")
            assert watch.touched


def test_known_gaps_are_real_and_under_one_percent():
    assert set(GAPS) <= set(OPERATORS)
    assert len(GAPS) <= len(OPERATORS) / 100


COMPARABLE = [name for name in OPERATORS if name not in {*GAPS, *UNINITIALISED}]


@pytest.mark.sweep
@pytest.mark.parametrize("name", sampled(COMPARABLE, 40, always=["matmul", "sum", "softmax", "var"]))
def test_level_3_changes_only_the_rounding(name):
    op = OPERATORS[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for sample in itertools.islice(op.sample_inputs("cpu", torch.float32), SAMPLES):
            with torch.npu.npugraph_ex.scope.deterministic(3):
                actual = evaluate(op, sample, "npu")
            assert_equal(actual, evaluate(op, sample, "npu"), rtol=1e-3, atol=1e-3, check_stride=True)
