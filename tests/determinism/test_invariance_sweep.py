"""Over PyTorch's operator database, in every dtype, level 3 keeps a sample's bits or warns that it cannot.

A batch is made of copies of one sample, so any of them that differs from the sample alone shows a fault.
"""

import contextlib
import itertools
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from opinfo import OPERATORS, UNINITIALISED, arguments_on, tensors
from sweeps import WHOLE, sampled
from torch_npu.npu.npugraph_ex import scope

pytestmark = pytest.mark.usefixtures("every_dtype")

SAMPLES = 8 if WHOLE else 3
DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128, torch.int64, torch.bool),
)
SPLIT_AMONG_THREADS = 70_000  # values: twice torch's grain
# They overwrite a tensor, as an initialiser does, and read no sample.
FILLS = {"normal.in_place", "uniform"}


def joined(function, args, kwargs, count):
    """On arguments that are repeated along dimension 0. The result and the first gradient, in as many parts."""
    rows = args[0].shape[:1]

    def repeat(value):
        if not isinstance(value, torch.Tensor) or (value is not args[0] and value.dim() != args[0].dim()):
            return value
        return torch.cat([value.detach()] * count) if value.shape[:1] == rows else value

    (first, *others), kwargs = tree_map(repeat, (args, kwargs))
    is_differentiated = args[0].requires_grad
    results = tensors(function(first.requires_grad_(is_differentiated), *others, **kwargs))
    if is_differentiated and results[0].requires_grad:
        results += torch.autograd.grad(results[0], first, torch.full_like(results[0], 0.7))
    return [result.detach().cpu().unflatten(0, (count, -1)) for result in results]


def mapped(function, args, kwargs, count):
    """Through torch.vmap, which knows where each operator takes a batch."""
    batch = torch.stack([args[0].detach()] * count)
    call = torch.vmap(lambda first: tensors(function(first, *args[1:], **kwargs)), randomness="different")
    with torch.no_grad():
        return [result.cpu() for result in call(batch)]


BATCHINGS = joined, mapped


def differs(batching, function, args, kwargs, with_threads):
    """Whether the bits do, in results that are the same but for rounding. None if there is no such batch."""
    large = min(SPLIT_AMONG_THREADS // max(x.numel() for x in tensors(args)) + 2, 4000)
    answer = None
    try:
        torch.set_num_threads(1)
        alone = batching(function, args, kwargs, 1)
        for count, threads in ((13, 1), (large, 3))[: 1 + with_threads]:
            torch.set_num_threads(threads)
            torch._C._functorch._set_vmap_fallback_enabled(False)  # it would only loop over the samples
            for one, many in zip(alone, batching(function, args, kwargs, count), strict=True):
                one, many = (x.to(torch.complex128) for x in (one.expand_as(many), many))
                if not torch.allclose(one, many, rtol=0.05, atol=0.05, equal_nan=True):
                    return answer  # the operator mixes the rows, or draws numbers
                answer = answer or not torch.allclose(one, many, rtol=0, atol=0, equal_nan=True)
    except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
        pass  # the other arguments do not suit such a batch
    finally:
        torch._C._functorch._set_vmap_fallback_enabled(True)
    return answer


class Draws(TorchDispatchMode):
    """Observed at each operator, because OpInfo puts the generator back afterwards."""

    happened = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        generator = torch.npu.default_generators[0]
        before = generator.get_offset()
        result = func(*args, **(kwargs or {}))
        self.happened |= generator.get_offset() != before
        return result


def draws(function, args, kwargs):
    with Draws() as watch, contextlib.suppress(RuntimeError):
        function(*args, **kwargs)
    return watch.happened


def unannounced_differences(name, level):
    op, found = OPERATORS[name], []
    for dtype in (dtype for dtype in DTYPES if dtype in op.supported_dtypes("cpu")):
        differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        samples = op.sample_inputs("cpu", dtype, requires_grad=differentiable)
        suitable = (each for each in samples if torch.is_tensor(each.input) and 1 < each.input.numel() < 100_000)
        for (index, sample), batching in itertools.product(enumerate(itertools.islice(suitable, SAMPLES)), BATCHINGS):
            if name == "logcumsumexp" and batching is joined:  # its large values hide that it mixes the rows
                continue
            args, kwargs = arguments_on("npu", op, sample)
            with scope.deterministic(level), warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                is_wrong = (name not in FILLS and draws(op, args, kwargs)) or differs(
                    batching, op, args, kwargs, index < 2
                )
            if is_wrong and not any("cannot keep its promise" in str(each.message) for each in caught):
                found.append(f"{batching.__name__}, {dtype}: {sample.summary()}")
    return found


@pytest.mark.sweep
@pytest.mark.parametrize("name", sampled(sorted(OPERATORS.keys() - UNINITIALISED), 10, always=["abs", "mul"]))
def test_level_3_is_invariant_or_warns(name):
    assert unannounced_differences(name, 3) == []


def test_the_same_check_finds_differences_at_level_0():
    assert unannounced_differences("mul", 0)
