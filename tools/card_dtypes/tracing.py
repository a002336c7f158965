"""Runs OpInfo's samples on the device as the vendor's tests did, and lists the card's kernels that each reaches."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from vendor_kernels import native_functions

import drynpu
from drynpu.ascend.profile import ANY, OPERANDS, Layer, Profile, Row
from drynpu.ascend.rules import RULES

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128".split()  # noqa: SIM905

# The card's attention has a path of torch's steps. Its LSTM cell refuses float64, as the steps do here.
_STEPS_COUNT = {"scaled_dot_product_attention", "gru.input", "lstm.data", "lstm.input", "lstm_cell"}
_NO_STEPS = {"_nnpack_spatial_convolution"}  # it runs whole on the host


class Use(NamedTuple):
    """A kernel, and the dtype of its data."""

    overload: str
    dtype: str


@dataclass
class Trace:
    """Of one OpInfo in one dtype."""

    builder: set[Use] = field(default_factory=set)  # what made its samples
    samples: set[frozenset[Use]] = field(default_factory=set)
    in_place: set[Use] = field(default_factory=set)


@dataclass
class Traces:
    pairs: dict[tuple[str, str], Trace] = field(default_factory=dict)  # by OpInfo's name and dtype
    # For the composites of torch's that are one kernel on the card: the steps that drynpu takes for them.
    steps: dict[Use, set[Use]] = field(default_factory=lambda: defaultdict(set))


@cache
def data_arguments(overload: str) -> list[str]:
    """Those that decide the dtype in which the kernel works. Of an elementwise operator, any operand may."""
    function = native_functions()[overload]
    arguments = function.func.arguments
    tensors = [each.name for each in arguments.flat_non_out if each.type.is_tensor_like() and each.name != "condition"]
    scalars = [each for each in arguments.flat_positional if each.name in OPERANDS]
    if "pointwise" in function.tags and len({*tensors, *(each.name for each in scalars)}) > 1:
        return [ANY]
    return ["dtype"] * bool(arguments.tensor_options) + tensors[:1] or [each.name for each in arguments.out[:1]]


def _is_composite(overload: str) -> bool:
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return not has(f"aten::{overload}", "CPU") and torch._C._dispatch_has_computed_kernel_for_dispatch_key(
        f"aten::{overload}", "CPU"
    )


class _Recorder:
    """Stands in for the evaluator."""

    def __init__(self, composites: set[str], traces: Traces) -> None:
        from drynpu.rules import evaluator

        self._evaluator, self._evaluate = evaluator, evaluator.evaluate
        self._composites, self._traces = composites, traces
        self._uses: set[Use] = set()

    @contextlib.contextmanager
    def recording(self, uses: set[Use]) -> Iterator[set[Use]]:
        outer, self._uses = self._uses, uses
        try:
            with contextlib.suppress(Exception):  # the calls up to a failure were made
                yield uses
        finally:
            self._uses = outer

    def __call__(self, profile: Profile, operator: str, arguments: dict[str, Any], in_backward: bool) -> list[Any]:
        for use in self._uses_of(operator, arguments) if operator in profile.rows else ():
            self._uses.add(use)
            if operator in self._composites:
                self._take_steps(use, arguments)
        # Predicates' notes stay, since they steer a call as the card does: a cast to float64 gives float32.
        findings = self._evaluate(Profile(), operator, arguments, in_backward)
        return [finding for finding in findings if RULES[finding.rule].severity == "note"]

    def _uses_of(self, overload: str, arguments: dict[str, Any]) -> Iterator[Use]:
        for argument in data_arguments(overload):
            values = tree_leaves(arguments if argument == ANY else arguments[argument])
            for dtype in {str(getattr(value, "dtype", value)).removeprefix("torch.") for value in values} & {*DTYPES}:
                if self._evaluator.match(Row(overload, "", "", argument, (dtype,), unpromoted=True), arguments):
                    yield Use(overload, dtype)

    def _take_steps(self, use: Use, arguments: dict[str, Any]) -> None:
        from drynpu.core.kernel_scope import one_kernel

        name, _, overload = use.overload.partition(".")
        op = getattr(getattr(torch.ops.aten, name), overload or "default")
        if op._schema.is_mutable:
            arguments = one_kernel(tree_map_only)(torch.Tensor, torch.clone, arguments)
        with self.recording(self._traces.steps[use]):
            op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), **arguments)


def _trace_pair(recorder: _Recorder, info: Any, dtype: torch.dtype) -> Trace:
    trace, samples = Trace(), []
    torch.manual_seed(0)
    with recorder.recording(trace.builder):
        samples += info.sample_inputs("npu", dtype)
    # As in torch's test_meta.py, which also calls the `out=` form, and has tests of its own for the in-place one.
    has_in_place = info.inplace_variant and (dtype.is_floating_point or not info.promotes_int_to_float)
    for sample in samples:
        with recorder.recording(set()) as uses:
            result = info.get_op()(sample.input, *sample.args, **sample.kwargs)
            if isinstance(result, torch.Tensor) and info.supports_out:
                info.get_op()(sample.input, *sample.args, **sample.kwargs, out=result)
        trace.samples.add(frozenset(uses))
        if has_in_place and not sample.broadcasts_input:
            uses = set()
            with recorder.recording(set()):
                target = sample.input.clone()
                with recorder.recording(uses):
                    info.inplace_variant(target, *sample.args, **sample.kwargs)
                    trace.in_place |= uses
    return trace


def trace(on_card: set[str], traces=None) -> Traces:
    """It starts the device, so a process can do this once."""
    functions = {name: function for name, function in native_functions().items() if not function.is_view_op}
    # The card's kernels for lists of tensors leave other dtypes to torch's loop, and so to its steps' kernels.
    kernels = {name for name in on_card & {*functions} if not name.startswith("_foreach_")}
    composites = set(filter(_is_composite, kernels)) - _STEPS_COUNT - _NO_STEPS
    kernels |= {name for name in functions if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "CPU")}
    rows = [Row(name, "documented-dtype", "") for name in kernels] + [Row(name, "whole", "") for name in composites]
    with_opinfo = not traces
    load, traces = Profile.load, traces or Traces()
    with mock.patch.object(Profile, "load", lambda family: load(family, Layer(rows))):
        drynpu.activate()
    from torch.testing._internal.common_methods_invocations import op_db

    from drynpu import core
    from example_calls import example_call, overload_named

    core.native.remember_verdicts(False)
    recorder = _Recorder(composites, traces)
    with mock.patch("drynpu.rules.evaluator.evaluate", recorder), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for info in op_db if with_opinfo else ():
            for dtype in (name for name in DTYPES if getattr(torch, name) in info.supported_dtypes("cpu")):
                traces.pairs[info.full_name, dtype] = _trace_pair(recorder, info, getattr(torch, dtype))
        # No row holds in a gradient, so those kernels' steps do not matter.
        for name in sorted(composites - {use.overload for use in traces.steps}):
            if "backward" in name or not data_arguments(name):
                continue
            example = example_call(name) or {}
            arguments = tree_map_only(torch.Tensor, torch.Tensor.npu, example)
            arguments |= {key: example[key] for key in ("lengths", "batch_sizes") if key in example}
            if native_functions()[name].func.arguments.tensor_options:
                arguments |= {"device": torch.device("npu"), "dtype": torch.float32}
            with recorder.recording(set()) as uses:
                overload_named(name)(**arguments)
            if not uses:
                print(f"no call of {name} was found, so its steps are unknown: see tests/example_calls.py")
    return traces
