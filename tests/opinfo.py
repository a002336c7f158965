"""PyTorch's own operator database, for the sweeps."""

from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

OPERATORS = {
    op.full_name: op
    for op in op_db
    # The first two kinds do not run on the CPU; the last takes no tensor.
    if torch.float32 in op.supported_dtypes("cpu") and not op.name.startswith(("jiterator", "broadcast_shapes"))
}
GAPS = dict(
    line.split(": ", 1)
    for line in (Path(__file__).parent / "conformance/known_gaps.txt").read_text().splitlines()
    if not line.startswith("#")
)
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
HOST_ARGUMENTS = {"tensor_split"}  # its indices stay on the host, on any accelerator


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def moved(value, device):
    """A copy with the same storage layout, which as_strided and the kernels' rounding depend on."""
    if isinstance(value, str | torch.device) and str(value) == "cpu":
        return device
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided:
        return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
    storage = torch.UntypedStorage(value.untyped_storage().nbytes(), device=device).copy_(value.untyped_storage())
    copy = torch.empty(0, dtype=value.dtype, device=device)
    return copy.set_(storage, value.storage_offset(), value.shape, value.stride()).requires_grad_(value.requires_grad)


def on_host(values):
    return tree_map(lambda value: value.detach().cpu() if isinstance(value, torch.Tensor) else value, values)


def assert_equal(actual, expected, **tolerance):
    assert len(actual) == len(expected)
    for one, other in zip(on_host(actual), on_host(expected), strict=True):
        if isinstance(other, torch.Tensor):
            torch.testing.assert_close(one, other, equal_nan=True, **tolerance)
        else:
            assert one == other


def arguments_on(device, op, sample):
    """The positional arguments and the keywords."""
    first, args, kwargs = tree_map(lambda value: moved(value, device), (sample.input, sample.args, sample.kwargs))
    return (first, *(sample.args if op.name in HOST_ARGUMENTS else args)), kwargs
