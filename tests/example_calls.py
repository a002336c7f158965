"""A valid call of any of torch's overloads: one that OpInfo makes, or else one guessed from the schema."""

import contextlib
import itertools
import random
import warnings
from functools import cache

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from drynpu.rules.evaluator import name_of

_SHAPES = [(2, 2), (2,), (1, 2, 2, 2), (2, 2, 2), (1, 2, 2, 2, 2)]
_X, _ROW = torch.ones(2, 2), torch.ones(2)
_STATE = ("grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "state_sums", "momentum_buffer_list", "self")
_FUSED_STEP = {name: [_X] for name in _STATE} | {"state_steps": [torch.ones(())], "amsgrad": True}
_ONE, _ZERO, _INDICES = torch.ones(1), torch.zeros(1), torch.tensor([0, 1])
_IMAGE, _VOLUME = torch.ones(1, 1, 2, 2), torch.ones(1, 1, 2, 2, 2)
_QUANTISING = {"grad": _X, "self": _X, "scale": _ONE, "zero_point": _ZERO, "quant_min": 0, "quant_max": 255}
_CONV_3D = {"self": _VOLUME, "weight": _VOLUME, "kernel_size": [2, 2, 2]}
_SCATTERS = "scatter.reduce scatter.reduce_out scatter.value_reduce scatter.value_reduce_out scatter_.reduce"
# By overload or by family, the arguments that a guess gets wrong.
_HINTS = {
    **dict.fromkeys(("_fused_adagrad", "_fused_adam", "_fused_adamw", "_fused_sgd"), _FUSED_STEP),
    "_int_mm": {"out": torch.empty(2, 2, dtype=torch.int32), "self": _X.char(), "mat2": _X.char()},
    "batch_norm_backward": dict.fromkeys(("weight", "running_mean", "running_var", "save_mean", "save_var"), _ROW)
    | {"grad_out": _X, "input": _X, "output_mask": [True] * 3},
    "batch_norm_update_stats": {"input": _X},
    "_weight_norm": {"v": _X, "g": _X[:, :1]},
    "_pack_padded_sequence": {"input": _X, "lengths": torch.tensor([2, 1]), "batch_first": False},
    "affine_grid_generator": {"theta": torch.ones(1, 2, 3), "size": [1, 1, 2, 2]},
    "conv_tbc": {"self": torch.ones(2, 2, 2), "weight": torch.ones(1, 2, 2), "bias": _ROW},
    "inverse": {"self": torch.eye(2)},
    "glu_jvp": {"glu": _X[:1], "x": _X, "dx": _X, "dim": 0},
    "glu_backward_jvp": {"grad_x": _X, "grad_glu": _X[:1], "x": _X, "dgrad_glu": _X[:1], "dx": _X, "dim": 0},
    "kl_div": {"self": _X, "target": _X},
    "sspaddmm": dict.fromkeys(("self", "mat1", "out"), _X.to_sparse()) | {"mat2": _X},
    "linalg_vector_norm": {"self": _ROW},
    "_upsample_nearest_exact3d": {"self": _VOLUME, "output_size": [2, 2, 2]},
    "_upsample_lanczos2d_aa_backward": {"grad_output": _IMAGE, "output_size": [2, 2], "input_size": [1, 1, 2, 2]},
    "embedding_renorm": {"self": _X, "indices": _INDICES},
    "im2col": {"self": _IMAGE} | {name: [1, 1] for name in ("kernel_size", "dilation", "padding", "stride")},
    "rms_norm": {"input": _X, "normalized_shape": [2]},
    "stft": {"self": torch.ones(8), "n_fft": 4, "return_complex": True},
    **{key: {"self": _ONE} for key in ("_assert_async", "_functional_assert_async")},
    "_compute_linear_combination": {"input": _X, "coefficients": _X, "out": _X},
    **{
        key: {"self": _X, "dim": 0, "reduce": "add", "out": _X} for key in [*_SCATTERS.split(), "scatter_.value_reduce"]
    },
    **dict.fromkeys(("slow_conv_dilated3d", "slow_conv_transpose3d"), _CONV_3D),
    "_slow_conv2d_backward.grad_input": {"grad_output": _IMAGE[..., :1, :1], "self": _IMAGE, "weight": _IMAGE}
    | {"kernel_size": [2, 2], "stride": [1, 1], "padding": [0, 0]},
    "quantize_per_tensor.tensor_qparams": {"scale": _ONE[0], "zero_point": _INDICES[0], "dtype": torch.qint8},
    "quantize_per_tensor.tensors": {"scales": _ONE, "zero_points": _INDICES[:1], "dtype": torch.qint8},
    "quantize_per_tensor_dynamic": {"dtype": torch.qint8},
    "_make_per_channel_quantized_tensor": {"self": _X.char(), "scale": _ROW, "zero_point": _INDICES, "axis": 0},
    "_fake_quantize_learnable_per_tensor_affine_backward": _QUANTISING,
    "_fake_quantize_learnable_per_channel_affine_backward": _QUANTISING
    | {"scale": _ROW, "zero_point": _ROW, "axis": 0},
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _QUANTISING | {"fake_quant_enabled": _ONE.long()},
    "_fused_moving_avg_obs_fq_helper": _QUANTISING
    | {"zero_point": _ZERO.int(), "running_min": _ZERO, "running_max": _ONE, "ch_axis": 0}
    | dict.fromkeys(("observer_on", "fake_quant_on"), _ONE.long()),
    "_masked_softmax_backward": {"grad_output": _X, "output": _X, "mask": _X.bool()},
    "_padded_dense_to_jagged_forward": {"dense": torch.ones(1, 2, 2), "offsets": [_INDICES]},
    "_spdiags": {"diagonals": _X, "offsets": _INDICES, "shape": [2, 2]},
    "_validate_compressed_sparse_indices": {"is_crow": True, "compressed_idx": _INDICES, "plain_idx": _INDICES[:1]}
    | {"cdim": 1, "dim": 1, "nnz": 1},
    "_weight_int8pack_mm": {"self": torch.ones(2, 16), "mat2": torch.ones(2, 16).char(), "scales": _ROW},
    "_weight_norm_interface": {"v": _X, "g": torch.ones(2, 1)},
    "_weight_norm_interface_backward": {"grad_w": _X, "saved_v": _X, "dim": 0}
    | dict.fromkeys(("saved_g", "saved_norms"), torch.ones(2, 1)),
    "_embedding_bag_dense_backward": dict.fromkeys(("indices", "offset2bag", "maximum_indices"), _INDICES)
    | {"grad": _X, "bag_size": _ROW.long(), "num_weights": 2, "scale_grad_by_freq": False, "mode": 0},
    "_transformer_encoder_layer_fwd": {"src": torch.ones(1, 2, 2), "embed_dim": 2, "num_heads": 1}
    | {"qkv_weight": torch.ones(6, 2), "qkv_bias": torch.ones(6)}
    | dict.fromkeys(("proj_weight", "ffn_weight_1", "ffn_weight_2"), _X)
    | dict.fromkeys(("proj_bias", "norm_weight_1", "norm_bias_1", "norm_weight_2", "norm_bias_2"), _ROW)
    | dict.fromkeys(("ffn_bias_1", "ffn_bias_2"), _ROW),
    "_dyn_quant_pack_4bit_weight": {"weights": torch.ones(2, 16).byte(), "scales_zeros": _ROW}
    | {"block_size": 32, "in_features": 32, "out_features": 2},
    "_dyn_quant_matmul_4bit": {"inp": torch.ones(2, 32), "packed_weights": torch.ones(34)}
    | {"block_size": 32, "in_features": 32, "out_features": 2},
}
_seen = {}  # by family: the arguments of a call, by name
_unrecorded = list(op_db)


def overload_named(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def copied(arguments):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), arguments)


