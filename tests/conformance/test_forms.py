"""The in-place and `out=` forms of each operator, many of which are composites that ask for the device."""

import itertools

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from helpers import assert_same
from opinfo import GAPS, UNINITIALISED, arguments_on, assert_equal, tensors
from sweeps import sampled

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore")]

OPERATORS = {
    op.full_name: op
    for op in op_db
    if (op.supports_out or op.inplace_variant) and op.full_name not in {*GAPS, *UNINITIALISED}
}
# Random, or, for the last two, left unwritten by torch on any device.
NOT_COMPARED = {
    *("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "randn", "uniform"),
    *(name for name in OPERATORS if name.startswith("normal") or "dropout" in name or "rrelu" in name),
    *("fft.ihfft2", "fft.ihfftn"),
}


def in_place(op, args, kwargs):
    op.inplace_variant(*args, **kwargs)
    return args[0]


def into_out(op, args, kwargs, empty=torch.empty_like):
    out = tree_map_only(torch.Tensor, empty, op(*args, **kwargs))
    op(*args, **kwargs, out=tuple(out) if isinstance(out, tuple) else out)
    return out


def into_empty_out(op, args, kwargs):
    return into_out(op, args, kwargs, lambda x: x.new_empty(0))


@pytest.mark.parametrize("name", sampled(OPERATORS, 40, always=["conj_physical", "svd", "mode"]))
def test_each_form_gives_the_cpus_result(name):
    op = OPERATORS[name]
    dtypes = [dtype for dtype in (torch.float32, torch.complex64, torch.int64) if dtype in op.supported_dtypes("cpu")]
    forms = [in_place] * bool(op.inplace_variant) + [into_out, into_empty_out] * bool(op.supports_out)
    for dtype, form in itertools.product(dtypes, forms):
        for sample in itertools.islice(op.sample_inputs("cpu", dtype), 10):
            try:
                expected = tree_leaves(form(op, *arguments_on("cpu", op, sample)))
            except (RuntimeError, TypeError):
                continue
            args, kwargs = arguments_on("npu", op, sample)
            try:
                actual = tree_leaves(form(op, args, kwargs))
            except RuntimeError as error:
                assert "\ndrynpu: " in str(error) and "INTERNAL ASSERT" not in str(error)
                continue
            assert all(x.is_npu for x in tensors(actual)) or not tensors(args)
            if name not in NOT_COMPARED:
                assert_equal(actual, expected)


def test_a_kaiser_window():
    assert_same(torch.kaiser_window(5, device="npu"), torch.kaiser_window(5))
