"""Generated from the profile: each row and each predicate names something real, and fires, eagerly and compiled."""

import contextlib
import dataclasses
from itertools import takewhile

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_npu
from agreement import findings_of
from drynpu import core, enforce
from drynpu.ascend.chips import CHIPS
from drynpu.ascend.dtypes import CARD_NAMES
from drynpu.ascend.names import is_vendor_name
from drynpu.ascend.profile import ANY, Facts, Layer, Profile, Row
from drynpu.ascend.rules import RULES
from drynpu.core.kernel_scope import one_kernel
from drynpu.rules import evaluator
from drynpu.rules.predicates import PREDICATES
from example_calls import example_call, overload_named
from helpers import dry_run
from sweeps import sampled

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = [row for rows in core.profile().rows.values() for row in rows]
IS_REFERENCE_TORCH = torch.__version__.startswith("2.13.")  # the tables name its overloads
DEFINED = {name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")}
DEFINED &= {
    ".".join(filter(None, (each.name.removeprefix("aten::"), each.overload_name)))
    for each in torch._C._jit_get_all_schemas()
}
HAS_SCALED_MM = torch._C._dispatch_has_kernel_for_dispatch_key("aten::_scaled_mm", "CPU")
LIMITS = {
    " ".join(map(str, (row.operator, row.argument, row.effect, *row.dtypes[:1]))): row
    for row in ROWS
    if row.effect in RULES and row.operator in DEFINED and (HAS_SCALED_MM or "_scaled_mm" not in row.operator)
}
EXAMPLES = {each.test.__name__: each for predicates in PREDICATES.values() for each in predicates}
NOT_TRACED = {"narrow_nz_weight"}  # a traced tensor has no format
TRACED_ON_THE_HOST_ONLY = {"_spdiags"}  # torch's fake kernel, where it has one, refuses every accelerator
KINDS = {"whole", "autocast", "convert", "placement", "other-chip", "layout"}


def faults_of(row):
    namespace, _, name = row.operator.rpartition("::")
    if not row.evidence:
        yield "no evidence"
    if row.effect not in RULES and row.effect.partition(":")[0] not in KINDS:
        yield "no such effect"
    if set(row.dtypes) - {*CARD_NAMES, "given", "sparse", "channels_last", "internal_format"}:
        yield "no such dtype"
    if namespace == "npu" and not is_vendor_name(f"torch_npu.{name.partition('.')[0]}"):
        yield "no such fused operator"
    if namespace == "hccl" and name not in COLLECTIVES:
        yield "no such collective"
    if not namespace and name not in {*DEFINED, ANY} and IS_REFERENCE_TORCH:
        yield "no such operator"
    arguments = overload_named(name)._schema.arguments if name in DEFINED and not namespace else None
    if arguments and row.argument not in (ANY, *(argument.name for argument in arguments)):
        yield "no such argument"


@pytest.mark.parametrize("family", sorted({chip.family for chip in CHIPS}), ids=lambda path: path.stem)
def test_every_row_names_something_real(family):
    rows = [row for rows in Profile.load(family).rows.values() for row in rows]
    rows += [each.row for predicates in PREDICATES.values() for each in predicates]
    assert [(row, fault) for row in rows for fault in faults_of(row)] == []


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        (Row("max.dims", "float64-kernel", "x"), "no such operator"),
        (Row("max.dim", "float64-kernel", "x", "input"), "no such argument"),
        (Row("max.dim", "float64-kernel", "x", "self", ("double",)), "no such dtype"),
    ],
)
def test_a_misspelt_row_is_found(row, fault):
    assert list(faults_of(row)) == [fault] or not IS_REFERENCE_TORCH


def rules_met(function, *args):
    """The call may then fail for reasons of the CPU's, which lacks some of the card's dtypes too."""

    def attempt():
        with contextlib.suppress(Exception):
            function(*args)

    return {rule for rule, _, _ in findings_of(attempt)[1]}


@one_kernel
def arguments_that_meet(row, dtype):
    op, example = overload_named(row.operator), example_call(row.operator)
    assert example is not None, "no valid call of this operator was found: see example_calls.py"
    leading = next((x for x in tree_leaves(example) if isinstance(x, torch.Tensor)), None)

    def changed(name, tensor):
        is_chosen = name == row.argument or tensor is leading
        is_like = leading is not None and tensor.dtype == leading.dtype
        if dtype and (
            name == row.argument or (is_like and (row.argument == ANY or example.get(row.argument) is leading))
        ):
            tensor = tensor.to(dtype)
        if row.max_rank is not None and is_chosen:
            tensor = tensor[(None,) * (row.max_rank + 1 - tensor.dim())]
        return tensor.npu()

    arguments = {
        name: tree_map_only(torch.Tensor, lambda x, n=name: changed(n, x), value) for name, value in example.items()
    }
    for argument in op._schema.arguments:
        if argument.name == row.argument and "ScalarType" in str(argument.real_type):
            arguments[argument.name] = dtype
        elif "Device" in str(argument.type):
            arguments[argument.name] = torch.device("npu")
    return arguments


@pytest.mark.sweep
@pytest.mark.parametrize("name", sampled(LIMITS, 40))
def test_a_row_fires(name):
    row = LIMITS[name]
    op = overload_named(row.operator)
    for dtype in [getattr(torch, name) for name in row.dtypes if hasattr(torch, name)] or [None]:
        assert row.effect in rules_met(lambda arguments: op(**arguments), arguments_that_meet(row, dtype))


