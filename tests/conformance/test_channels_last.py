"""A channels-last tensor can reach the card, and torch's composites then ask for that format on their own."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_map_only

from opinfo import GAPS, OPERATORS, arguments_on, tensors
from sweeps import sampled

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def without_the_rules_that_differ_on_purpose():
    """Here they stay on."""


def channels_last(x, gaps):
    if x.dim() not in (4, 5) or x.layout != torch.strided:
        return x
    layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    wide = torch.cat([x.detach()] * (1 + gaps)).clone(memory_format=layout)
    return wide[:: 1 + gaps].copy_(x.detach()).requires_grad_(x.requires_grad)


# The derivative of max_unpool asks for the format in torch's own formula, which the card runs too.
NAMES = [name for name in OPERATORS if name not in GAPS and "max_unpool" not in name]


@pytest.mark.parametrize("name", sampled(NAMES, 20, always=["constant_pad_nd"]))
def test_no_operator_is_refused_for_its_inputs_layout(name):
    op = OPERATORS[name]
    differentiable = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
    samples = itertools.islice(op.sample_inputs("cpu", torch.float32, requires_grad=differentiable), 30)
    refusals = []
    for sample, gaps in itertools.product(samples, (0, 1)):
        args, kwargs = arguments_on("npu", op, sample)
        if "memory_format" in kwargs or not any(x.is_npu and x.dim() in (4, 5) for x in tensors(args)):
            continue
        try:
            results = tensors(
                op(*tree_map_only(torch.Tensor, lambda x, gaps=gaps: channels_last(x, gaps), args), **kwargs)
            )
            for result in (x for x in results[:1] if x.requires_grad):
                result.backward(channels_last(torch.ones_like(result), gaps))
        except RuntimeError as error:
            refusals.append(str(error))
    assert not [text for text in refusals if "[channels-last]" in text]
