"""The one judge of a call, be it eager, traced or captured, and of torch's operators, fused ones and collectives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from drynpu import (
    core,
    enforce,
)
from drynpu.ascend.dtypes import CARD_NAMES
from drynpu.ascend.profile import ANY, OPERANDS, TAKES, Profile, Row
from drynpu.ascend.rules import RULES
from drynpu.rules import (
    attention,  # noqa: F401
    differences,  # noqa: F401
    kernel_arguments,  # noqa: F401
    kernels,  # noqa: F401
    lists,  # noqa: F401
    older_kernels,  # noqa: F401
    tensors,  # noqa: F401  (importing them records their predicates)
)
from drynpu.rules.kernels import with_number
from drynpu.rules.predicates import PREDICATES
from drynpu.state.formats import internal_format_of

_KERNELS = {"copy": "aclnnInplaceCopy", "fill": "aclnnInplaceFillScalar", "zero": "aclnnInplaceZero"}


class Finding(NamedTuple):
    rule: str
    facts: dict[str, Any]  # for the rule's messages


def name_of(operator: str) -> str:
    """As messages give it: with no overload or in-place mark, and with a namespace only if it is a library's."""
    namespace, _, name = operator.partition(".")[0].rpartition("::")
    if namespace not in ("", "npu", "atb", "hccl"):
        return f"{namespace}::{name}"
    return name if name.endswith("__") else name.removesuffix("_")


def evaluate(profile: Profile, operator: str, arguments: Mapping[str, Any], in_backward: bool) -> Iterator[Finding]:
    """What the card would say to this call. It depends on nothing else, and changes nothing."""
    name = name_of(operator)
    is_foreign = "::" in name
    kernel = _KERNELS.get(name) or "aclnn" + name.title().replace("_", "")
    facts = {"operator": name, "full_name": operator if is_foreign else f"aten::{operator}", "kernel": kernel}
    if is_foreign:  # a library's operator gets here only if it has nothing but a CPU kernel
        yield Finding("host-fallback", facts)
    # The adapter makes its own checks before it calls the kernel.
    rows = [(row, None) for row in (*profile.rows.get(operator, ()), *profile.rows.get(ANY, ()))]
    met, taken = set(), taken_dtype(profile, operator, arguments)
    for row, test in (*((each.row, each.test) for each in PREDICATES.get(operator, ())), *rows):
        if row.effect not in RULES or row.effect in met or (row.forward_only and in_backward):
            continue
        if taken in row.dtypes and RULES[row.effect].severity == "error":
            continue
        if (found := match(row, arguments)) is None or (answer := test(**arguments) if test else {}) is None:
            continue
        met.add(row.effect)
        found |= {"detail": answer} if isinstance(answer, str) else answer
        accepted = f", should be in dtype support list [{row.accepted},]" if row.accepted else ""
        yield Finding(row.effect, {**facts, "kernel": row.kernel or kernel, "accepted": accepted, **found})


def taken_dtype(profile: Profile, operator: str, arguments: Mapping[str, Any]) -> str | None:
    """The call's dtype, if a recording shows that the card takes it where the profile does not."""
    rows = (row for row in profile.rows.get(operator, ()) if row.effect == TAKES)
    return next((row.dtypes[0] for row in rows if match(row, arguments) is not None), None)


def settles_steps(operator: str, arguments: Mapping[str, Any], findings: list[Finding]) -> bool:
    """Whether a composite's steps go unjudged: the call is refused, or a recording shows that a card has run it."""
    is_refused = any(RULES[rule].severity == "error" and enforce.is_switched_on(rule) for rule, _ in findings)
    return is_refused or bool(taken_dtype(core.profile(), operator, arguments))


def match(row: Row, arguments: Mapping[str, Any]) -> dict[str, Any] | None:
    """The dtype or the rank for which the row holds, if it does."""
    if not row.dtypes and row.max_rank is None:
        return {}
    for value in arguments.values() if row.argument == ANY else [arguments[row.argument]]:
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, Tensor) and item.device.type == "npu":
                traits, rank = [str(item.dtype), "given", "sparse" * item.is_sparse], item.dim()
                traits += ["internal_format"] if "internal_format" in row.dtypes and internal_format_of(item) else []
            elif isinstance(item, torch.dtype | torch.memory_format) and row.argument != ANY:
                traits, rank = [str(item).removesuffix("_3d"), "given"], 0
            else:
                continue
            if row.unpromoted and isinstance(item, Tensor) and _is_promoted(item, row, arguments):
                continue
            if row.alike and not _are_alike(item, [*map(arguments.get, row.alike)]):
                continue
            if any(trait.removeprefix("torch.") in row.dtypes for trait in traits):
                return {"dtype": CARD_NAMES.get(traits[0].removeprefix("torch."), "")}
            if row.max_rank is not None and rank > row.max_rank:
                return {"rank": rank}
    return None


def _are_alike(first: Any, others: list[Any]) -> bool:
    dtype = getattr(first, "dtype", first)

    def is_alike(value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.dtype == dtype and (value.device.type == "npu" or value.dim() == 0)
        return value == dtype if isinstance(value, torch.dtype) else value is None or with_number(dtype, value) == dtype

    return all(map(is_alike, tree_leaves(others)))


def _is_promoted(tensor: Tensor, row: Row, arguments: Mapping[str, Any]) -> bool:
    if isinstance(dtype := arguments.get("dtype"), torch.dtype):
        return dtype != tensor.dtype
    if row.argument != ANY:
        return False
    inputs = [value for name, value in arguments.items() if isinstance(value, Tensor) and name != "out"]
    numbers = [value for name in OPERANDS if isinstance(value := arguments.get(name), int | float | complex)]
    with torch._C._DisableTorchDispatch():  # a tracer would answer with a number
        is_widened = any(torch.result_type(tensor, other) != tensor.dtype for other in (*inputs, *numbers))
    return is_widened or not any(tensor is other for other in inputs)


def judge(operator: str, arguments: Mapping[str, Any], **facts: Any) -> None:
    """For a call that the core has not seen. Raises as the card does. `facts` add to what the messages can say."""
    profile = core.profile()
    if (operator in profile.rows or operator in PREDICATES) and not core.native.in_kernel():
        for finding in list(evaluate(profile, operator, arguments, torch._C._current_graph_task_id() >= 0)):
            enforce.refuse(finding.rule, **finding.facts | facts)


def _by_name(op: OpOverload, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def is_settled(op: OpOverload, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """`settles_steps`, for a traced call."""
    return settles_steps(op.name().removeprefix("aten::"), _by_name(op, args, kwargs), of_traced(op, args, kwargs))


def of_traced(op: OpOverload, args: Any, kwargs: Mapping[str, Any], in_backward: bool = False) -> list[Finding]:
    """For one of torch's operators, as a dispatch mode sees it."""
    arguments = _by_name(op, args, kwargs)
    devices = [value.device for value in tree_leaves(arguments) if isinstance(value, Tensor)]
    if not any(str(device).startswith("npu") for device in (*devices, arguments.get("device"))):
        return []
    return list(evaluate(core.profile(), op.name().removeprefix("aten::"), arguments, in_backward))
