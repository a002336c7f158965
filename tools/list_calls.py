"""Writes the calls that `drynpu record` makes: a few small, valid ones of each overload.

They come from PyTorch's OpInfo database (BSD-3), which a card's machine then need not import, and from the cases of our
fused operators. Each is tried on the host.
"""

import contextlib
import itertools
import json
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import drynpu
from drynpu.probing import calls
from drynpu.recording import catalogue

Arguments = dict[str, Any]

_KEY = torch._C.DispatchKey
_SAMPLES = 24  # of each OpInfo
_MOST_VALUES = 160  # that are written out for one tensor
_NOT_FOR_A_CARD = re.compile(
    r"cudnn|miopen|mkldnn|sparse|(?<!fake_)quantize|nested|_test_|from_file|resize|^set_|_cpu\b|_cpu_|_to_copy|_assert|"
    r"^sym_|^is_(?!in)|_dyn_quant|_pack_|zerotensor|_make_|_nnpack|_foobar|_propagate|record_stream|_empty_|^lift|"
    r"_linalg_check|_sdp_choice|_jagged|_scaled_mm|^result_type|^can_cast|^promote_types|^empty_(?!like|strided)"
)
_PLUMBING = re.compile(r"empty|copy_|clone|fill_|zero|scalar_tensor|_local_scalar_dense|item|ones|full")
_ALWAYS_FLOAT32 = ("state_steps", "found_inf", "grad_scale", "inv_scale", "lr")
_HINTED = {"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_", "_int_mm", "_weight_norm"}
_ON_HOST = ("lengths", "batch_sizes", "tensor_indices_or_sections", "scalars")


class NotEncodable(Exception):
    pass


def _name(op: Any) -> str:
    return str(op.name()).removeprefix("aten::")


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _has(op: Any, key: Any) -> bool:
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def _named(op: Any, args: Any, kwargs: Arguments) -> Arguments:
    named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), named)


class _Tracer(TorchDispatchMode):
    """Keeps each call. With `descends`, it also follows a composite into its steps."""

    def __init__(self, seen: dict[str, list[Arguments]], descends: bool) -> None:
        super().__init__()
        self._seen, self._descends = seen, descends

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_plain = all(x.layout == torch.strided and 0 < x.numel() <= 4096 for x in _tensors((args, kwargs)))
        if op.namespace == "aten" and is_plain and len(self._seen[_name(op)]) < 200:
            self._seen[_name(op)].append(_named(op, args, kwargs))
        keys = (_KEY.CompositeExplicitAutograd, _KEY.CompositeImplicitAutograd)
        key = next((key for key in keys if _has(op, key)), None)
        if self._descends and key and not _has(op, _KEY.CPU):
            with self:
                return op._op_dk(key, *args, **kwargs)
        return op(*args, **kwargs)


