"""Writes what a call did on both devices as a test's assertions."""

from __future__ import annotations

import json
import math
import re
from typing import Any

from drynpu.consistency.checking.comparing import is_of_result, is_private, is_random, is_same, normal
from drynpu.consistency.checking.invented import Specimen

_MAX_OF_RESULT, _MAX_OF_EFFECTS = 8, 4
_MAX_VALUES, _MAX_TEXT = 24, 900
_TOLERANCES = {"torch.float16": "1e-2", "torch.bfloat16": "5e-2"}
_USUAL_DTYPES = ("torch.float32", "torch.int64", "torch.bool")
# Such facts hold in one process, or say nothing to a reader.
_UNFIT_EXPRESSION = re.compile(r"vars\(|sys\.modules|\..*\.training$|call_super_init")
_UNFIT_VALUE = re.compile(
    r"drynpu|0x[0-9a-f]{6}|snippet|<eval_with_key>|site-packages|\d{9}|_GeneratorContextManager|^\"function\"$"
)


def after_step(specimen: Specimen, number: int) -> list[str]:
    """On what a step made, and on what it changed. Private state counts only where nothing else shows."""
    before, after = (snapshot["facts"] for snapshot in specimen.cpu["snapshots"][number - 1 : number + 1])
    on_npu = specimen.npu["snapshots"][number]["facts"]
    with_values = not is_random(specimen.cpu, specimen.npu)
    stated = {}
    for expression, fact in after.items():
        other = on_npu.get(expression)
        is_new = expression not in before or not is_same(before[expression], fact, 1e-6)
        is_steady = (number, expression) not in specimen.ignored and is_same(fact, other, 1e-3, with_values)
        if is_new and is_steady and not _UNFIT_EXPRESSION.search(expression):
            stated[expression] = _assertions(expression, fact, other, with_values)
    chosen: list[str] = []
    for is_result, most in ((True, _MAX_OF_RESULT), (False, _MAX_OF_EFFECTS)):
        group = [one for one in stated if stated[one] and is_of_result(one) == is_result]
        group = [one for one in group if not _is_implied(one, group)]
        public = [one for one in group if not is_private(one)]
        is_told = any(_tells(one, after[one]) for one in chosen + public)
        chosen += (public if is_told else group)[:most]
    return [line for expression in chosen for line in stated[expression]]


def _tells(expression: str, fact: Any) -> bool:
    return not expression.startswith("type(") and (expression, fact) != ("result", "None")


def _is_implied(expression: str, others: list[str]) -> bool:
    """The class of a tensor or of a part whose own parts are stated, and the length of what is stated whole."""
    if typed := re.fullmatch(r"type\((.*)\)\.__name__", expression):
        return typed[1] in others or (not typed[1].isidentifier() and any(f"{typed[1]}." in one for one in others))
    counted = re.fullmatch(r"len\((.*)\)", expression)
    return bool(counted and counted[1] in others)


def _assertions(expression: str, fact: Any, on_npu: Any, with_values: bool) -> list[str]:
    if isinstance(fact, dict):
        return _of_tensor(expression, fact, on_npu, with_values)
    if len(fact) > _MAX_TEXT or _UNFIT_VALUE.search(fact):
        return []
    if same := re.fullmatch(r"(.*) is (\w+)", expression):
        return [f"self.assertIs({same[1]}, {same[2]})"]
    if fact != on_npu and (normal(fact) != fact or normal(on_npu) != on_npu):  # it names the device
        subject = {'"cpu"': expression, 'torch.device("cpu")': f"{expression}.type"}.get(fact)
        return [f"self.assertEqual({subject}, device_type)"] if subject else []
    if fact != on_npu and not with_values:
        return []
    if fact in ("None", "True", "False"):
        return [f"self.assertIsNone({expression})" if fact == "None" else f"self.assertIs({expression}, {fact})"]
    if fact.startswith('"') and len(lines := json.loads(fact).splitlines(keepends=True)) > 1:
        return [_call("self.assertEqual", expression, "\n    ".join(json.dumps(line) for line in lines))]
    return [_call("self.assertEqual", expression, fact)]


def _call(function: str, *arguments: str) -> str:
    line = f"{function}({', '.join(arguments)})"
    return line if len(line) <= 108 and "\n" not in line else f"{function}(\n    " + ",\n    ".join(arguments) + ",\n)"


def _of_tensor(expression: str, fact: dict[str, Any], on_npu: dict[str, Any], with_values: bool) -> list[str]:
    values, shape, dtype = fact["values"], fact.get("shape"), fact["dtype"]
    if fact.get("storage"):
        return [f"self.assertEqual({expression}, {values})"] * ("untyped" in expression and len(values) <= _MAX_VALUES)
    if shape is None or not all(isinstance(size, int) for size in shape):
        return []
    place = "device_type" if on_npu["device"] == "npu" else f'"{on_npu["device"]}"'
    lines = [f"self.assertEqual({expression}.device.type, {place})"] * (is_of_result(expression) and fact["real"])
    if expression == "result":
        lines += ["self.assertTrue(result.requires_grad)"] * fact["requires_grad"]
    is_inexact = bool(re.search("float|complex", dtype))
    tolerance = _TOLERANCES.get(dtype, "1e-3")
    limits = [f"atol={tolerance}", f"rtol={tolerance}"] * is_inexact
    if values and with_values and "q" not in dtype and len(values) == math.prod(shape) * (1 + ("complex" in dtype)):
        texts = [_number(value) for value in values]
        if "complex" in dtype:
            texts = [f"complex({real}, {imaginary})" for real, imaginary in zip(texts[::2], texts[1::2], strict=True)]
        options = "" if dtype in _USUAL_DTYPES else f", dtype={dtype}"
        if len(values) <= _MAX_VALUES:
            expected = f"torch.tensor({_nested(texts, shape)}{options})"
            return [*lines, _call("self.assertEqual", f"{expression}.cpu()", expected, *limits)]
        expected = f"torch.tensor([{', '.join(texts[:6])}]{options})"
        lines.append(_call("self.assertEqual", f"{expression}.cpu().flatten()[:6]", expected, *limits))
    elif values and with_values and "mean" in fact and "complex" not in dtype and "q" not in dtype:
        lines.append(
            _call(
                "self.assertEqual", f"{expression}.cpu().double().abs().mean().item()", _number(fact["mean"]), *limits
            )
        )
    return [
        *lines,
        f"self.assertEqual({expression}.shape, {tuple(shape)})",
        f"self.assertEqual({expression}.dtype, {dtype})",
    ]


def _number(value: float) -> str:
    if not isinstance(value, float):
        return repr(value)
    return repr(float(f"{value:.5g}")) if math.isfinite(value) else f'float("{value}")'


def _nested(texts: list[str], shape: list[int]) -> str:
    if not shape:
        return texts[0]
    size = len(texts) // shape[0]
    return f"[{', '.join(_nested(texts[n * size : (n + 1) * size], shape[1:]) for n in range(shape[0]))}]"


def expecting_error(specimen: Specimen) -> str:
    """With the first words of the message, as far as both devices agree on them."""
    mine, theirs = specimen.cpu["raised"], specimen.npu["raised"]
    words = re.match(r"[A-Za-z_][\w ,:'`=-]{5,48}\b", mine["text"])
    if words and words[0] in theirs["text"] and not _UNFIT_VALUE.search(words[0]):
        return f'with self.assertRaisesRegex({mine["type"]}, "{words[0].strip()}"):'
    return f"with self.assertRaises({mine['type']}):"
