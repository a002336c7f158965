"""What the card accepts and torch's CPU kernels refuse, from the vendor's operator tests, source and docs.

Besides these, any operator that the card has, and that the CPU lacks in half precision, is computed in float32.
"""

from enum import IntEnum


class Leniency(IntEnum):
    FLOAT32_INSIDE = 1  # the CPU refuses half precision in words of its own, or rounds at every step
    MIXED_FLOATS = 2  # half precision beside float32
    INT32_TARGET = 3
    INTEGERS_AS_FLOATS = 4
    HALF_TO_FLOAT = 5
    INTEGER_VALUES = 6  # any integer type, for the values alone: indices stay as they are
    BOOL_AS_BYTES = 7


_OPERATORS = {
    Leniency.FLOAT32_INSIDE: """
        _add_relu binary_cross_entropy_with_logits grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d
        grid_sampler_3d_backward _nnpack_spatial_convolution upsample_linear1d upsample_linear1d_backward
        upsample_trilinear3d
    """,
    Leniency.MIXED_FLOATS: "addmv",
    Leniency.INT32_TARGET: """
        multilabel_margin_loss_forward nll_loss_backward nll_loss_forward nll_loss2d_backward nll_loss2d_forward put
    """,
    Leniency.INTEGERS_AS_FLOATS: "hardsigmoid",
    Leniency.HALF_TO_FLOAT: "_log_softmax _log_softmax_backward_data _softmax _softmax_backward_data",
    Leniency.INTEGER_VALUES: "histc max_unpool2d",
    Leniency.BOOL_AS_BYTES: "abs",
}
LENIENCIES = {operator: kind for kind, operators in _OPERATORS.items() for operator in operators.split()}
