"""On inputs whose dimensions are reversed in memory, each operator's results are the card's, real and fake alike."""

import itertools
import re

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from drynpu.compile.kernel_calls import order_of
from drynpu.compile.layouts import contiguous_count
from opinfo import GAPS, OPERATORS, arguments_on, tensors
from sweeps import sampled

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore")]

# These take no such input, or no such gradient, on the CPU either.
NAMES = [
    name for name in OPERATORS if name not in GAPS and not re.match(r"view|.*max_unpool|native_group|to_sparse", name)
]


def reversed_in_memory(x):
    if x.layout != torch.strided or x.dim() < 2:
        return x
    dims = list(reversed(range(x.dim())))
    return x.detach().permute(dims).contiguous().permute(dims).requires_grad_(x.requires_grad)


def orders(results):
    return [order_of(x) for x in tensors(results) if x.layout == torch.strided and x.numel()]


def fake_orders(op, args, kwargs):
    mode = FakeTensorMode(allow_fallback_kernels=False)
    args, kwargs = tree_map_only(torch.Tensor, lambda x: mode.from_tensor(x.detach()), (args, kwargs))
    try:
        with mode:
            return orders(op(*args, **kwargs))
    except (RuntimeError, ValueError):  # it needs values, or has no fake kernel
        return None


class Comparing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.faults = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        if op._schema.is_mutable or op.is_view or not all(x.is_npu for x in tensors(results)):
            return results
        if not all(x.is_contiguous() for x in tensors(results)[: contiguous_count(op)] if x.layout == torch.strided):
            self.faults.add(f"{op} is not contiguous")
        if contiguous_count(op) or not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CPU"):
            with _disable_current_modes():
                fake = fake_orders(op, args, kwargs or {})
            count = contiguous_count(op) or None  # past these, torch's own fake kernels are not always right
            if fake is not None and len(fake) == len(orders(results)) and fake[:count] != orders(results)[:count]:
                self.faults.add(f"{op} is {fake} fake, and {orders(results)} real")
        return results


@pytest.mark.parametrize("name", sampled(NAMES, 20, always=["abs", "nonzero", "linalg.svd"]))
def test_real_and_fake_results_have_the_cards_layout(name):
    op = OPERATORS[name]
    differentiable = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
    samples = op.sample_inputs("cpu", torch.float32, requires_grad=differentiable)
    watch = Comparing()
    for sample in itertools.islice(
        (x for x in samples if any(t.dim() > 1 and t.numel() > 3 for t in tensors([x.input]))), 3
    ):
        args, kwargs = arguments_on("npu", op, sample)
        args = args if "as_strided" in name else tree_map_only(torch.Tensor, reversed_in_memory, args)
        with watch:
            for result in (x for x in tensors(op(*args, **kwargs))[:1] if x.requires_grad and not x.is_complex()):
                result.backward(reversed_in_memory(torch.ones_like(result)))
    assert not watch.faults
