"""Over PyTorch's operator database, traced and decomposed code meets the rules that eager code meets."""

import warnings

import pytest
import torch

from agreement import findings_of
from opinfo import OPERATORS, arguments_on, tensors
from sweeps import sampled

DTYPES = (torch.float64, torch.complex64)  # those that the most rules name
ALWAYS = ["linalg.det", "masked_scatter"]  # and never skipped
# torch traces their derivatives by other formulas than eager's, which are not judged.
OTHER_DERIVATIVE = [
    "cumprod",
    "linalg.householder_product",
    "linalg.vander",
    "masked.cumprod",
    "masked.prod",
    "matrix_exp",
    "ormqr",
    "prod",
]


def evaluate(function, op, sample, device):
    args, kwargs = arguments_on(device, op, sample)
    outputs = [x for x in tensors(function(*args, **kwargs)) if x.requires_grad and x.layout == torch.strided]
    if outputs:
        torch.autograd.backward(outputs, [torch.ones_like(x) for x in outputs])


def fails(*arguments):
    torch._dynamo.reset()
    try:
        findings_of(evaluate, *arguments)
    except Exception:
        return True
    return False


@pytest.mark.sweep
@pytest.mark.parametrize("name", sampled(OPERATORS, 6, always=ALWAYS))
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_the_same_rules_are_met(name, dynamic):
    op, was_compared = OPERATORS[name], False

    def call(*args, **kwargs):
        return op.op(*args, **kwargs)

    compiled = torch.compile(call, backend="aot_eager_decomp_partition", dynamic=dynamic)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for dtype in [dtype for dtype in DTYPES if dtype in op.supported_dtypes("cpu")] or [torch.float32]:
            differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
            samples = op.sample_inputs("cpu", dtype, requires_grad=differentiable)
            sample = max(samples, key=lambda each: min(2, *(x.numel() for x in tensors([each.input, torch.ones(2)]))))
            torch._dynamo.reset()
            try:
                found = [findings_of(evaluate, each, op, sample, "npu")[1] for each in (call, compiled)]
            except Exception:
                if fails(call, op, sample, "npu") or fails(compiled, op, sample, "cpu"):
                    continue  # not a matter of compiling for the card
                raise
            # How often a derivative calls an operator depends on whether it can see the values.
            assert (
                found[1].keys() <= found[0].keys() if name in OTHER_DERIVATIVE else found[1].keys() == found[0].keys()
            )
            was_compared = True
    if not was_compared:
        assert name not in ALWAYS
        pytest.skip("it fails eagerly, or does not compile on the CPU either")