class _Recording(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | (kwargs or {})
        calls = _seen.setdefault(name_of(op.name().removeprefix("aten::")), {}).setdefault(op, [])
        if len(calls) < 3 and all(x.numel() and x.layout == torch.strided for x in _tensors(named)):
            calls.append(copied(named))
        return op(*args, **(kwargs or {}))


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _recorded(family):
    """Runs OpInfo's entries, those with a like name first, until one makes such a call."""
    _unrecorded.sort(key=lambda info: info.name.rpartition(".")[2][:6] in family)
    while _unrecorded and not any(_seen.get(family, {}).values()):
        info = _unrecorded.pop()
        with contextlib.suppress(Exception):
            samples = info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd)
            for sample in list(itertools.islice(samples, 10)):
                with _Recording():
                    results = _tensors(info(sample.input, *sample.args, **sample.kwargs))
                    for result in (result for result in results[:1] if result.requires_grad):
                        result.backward(torch.ones_like(result))
    return [call for calls in _seen.get(family, {}).values() for call in calls]


def _guess(argument, shape, choose, dtype):
    kind = str(argument.real_type)
    if kind == "Tensor" and argument.is_out:
        return torch.empty(0, dtype=choose([dtype, dtype, torch.long, torch.bool, torch.int, torch.cfloat]))
    if kind == "Tensor" and argument.name in ("value", "lr"):
        return torch.ones((), dtype=dtype)
    if kind == "Tensor" and any(part in argument.name for part in ("ind", "target")):
        return torch.zeros(choose([shape, shape[:1]]), dtype=torch.long)
    if kind == "Tensor":
        return torch.ones(shape, dtype=torch.bool if argument.name in ("mask", "condition") else dtype)
    choices = {"List[Tensor]": [[torch.ones(shape)]], "int": [0, 1, 2], "float": [0.5], "bool": [False, True]}
    choices |= {"List[int]": [[0], [1], [1, 1], list(shape)], "number": [1], "List[number]": [[1]]}
    choices |= {"ScalarType": [torch.float32], "str": ["sum", "floor"]}
    return choose(choices.get(kind, [None]))


