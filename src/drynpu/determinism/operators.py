"""What each operator needs for the levels to hold. One that is not here, and not pointwise, is unpromised."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves


class Treatment(Enum):
    EXACT = auto()  # moves or compares values, rounds once, or works a sample at a time anyway
    ORDERED_WRITES = auto()
    PRODUCT = auto()
    PRODUCT_PLUS_BIAS = auto()
    CONVOLUTION = auto()
    ATTENTION = auto()
    REDUCTION = auto()
    POINTWISE = auto()
    SCALED_SUM = auto()  # exact unless `alpha` is given
    ALONG_LAST_DIMENSION = auto()
    ON_CONTIGUOUS = auto()
    GATED_LINEAR_UNIT = auto()
    BATCH_NORM = auto()
    EXACT_IF_REAL = auto()  # pointwise for complex numbers, whose parts are rounded several times
    ON_ONE_THREAD = auto()
    FILLS_AT_RANDOM = auto()  # and so has no sample to depend on, unless it takes a second tensor


# Exact in torch's kernels and in generated code alike.
_EXACT_ANYWHERE = """
    __and__ __or__ _local_scalar_dense _stack _to_copy _unique2 all amax amin aminmax any argmax argmin
    bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor bucketize cat ceil
    channel_shuffle clamp clamp_max clamp_min clone copy copysign count_nonzero cummax cummin _cummax_helper
    _cummin_helper eq equal eye fill flip floor fmax fmin gather ge gt hardtanh hardtanh_backward im2col index
    index_fill index_select isin isinf isnan isneginf isposinf kthvalue le logical_and logical_not
    logical_or logical_xor lt masked_fill masked_scatter masked_select max max_pool2d_with_indices
    max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d maximum median min minimum mode nan_to_num
    ne neg nonzero pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d reflection_pad3d relu
    repeat_interleave replication_pad1d replication_pad2d replication_pad3d roll round scatter searchsorted sign
    signbit sort take threshold threshold_backward topk tril triu trunc unique_consecutive unique_dim
    upsample_nearest1d upsample_nearest2d upsample_nearest3d where zero _assert_async _fused_sdp_choice
    _amp_foreach_non_finite_check_and_unscale _amp_update_scale complex constant_pad_nd empty empty_like empty_strided
    narrow_copy nonzero_static repeat resize tril_indices triu_indices
"""
# Exact in torch's kernels, which go a line at a time, but not in generated code.
_EXACT_IN_KERNELS = """
    cumprod cumsum _logcumsumexp embedding_dense_backward index_add native_layer_norm nll_loss_backward scatter_add
    scatter_reduce _embedding_bag _embedding_bag_forward_only
"""
_FAMILIES = {
    Treatment.EXACT: _EXACT_ANYWHERE + _EXACT_IN_KERNELS,
    Treatment.ORDERED_WRITES: "_index_put_impl index_copy put",
    Treatment.PRODUCT: "bmm dot mm mv vdot",
    Treatment.PRODUCT_PLUS_BIAS: "addbmm addmm addmv baddbmm",
    Treatment.CONVOLUTION: "_convolution convolution",
    Treatment.ATTENTION: "_scaled_dot_product_flash_attention_for_cpu",
    Treatment.REDUCTION: "linalg_vector_norm mean nansum norm prod std std_mean sum var var_mean",
    # Those that torch does not tag as pointwise.
    Treatment.POINTWISE: """
        _prelu_kernel elu elu_backward floor_divide gelu gelu_backward hardshrink hardsigmoid hardsigmoid_backward
        hardswish hardswish_backward leaky_relu leaky_relu_backward log_sigmoid_backward log_sigmoid_forward mish
        mish_backward polar silu silu_backward softplus softplus_backward softshrink
    """,
    Treatment.SCALED_SUM: "add rsub sub",
    Treatment.ALONG_LAST_DIMENSION: "_log_softmax _log_softmax_backward_data _softmax _softmax_backward_data",
    Treatment.ON_CONTIGUOUS: """
        _adaptive_avg_pool2d _adaptive_avg_pool3d _weight_norm_interface avg_pool2d avg_pool3d native_group_norm
    """,
    Treatment.GATED_LINEAR_UNIT: "glu",
    Treatment.BATCH_NORM: "native_batch_norm",
    Treatment.EXACT_IF_REAL: "abs mul sgn",
    Treatment.ON_ONE_THREAD: "arange linspace logspace range",
    Treatment.FILLS_AT_RANDOM: "normal random randperm uniform",
}
TREATMENTS = {f"aten::{name}": treatment for treatment, names in _FAMILIES.items() for name in names.split()}

_ACCUMULATING = {"embedding_dense_backward", "index_add", "index_put", "_unsafe_index_put", "scatter_add"}
_ACCUMULATING |= {"scatter_reduce", "index_reduce", *_FAMILIES[Treatment.ORDERED_WRITES].split()}
_LEFT_TO_THE_COMPILER = frozenset(_EXACT_ANYWHERE.split())


def first_level_on_device(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> int | None:
    """The level from which compiled code has to leave this call to the device, if there is one."""
    name = op.overloadpacket.__name__
    name = name if name.endswith("__") else name.removesuffix("_")
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if op.namespace != "aten" or op.is_view or name in _LEFT_TO_THE_COMPILER or not tensors:
        return None
    treatment = TREATMENTS.get(f"aten::{name}")
    if treatment == Treatment.EXACT_IF_REAL:
        return 3 if any(tensor.is_complex() for tensor in tensors) else None
    if treatment == Treatment.SCALED_SUM:
        return None if kwargs.get("alpha", args[2] if len(args) > 2 else 1) == 1 else 3
    if torch.Tag.pointwise in op.tags or torch.Tag.nondeterministic_seeded in op.tags:  # for integers too
        return 3
    dtypes = [kwargs.get("dtype") or torch.bool, *(tensor.dtype for tensor in tensors)]
    if treatment == Treatment.ON_ONE_THREAD or not any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes):
        return None
    if name in _ACCUMULATING:
        return 1
    if treatment in (Treatment.PRODUCT, Treatment.PRODUCT_PLUS_BIAS):
        return 2
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "PrivateUse1")
    return 3 if treatment is not None or has_kernel else None
