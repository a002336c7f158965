"""What each operator needs for the levels to hold. One that is not here, and not pointwise, is unpromised."""

from __future__ import annotations

from enum import IntEnum

import torch
from torch._ops import OpOverload


class Treatment(IntEnum):
    EXACT = 0  # moves or compares values, rounds once, or works a sample at a time anyway
    ORDERED_WRITES = 1
    PRODUCT = 2
    PRODUCT_PLUS_BIAS = 3
    CONVOLUTION = 4
    ATTENTION = 5
    REDUCTION = 6
    POINTWISE = 7
    SCALED_SUM = 8  # exact unless `alpha` is given
    ALONG_LAST_DIMENSION = 9
    ON_CONTIGUOUS = 10
    GATED_LINEAR_UNIT = 11
    BATCH_NORM = 12
    UNPROMISED = 13


# Exact in torch's kernels and in generated code alike.
_EXACT_ANYWHERE = """
    __and__ __or__ _local_scalar_dense _stack _to_copy _unique2 abs all amax amin aminmax any arange argmax argmin
    bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor bucketize cat ceil
    channel_shuffle clamp clamp_max clamp_min clone copy copysign count_nonzero cummax cummin _cummax_helper
    _cummin_helper eq equal eye fill flip floor fmax fmin gather ge gt hardtanh hardtanh_backward im2col index
    index_fill index_select isin isinf isnan isneginf isposinf kthvalue le linspace logical_and logical_not
    logical_or logical_xor lt masked_fill masked_scatter masked_select max max_pool2d_with_indices
    max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d maximum median min minimum mode mul nan_to_num
    ne neg nonzero pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d reflection_pad3d relu
    repeat_interleave replication_pad1d replication_pad2d replication_pad3d roll round scatter searchsorted sgn sign
    signbit sort take threshold threshold_backward topk tril triu trunc unique_consecutive unique_dim
    upsample_nearest1d upsample_nearest2d upsample_nearest3d where zero _assert_async _fused_sdp_choice
    _amp_foreach_non_finite_check_and_unscale _amp_update_scale normal uniform random randperm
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
}
TREATMENTS = {f"aten::{name}": treatment for treatment, names in _FAMILIES.items() for name in names.split()}

_ACCUMULATING = {"embedding_dense_backward", "index_add", "index_put", "_unsafe_index_put", "scatter_add"}
_ACCUMULATING |= {"scatter_reduce", "index_reduce", "index_copy", "put"}
_LEFT_TO_THE_COMPILER = {*_EXACT_ANYWHERE.split(), *_FAMILIES[Treatment.SCALED_SUM].split()}
# Composites of governed operators, which a compiler would otherwise expand by formulas of its own.
_GOVERNED_COMPOSITES = {"_native_batch_norm_legit_no_training", "_safe_softmax", "logsumexp", "_fused_rms_norm"}


def first_level_on_device(op: OpOverload) -> int | None:
    """The level from which compiled code has to leave `op` to the device's kernel, if there is one."""
    name = op._schema.name.removeprefix("aten::")
    if op.namespace != "aten" or op.is_view or op._schema.is_mutable or name in _LEFT_TO_THE_COMPILER:
        return None
    if name in _ACCUMULATING:
        return 1
    treatment = TREATMENTS.get(op._schema.name)
    if treatment in (Treatment.PRODUCT, Treatment.PRODUCT_PLUS_BIAS):
        return 2
    computes = treatment is not None or name in _GOVERNED_COMPOSITES or torch.Tag.pointwise in op.tags
    return 3 if computes or torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CPU") else None