def _completed(op, known, dtypes, results=()):
    """`known` may be of a sibling overload, so what does not fit is guessed."""
    choose = random.Random(0).choice
    for shape, dtype, _ in itertools.product(_SHAPES, dtypes, range(6)):
        arguments, outs = {}, [result.new_empty(0) for result in results]
        for argument in op._schema.arguments:
            value = known.get(argument.name)
            if argument.name in known and isinstance(value, torch.Tensor) <= ("Tensor" in str(argument.type)):
                arguments[argument.name] = value
            elif argument.is_out and outs:
                arguments[argument.name] = outs.pop(0)
            elif not argument.has_default_value():
                arguments[argument.name] = _guess(argument, shape, choose, dtype)
        with contextlib.suppress(Exception):
            op(**(after := copied(arguments)))
            # With `out` at its size, since a compiler cannot resize it.
            return arguments | {each.name: after[each.name] for each in op._schema.arguments if each.is_out}
    return None


def _functional_forms(op):
    inputs = [(argument.name, str(argument.type)) for argument in op._schema.arguments if not argument.is_out]
    for overload in op.overloadpacket.overloads() if len(inputs) < len(op._schema.arguments) else ():
        sibling = getattr(op.overloadpacket, overload)
        if [(argument.name, str(argument.type)) for argument in sibling._schema.arguments] == inputs:
            yield sibling.name().removeprefix("aten::")


@cache
def example_call(name):
    """Its arguments on the host, by name. None if no valid call was found."""
    op = overload_named(name)
    # Kernels for gradients trust their arguments, so a guess could crash them.
    is_plain = not any(word in name for word in ("backward", "norm", "fused", "transformer", "attention", "embedding"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if hints := _HINTS.get(name) or _HINTS.get(name_of(name)):
            return _completed(op, hints, [torch.float32])
        for functional in _functional_forms(op):
            if (known := example_call(functional)) is not None:
                results = _tensors(overload_named(functional)(**copied(known)))
                if found := _completed(op, known, [torch.float32], results):
                    return found
        found = _completed(op, {}, [torch.float32, torch.int64, torch.int8]) if is_plain else None
        for known in () if found else _recorded(name_of(name)):
            found = found or _completed(op, known, [torch.float32])
    return found
