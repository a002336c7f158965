"""Quantisation, and matmuls on quantised operands."""

import torch
import torch.nn.functional as F

from operator_cases.common import (
    BFLOAT,
    HALF,
    Case,
    dynamic_quant,
    int4,
    ints,
    pack,
    packed_scale,
    randn,
    rms_norm,
    to_int8,
    unpack,
)


def dynamic_block_quant(x):
    values, scales = zip(*map(dynamic_quant, x.split(128, -1)), strict=True)
    return torch.cat(values, -1), torch.stack(scales, -1)


def by_group(factor, terms):
    return factor.repeat_interleave(-(-terms // len(factor) // 32) * 32, 0)[:terms] if factor.dim() == 2 else factor


def half_weights(matrix, scale, offset):
    scale, offset = (by_group(factor, len(matrix)).half() for factor in (scale, offset))
    return ((matrix.half() + offset) * scale).double()


def norm_inputs(dtype, *shape):
    return randn(2, 3, 16, dtype=dtype), randn(2, 3, 16, dtype=dtype), randn(*shape, dtype=dtype)


def norm_then_static(x1, x2, gamma, scales1, zeros1, beta=0, scales2=None, zeros2=0, div_mode=True, epsilon=1e-6):
    y, power = rms_norm(x1 + x2, gamma, epsilon)[0] + beta, -1 if div_mode else 1
    second = y * 0 if scales2 is None else y * scales2**power + zeros2
    return to_int8(y * scales1**power + zeros1), to_int8(second), x1 + x2


def norm_then_dynamic(x1, x2, gamma, smooth_scale1=1, smooth_scale2=None, beta=0, output_mask=None, y_dtype=None):
    y, top = rms_norm(x1 + x2, gamma)[0] + beta, 7 if y_dtype else 127
    first, second = (
        dynamic_quant(y * (1 if smooth is None else smooth), top) if wanted else (None, torch.tensor(0.0))
        for smooth, wanted in zip(
            (smooth_scale1, smooth_scale2), output_mask or (1, smooth_scale2 is not None), strict=True
        )
    )
    return first[0], second[0], x1 + x2, first[1], second[1]


def swiglu_then_quant(x, group_index=None, activate_left=False, quant_mode=0, swiglu_mode=0, **given):
    owners = [0] * len(x) if group_index is None else torch.arange(len(group_index)).repeat_interleave(group_index)

    def factor(name, default):
        return torch.atleast_2d(given[name])[owners] if name in given else default

    used = len(owners)
    values = (x[:used] + factor("bias", 0)) * factor("weight_scale", 1)
    values = values * given["activation_scale"].view(-1, 1)[:used] if "activation_scale" in given else values
    left, right = (values[:, ::2], values[:, 1::2]) if swiglu_mode == 1 else values.chunk(2, 1)
    gate, value = (left, right) if activate_left or swiglu_mode == 1 else (right, left)
    if swiglu_mode:
        gate, value = gate.clamp(max=given["clamp_limit"]), value.clamp(-given["clamp_limit"], given["clamp_limit"]) + 1
    y = gate / (1 + (-gate * (1.702 if swiglu_mode else 1)).exp()) * value
    if quant_mode:
        return dynamic_quant(F.pad(y * factor("quant_scale", 1), (0, 0, 0, len(x) - used)))
    return to_int8(y / factor("quant_scale", 1) + factor("quant_offset", 0))


def swiglu_case(label, x, tensors, **options):
    return Case("npu_dequant_swiglu_quant", lambda: (x(), tensors() | options), swiglu_then_quant, label)


def sums():
    return ints(6, 16, dtype=torch.int32)


def transposed_product(x, weight, scale=None, perm_x1=(0, 1, 2), perm_x2=(0, 1, 2), batch_split_factor=1):
    left, right = (
        "".join(axes[order.index(at)] for at in range(3)) for axes, order in (("bmk", perm_x1), ("bkn", perm_x2))
    )
    y = torch.einsum(f"{left},{right}->mbn", x, weight)
    if scale is not None:
        return to_int8(y.flatten(1)[:, None] * 8)
    return y if batch_split_factor == 1 else torch.stack(y.flatten(1).chunk(batch_split_factor, 1))


CASES = [
    Case(
        "npu_add_rms_norm_quant",
        lambda: (*norm_inputs(HALF, 3, 16), torch.rand(3, 16) / 9, ints(3, 16, limit=9).int(), {"epsilon": 0.1}),
        norm_then_static,
    ),
    Case(
        "npu_add_rms_norm_quant",
        lambda: (*norm_inputs(BFLOAT, 16), *randn(5, 16, dtype=BFLOAT) * 4, {"div_mode": False}),
        norm_then_static,
        "two results",
    ),
    Case("npu_add_rms_norm_dynamic_quant", lambda: (*norm_inputs(HALF, 16), {}), norm_then_dynamic),
    Case(
        "npu_add_rms_norm_dynamic_quant",
        lambda: (
            *norm_inputs(BFLOAT, 16),
            {name: randn(16, dtype=BFLOAT) for name in ("smooth_scale1", "smooth_scale2", "beta")},
        ),
        norm_then_dynamic,
        "two results",
    ),
    Case(
        "npu_add_rms_norm_dynamic_quant",
        lambda: (*norm_inputs(HALF, 16), {"output_mask": [False, True], "y_dtype": torch.quint4x2}),
        norm_then_dynamic,
        "the second, in int4",
    ),
    swiglu_case(
        "groups",
        sums,
        lambda: {
            **{"weight_scale": randn(3, 16) / 9, "activation_scale": randn(6, 1) / 9, "quant_scale": randn(3, 8)},
            "group_index": torch.tensor([2, 0, 3]),
        },
        activate_left=True,
        quant_mode=1,
    ),
    swiglu_case(
        "static",
        sums,
        lambda: {
            **{"weight_scale": randn(16) / 9, "activation_scale": randn(6) / 9, "bias": ints(16).int()},
            **{"quant_scale": torch.tensor([0.1]), "quant_offset": randn(1, 8)},
        },
    ),
    *(
        swiglu_case(f"mode {m}", lambda: randn(6, 16, dtype=BFLOAT), dict, quant_mode=1, swiglu_mode=m, clamp_limit=0.8)
        for m in (1, 2)
    ),
    Case("npu_transpose_batchmatmul", lambda: (randn(2, 3, 16), randn(2, 16, 32), {}), transposed_product),
    Case(
        "npu_transpose_batchmatmul",
        lambda: (
            randn(3, 4, 16),
            randn(4, 32, 16),
            {"perm_x1": [1, 0, 2], "perm_x2": [0, 2, 1], "batch_split_factor": 2},
        ),
        transposed_product,
        "split",
    ),
    Case(
        "npu_transpose_batchmatmul",
        lambda: (
            randn(2, 3, 16, dtype=HALF),
            randn(2, 16, 16, dtype=HALF),
            {"scale": packed_scale(torch.full([32], 8))},
        ),
        transposed_product,
        "int8",
    ),
    Case(
        "npu_quantize",
        lambda: (randn(3, 4, 5), torch.rand(4) / 30, ints(4, limit=9), torch.qint8, {}),
        lambda x, scales, zeros, _: to_int8(x / scales[:, None] + zeros[:, None]),
    ),
    Case(
        "npu_quantize",
        lambda: (randn(3, 16), randn(3, 1) * 9, None, torch.quint4x2, -2, False, {}),
        lambda x, scales, *_: pack((x * scales).round().clamp(-8, 7)),
        "int4",
    ),
    Case("npu_dynamic_block_quant", lambda: (randn(2, 2, 130, dtype=HALF), {}), dynamic_block_quant),
    Case("npu_dynamic_quant", lambda: (randn(2, 3, 16, dtype=HALF), {}), dynamic_quant),
    Case(
        "npu_dynamic_quant",
        lambda: (
            randn(5, 16, dtype=HALF),
            {
                "smooth_scales": randn(3, 16, dtype=HALF),
                "group_index": torch.tensor([2, 2, 5], dtype=torch.int32),
                "dst_type": torch.quint4x2,
            },
        ),
        lambda x, smooth_scales, **_: dynamic_quant(x * smooth_scales[[0, 0, 2, 2, 2]], 7),
        "int4",
    ),
    Case(
        "npu_trans_quant_param",
        lambda: (randn(4), torch.tensor([-300, -2.6, 0, 999]), {}),
        lambda scale, _: packed_scale(scale, torch.tensor([-256, -3, 0, 255])),
    ),
    Case("npu_convert_weight_to_int4pack", lambda: (ints(3, 16, limit=8, dtype=torch.int32), {}), pack),
    Case(
        "npu_quant_matmul",
        lambda: (ints(2, 3, 3000).abs(), ints(3000, 4).abs(), randn(1), {"output_dtype": torch.int32}),
        lambda x1, x2, *_, **__: (x1.long() @ x2.long()).int(),
        "exact",
    ),
    Case(
        "npu_quant_matmul",
        lambda: (ints(3, 16), ints(16, 4), packed_scale(torch.tensor([2**-9]), -5), {"bias": ints(4).int()}),
        lambda x1, x2, _, bias: to_int8((x1.double() @ x2.double() + bias) / 2**9 - 5),
        "packed scale",
    ),
    Case(
        "npu_quant_matmul",
        lambda: (
            int4(3, 16),
            int4(4, 16).t(),
            randn(4),
            {"pertoken_scale": randn(3), "bias": randn(4), "output_dtype": HALF},
        ),
        lambda x1, x2, scale, pertoken_scale, bias, **_: (
            unpack(x1) @ unpack(x2) * scale * pertoken_scale[:, None] + bias
        ),
        "int4",
    ),
    Case(
        "npu_quant_matmul",
        lambda: (
            *(ints(3, 64), int4(64, 8), randn(2, 8) / 9),
            {"offset": randn(8), "pertoken_scale": randn(3, 1), "output_dtype": HALF, "group_sizes": [0, 0, 32]},
        ),
        lambda x1, x2, scale, offset, pertoken_scale, **_: (
            ((x1.double() - 8) @ (unpack(x2) * by_group(scale, 64)) + offset) * pertoken_scale
        ),
        "int8 by int4",
    ),
    Case(
        "npu_weight_quant_batchmatmul",
        lambda: (randn(3, 80, dtype=HALF), int4(80, 8), *randn(2, 3, 8, dtype=HALF), {"antiquant_group_size": 32}),
        lambda x, weight, scale, offset, **_: x @ half_weights(unpack(weight), scale, offset),
        "int4 groups",
    ),
    Case(
        "npu_weight_quant_batchmatmul",
        lambda: (
            *(randn(3, 16, dtype=HALF), ints(16, 4), randn(4, dtype=HALF), None),
            *(randn(4) / 9, randn(4), randn(4, dtype=HALF), {}),
        ),
        lambda x, weight, scale, _, factor, offset, bias: to_int8(
            (x @ (weight * scale.half()).double() + bias) * factor + offset
        ),
        "int8 result",
    ),
]