def traced_calls() -> dict[str, list[Arguments]]:
    from torch.testing._internal import common_methods_invocations as database

    lists = ("unary", "binary", "pointwise", "reduce", "other")
    seen: dict[str, list[Arguments]] = defaultdict(list)
    for info in itertools.chain(database.op_db, *(getattr(database, f"foreach_{kind}_op_db") for kind in lists)):
        dtypes = [
            each for each in (torch.float32, torch.int64, torch.complex64) if each in info.supported_dtypes("cpu")
        ]
        for dtype, descends in itertools.product(dtypes[:1], (True, False)):
            torch.manual_seed(0)
            with_gradients = not descends and info.supports_autograd and dtype.is_floating_point
            with contextlib.suppress(Exception):
                samples = list(itertools.islice(info.sample_inputs("cpu", dtype, requires_grad=with_gradients), 400))
                for sample in samples[:: len(samples) // _SAMPLES + 1]:
                    # Only without autograd does a mode see the composites that stand above it.
                    with contextlib.suppress(Exception), torch.inference_mode(descends), _Tracer(seen, descends):
                        results = _tensors(info(sample.input, *sample.args, **sample.kwargs))
                        for result in [result for result in results if result.requires_grad][:1]:
                            result.backward(torch.ones_like(result))
    return dict(seen)


@cache
def _written() -> dict[str, list[Arguments]]:
    """Where OpInfo has no call, or only odd ones. These come first."""
    aten, x, row, image = torch.ops.aten, torch.ones(2, 2), torch.ones(2), torch.ones(1, 2, 4, 4)
    whole, one, kernel = x.long(), torch.ones(1), torch.ones(2, 2, 3, 3)
    window = [1, 1], [1, 1], [1, 1]
    scores, targets = torch.ones(4, 2, 3), torch.ones(2, 2, dtype=torch.long)
    shifts = [getattr(aten, f"__{name}shift__") for name in ("l", "r", "il", "ir")]
    written = [
        *((op.Tensor, whole, whole) for op in shifts),
        *((op.Scalar, whole, 1) for op in shifts),
        *((aten.sort.stable, x, {"stable": stable}) for stable in (False, True)),
        *((aten.convolution.default, image, kernel, row, *window, each, [0, 0], 1) for each in (False, True)),
        (aten.convolution_backward.default, image, image, kernel, [2], *window, False, [0, 0], 1, [True] * 3),
        (aten.conv2d.default, image, kernel, row),
        (aten.scaled_dot_product_attention.default, *[torch.ones(1, 2, 4, 16)] * 3),
        (aten.linear.default, x, x, row),
        (aten.cat.default, [x, x]),
        (aten.fill_.Scalar, x, 1),
        (aten.empty.memory_format, [2, 2]),
        (aten.arange.start_out, 0, 2, {"out": row}),
        (aten.arange.out, 2, {"out": row}),
        (aten.range.out, 0, 1, {"out": row}),
        (aten.ones.out, [2], {"out": row}),
        (aten.eye.m_out, 2, 2, {"out": x}),
        (aten.randperm.generator_out, 2, {"generator": None, "out": whole[0]}),
        (aten.tril_indices.default, 2, 2, {"dtype": torch.long}),
        (aten.triu_indices.default, 2, 2, {"dtype": torch.long}),
        (aten.native_dropout.default, x, 0.5, True),
        (aten.native_dropout_backward.default, x, x.bool(), 2.0),
        (aten.native_layer_norm.default, x, [2], row, row, 1e-5),
        (aten.native_channel_shuffle.default, image, 2),
        (aten._add_relu.Tensor, x, x),
        (aten._addmm_activation.default, row, x, x),
        (aten._aminmax.default, x),
        (aten._aminmax.dim, x, 0),
        (aten._amp_foreach_non_finite_check_and_unscale_.default, [x], one, one),
        (aten._ctc_loss.default, scores, targets, [4, 4], [2, 2]),
        (aten._ctc_loss_backward.default, row, scores, targets, [4, 4], [2, 2], row, torch.ones(2, 4, 5), 0),
        (aten._masked_softmax.default, x, ~x.bool(), 1, 2),
        (aten._upsample_bicubic2d_aa.default, image, [2, 2], False),
        (aten._upsample_bicubic2d_aa_backward.default, image, [4, 4], [1, 2, 2, 2], False),
        (aten._weight_norm_interface.default, x, x[:, :1]),
        (aten._weight_norm_interface_backward.default, x, x, x[:, :1], x[:, :1], 0),
        (aten.bucketize.Scalar, 1, row),
        (aten.embedding_renorm_.default, x, whole[0], 1.0, 2.0),
        (aten.remainder.Scalar_Tensor, 3, x),
    ]
    found = defaultdict(list)
    for op, *args in written:
        kwargs = args.pop() if isinstance(args[-1], dict) else {}
        found[_name(op)].append(_named(op, args, kwargs))
    return dict(found)


def _control(op: Any, arguments: Arguments) -> torch.dtype:
    data = _tensors([value for name, value in arguments.items() if name != "condition"])
    return data[0].dtype if data else arguments.get("dtype") or torch.float32


def _encoded_tensor(tensor: Tensor, varies: bool, filling: str | None) -> Arguments:
    found: Arguments = {"shape": list(tensor.shape)}
    if not varies:
        found["dtype"] = calls.name_of(tensor.dtype)
    if filling:
        return found | ({} if filling == "ones" or tensor.dim() < 2 else {"values": filling})
    values = (tensor.real if tensor.is_complex() else tensor).flatten().tolist()
    values = [round(value, 2) if isinstance(value, float) else int(value) for value in values]
    if len({*values}) > 1 and len(values) > _MOST_VALUES:
        raise NotEncodable
    return found | ({"values": values[0] if len({*values}) == 1 else values} if {*values} - {1} else {})


def _encoded(op: Any, arguments: Arguments, control: torch.dtype, filling: str | None, on_host: Any) -> Arguments:
    def encode(value: Any, argument: Any) -> Any:
        if isinstance(value, list | tuple):
            return [encode(item, argument) for item in (value[:2] if "_foreach_" in op.name() else value)]
        if isinstance(value, Tensor):
            is_host = argument.name in on_host and "segment" not in op.name()
            varies = value.dtype == control and argument.name not in _ALWAYS_FLOAT32 and not is_host
            is_data = varies or value.is_floating_point() or value.is_complex()
            own_filling = "ones" if argument.is_out else filling if is_data and not is_host else None
            return _encoded_tensor(value, varies, own_filling) | ({"host": True} if is_host else {})
        if value is not None and "Tensor" in str(argument.type):  # a number, which torch has wrapped
            raise NotEncodable
        if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
            if value != control and (argument.name == "dtype" or "channels" in str(value) or "sparse" in str(value)):
                raise NotEncodable
            return {"torch": catalogue.TRIED if value == control else calls.name_of(value)}
        if filling and "number" in str(argument.type) and value is not None:
            # A fraction would promote an integer tensor, and a large or a negative number may not fit one.
            return 3 if argument.name in calls.operands_of(op) else int(value) if value in range(5) else 1
        if not isinstance(value, bool | int | float | str | None):
            raise NotEncodable
        return round(value, 6) or value if isinstance(value, float) else value

    found = {}
    for argument in op._schema.arguments:
        if "Device" in str(argument.type) and not _tensors(arguments):
            found |= {argument.name: {"device": "npu"}, "dtype": {"torch": catalogue.TRIED}}
        elif argument.name in arguments and argument.name not in ("device", "layout", "pin_memory"):
            value = encode(arguments[argument.name], argument)
            if not (argument.has_default_value() and value == argument.default_value):
                found.setdefault(argument.name, value)
    return found


def _call_of(op: Any, arguments: Arguments, control: torch.dtype, on_host: Any = _ON_HOST) -> Arguments | None:
    """With the plainest values that work, since they have to stay valid in every dtype."""
    is_matrix = bool(re.search(r"linalg|cholesky|inverse|det|solve|lu_|qr|svd", op.name()))
    for filling in ("eye", "ones", None) if is_matrix else ("ones", "eye", None):
        with contextlib.suppress(Exception):
            call = _encoded(op, arguments, control, filling, on_host)
            if op.namespace == "aten":
                op(**calls.on_host(op, call, control))
            else:
                op(**calls.on_card(call, calls.on_host(op, call, control)))
            return call if catalogue.varied(call) else None
    return None


def _oddity(op: Any, arguments: Arguments) -> tuple[Any, ...]:
    """The least odd call has float32 matrices of one shape, and uses the optional tensors."""
    tensors = _tensors(arguments)
    shape = tensors[0].shape if tensors else [2, 2]
    numbers = [value for value in tree_leaves(arguments) if isinstance(value, float)]
    return (
        _control(op, arguments) != torch.float32,
        not all(map(math.isfinite, numbers)),
        -min(sum(size > 1 for size in shape[-2:]), 2),
        len({x.shape for x in tensors}) + len({x.dtype for x in tensors}) if calls.operands_of(op) else 0,
        -sum(isinstance(value, Tensor) for value in arguments.values()),
        sum(x.numel() + 8 for x in tensors),
    )


def _chosen(op: Any, candidates: list[Arguments]) -> tuple[torch.dtype, list[Arguments], list[Arguments]]:
    """One call, and others only where a word or a switch picks another path. Also the calls as they were made."""
    candidates = _written().get(_name(op)) or sorted(candidates, key=lambda arguments: _oddity(op, arguments))
    control, found, made = _control(op, candidates[0]), {}, []
    kinds = [each for each in op._schema.arguments if re.search("bool|str", str(each.type)) and each.name != "keepdim"]
    for arguments in candidates:
        switches = {each.name: arguments.get(each.name, each.default_value) for each in kinds}
        words = tuple(value for value in switches.values() if isinstance(value, str))
        path = words or tuple(name for name, value in switches.items() if value is True)
        is_wanted = path not in found and len(found) < 2 + bool(words) and _control(op, arguments) == control
        if is_wanted and (call := _call_of(op, arguments, control)):
            found[path] = call
            made.append(arguments)
    return control, list(found.values()), made


def _other_forms(op: Any, made: list[Arguments]) -> Iterator[tuple[Any, Arguments]]:
    """The same calls in place, and with `out=`."""
    for other, arguments in itertools.product(calls.forms_of(op), made):
        outs = [argument.name for argument in other._schema.arguments if argument.is_out]
        with contextlib.suppress(Exception):
            results = _tensors(op(**tree_map_only(Tensor, torch.clone, arguments)))
            yield other, arguments | dict(zip(outs, results, strict=bool(outs)))


def _is_worth_a_call(op: Any) -> bool:
    if op.is_view or torch.Tag.inplace_view in op.tags or torch.Tag.view_copy in op.tags:
        return False
    is_generated_out = torch.Tag.generated in op.tags and not _has(op, _KEY.CPU)
    return torch._C._dispatch_has_kernel(op.name()) and not (is_generated_out or _NOT_FOR_A_CARD.search(_name(op)))


def _steps(op: Any, entry: Arguments) -> list[str]:
    seen: dict[str, list[Arguments]] = defaultdict(list)
    for call in entry["calls"]:
        arguments = calls.on_host(op, call, getattr(torch, entry["control"]))
        with contextlib.suppress(Exception), torch.inference_mode(), _Tracer(seen, descends=True):
            op(**arguments)
    return sorted(name for name in seen if name != _name(op) and not _PLUMBING.match(name))


def torchs_entries(seen: dict[str, list[Arguments]]) -> dict[str, Arguments]:
    from drynpu import core
    from drynpu.ascend.rules import RULES
    from example_calls import example_call

    rows = core.profile().rows
    defined = {name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if "aten::" in name}
    ruled = {name for name in defined & {*rows} if any(row.effect in RULES for row in rows[name])}
    limited = {name for name in ruled if any(row.dtypes for row in rows[name])}
    entries: dict[str, Arguments] = {}
    seen = seen | _written()

    def is_wanted(name: str) -> bool:
        return name not in entries and (name in limited or _is_worth_a_call(calls.overload_named(name)))

    def add(name: str, candidates: list[Arguments]) -> None:
        op = calls.overload_named(name)
        control, found, made = _chosen(op, candidates)
        if found:
            entries[name] = {"control": calls.name_of(control), "calls": found}
        forms = defaultdict(list)
        for other, arguments in () if op._schema.is_mutable else _other_forms(op, made):
            forms[_name(other)].append(arguments)
        for other in filter(is_wanted, forms):
            add(other, forms[other])

    for name in filter(is_wanted, sorted(seen, key=lambda name: (calls.overload_named(name)._schema.is_mutable, name))):
        if seen[name]:
            add(name, seen[name])
    kernels = {name for name in defined if _has(calls.overload_named(name), _KEY.CPU)}
    # Guesses are made only where the profile's own tests make them: others can crash a kernel.
    for name in filter(is_wanted, sorted(ruled | _HINTED)):
        if (example := example_call(name)) is not None:
            add(name, [example])
    print("no call of:", *filter(is_wanted, sorted(kernels | limited)))
    for name, entry in entries.items():
        if steps := [step for step in _steps(calls.overload_named(name), entry) if step in entries]:
            entry["steps"] = steps
    return entries


def fused_entries() -> dict[str, Arguments]:
    from drynpu.ops.families import OPERATORS
    from operator_cases import CASES

    entries: dict[str, Arguments] = {}
    for case in (case for case in CASES if case.op.name() not in entries):
        torch.manual_seed(0)
        *args, kwargs = case.arguments()
        arguments = _named(case.op, args, kwargs)
        control = _control(case.op, arguments)
        if call := _call_of(case.op, arguments, control, OPERATORS[case.overload].host_arguments):
            entries[case.op.name()] = {"control": calls.name_of(control), "calls": [call]}
    return entries


def write(entries: dict[str, Arguments]) -> None:
    lines = (f"{json.dumps(name)}:{json.dumps(entries[name], separators=(',', ':'))}" for name in sorted(entries))
    catalogue.FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    print(f"{len(entries)} overloads, {sum(len(entry['calls']) for entry in entries.values())} calls")


if __name__ == "__main__":
    drynpu.activate()
    warnings.simplefilter("ignore")
    write(torchs_entries(traced_calls()) | fused_entries())