@pytest.mark.sweep
@pytest.mark.parametrize("name", sampled(LIMITS, 12))
def test_a_row_fires_compiled(name):
    row = LIMITS[name]
    op = overload_named(row.operator)
    kwargs = arguments_that_meet(row, row.dtypes and getattr(torch, row.dtypes[0]))
    args = [
        kwargs.pop(each.name)
        for each in takewhile(lambda each: not each.kwarg_only and each.name in kwargs, op._schema.arguments)
    ]
    torch._dynamo.reset()
    compiled = torch.compile(lambda args, kwargs: op(*args, **kwargs), backend="aot_eager")
    on_host = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
    if row.effect in rules_met(compiled, args, kwargs):
        return
    if row.operator in TRACED_ON_THE_HOST_ONLY:
        with pytest.raises(RuntimeError, match="only implemented for CPU tensors"):
            compiled(args, kwargs)
    else:
        with pytest.raises(torch._dynamo.exc.TorchDynamoException):  # torch cannot compile this call on any device
            compiled(*on_host)


@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", EXAMPLES)
def test_a_predicates_example_fires(name, backend, monkeypatch):
    row, example = EXAMPLES[name].row, EXAMPLES[name].example
    if name == "scaled_product" and not HAS_SCALED_MM:
        pytest.skip("this torch has no CPU kernel for it, so it is refused as not implemented")
    monkeypatch.setattr(enforce, "SWITCHES", dict.fromkeys(enforce.SWITCHES, lambda: True))
    monkeypatch.setattr(torch.npu.config, "allow_internal_format", row.effect == "nz-weight")
    if backend and name in NOT_TRACED:
        backend = "eager"
    torch._dynamo.reset()
    function = torch.compile(example, backend=backend) if backend else example
    if row.effect not in rules_met(function, torch.ones(2, 4, 4, 4).npu()):
        assert backend
        with pytest.raises(torch._dynamo.exc.TorchDynamoException):  # torch cannot compile this call on any device
            function(torch.ones(2, 4, 4, 4))


def backend():
    """Called directly, since torch.distributed views complex tensors as real."""
    return dist.group.WORLD._get_backend(torch.device("npu"))


COLLECTIVES = {
    "any": lambda x: backend().broadcast([x]),
    "reduce": lambda x: backend().allreduce([x]),
    "reduce_scatter": lambda x: backend().reduce_scatter([x], [[x]]),
    "premul_sum": lambda x: backend().allreduce([x], torch_npu.distributed._make_hccl_premul_sum(2.0)),
}


def test_the_rows_of_collectives_fire():
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for row in (row for row in ROWS if row.operator.startswith("hccl::")):
            for dtype in (getattr(torch, name) for name in row.dtypes if hasattr(torch, name)):
                tensor = torch.empty(2, dtype=dtype, device="npu")
                call = COLLECTIVES[row.operator.removeprefix("hccl::")]
                # A failure that nothing has waited for would fail this process at its exit.
                assert row.effect in rules_met(lambda x, call=call: call(x).wait(), tensor)
    finally:
        dist.destroy_process_group()


NEW_ROWS = """
import torch, torch_npu
from drynpu.ascend.profile import Layer, Profile, Row
from drynpu import core
from drynpu.rules import install
rows = [
    Row("linear", "float64-kernel", "a test", "weight", ("bfloat16",)),
    Row("softmax.int", "float64-kernel", "a test", "self", ("bfloat16",)),
    Row("max.dim", "float64-kernel", "a test", "self", ("bfloat16",)),
    Row("npu::npu_swiglu", "float64-kernel", "a test", "self", ("bfloat16",)),
    Row("cos", "float64-kernel", "a test", "self", ("bfloat16",), forward_only=True),
]
profile = core.profile().under(Layer(rows))
core.profile = lambda: profile
install.install(Profile().under(Layer(rows)))
x = torch.ones(2, 2).bfloat16().npu()
calls = [lambda x: torch.nn.functional.linear(x, x), lambda x: x.softmax(0), lambda x: x.max(0)]
calls += [torch_npu.npu_swiglu, torch.cos]
for call in (*calls, torch.max, lambda x: x.clone().requires_grad_().sin().sum().backward()):
    for form in (call, torch.compile(call, backend="aot_eager")):
        form(x.float())
        try:
            form(x)
            print("ran")
        except RuntimeError as error:
            print("DT_BFLOAT16" in str(error))
"""


def test_a_new_row_fires_on_any_kind_of_operator_and_on_no_other_overload():
    assert dry_run(NEW_ROWS).stdout.split() == ["True"] * 10 + ["ran"] * 4


def test_a_layer_lifts_rows_and_replaces_facts():
    lower = Profile().under(Layer([Row("neg", "float64-kernel", "x", "self", ("int16", "float64"))]))
    upper = lower.under(Layer([Row("neg", "accept", "y", dtypes=("int16",))], {"streams_in_pool": 8}))
    assert [row.dtypes for row in upper.rows["neg"]] == [("float64",)]
    assert upper.facts == dataclasses.replace(Facts(), streams_in_pool=8) and upper.digest != lower.digest
    arguments = {"self": torch.ones(1, dtype=torch.int16).npu()}
    assert [len(list(evaluator.evaluate(each, "neg", arguments, False))) for each in (lower, upper)] == [1, 0]
