"""Findings in strings, which count only where they are used as a device, a backend or a variable's name."""

from __future__ import annotations

import ast
import re

from drynpu.ascend import transfer
from drynpu.ascend.porting import npu_variable_for
from drynpu.scan.names import chain_of
from drynpu.scan.walker import DEVICE, Walker

_TENSOR_TYPE = re.compile(r"torch\.cuda\.\w+Tensor")
_NCCL = re.compile(r"(\w+:\w+,)*((cuda|\{\w*\}|):)?nccl(,\w+:\w+)*", re.IGNORECASE)
_TAKES_TEXT = re.compile(r"print|info|debug|warn(ing)?|error|log|write|join|split|replace|(has|get|set)attr|\w*Error")
_NOT_A_DEVICE = re.compile(
    r"(?i)(?!.*dev).*(name|label|key|tag|title|suffix|prefix|mode|impl|text|help|dest|__all__)s?"
)
_LOOKS_UP = ("get", "pop", "endswith")
_OF_A_DEVICE = re.compile(
    r"dev|type|accel|gpu|backend|target|platform|loc|^(str\()?\w{1,3}\b|in \w{1,3}$", re.IGNORECASE
)
_MOST_ENTRIES = 100  # that are looked at beside a string, so that a long table takes linear time
_STAND_FOR_LATER = ("device", "autocast", "GradScaler", *transfer.DEVICE_CLASSES)


class StringChecks(Walker):
    def _on_keyword(self, node: ast.keyword) -> None:
        self._check_variable(node, node.arg or "")
        self._visit(node.value)

    def _on_JoinedStr(self, node: ast.JoinedStr) -> None:
        parts = (str(part.value) if isinstance(part, ast.Constant) else "{}" for part in node.values)
        self._check_text(node, "".join(parts))
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                self._visit(part.value)

    def _on_Constant(self, node: ast.Constant) -> None:
        if isinstance(node.value, str) and len(node.value) < 100:
            self._check_text(node, node.value)

    def _check_text(self, node: ast.expr, text: str) -> None:
        self._check_variable(node, text)
        is_device, is_nccl = DEVICE.fullmatch(text), _NCCL.fullmatch(text)
        if not (is_device or is_nccl or _TENSOR_TYPE.fullmatch(text)):
            return
        user, keyword, listed_in = self._user()
        callee = _callee(user)
        targets = [*getattr(user, "targets", ()), *filter(None, [getattr(user, "target", None)])]
        names = [keyword, *(part for target in targets for part in chain_of(target)[-1:])]
        is_key = isinstance(user, ast.Subscript | ast.Dict) or (callee in _LOOKS_UP and node in _first_argument(user))
        if is_key or _TAKES_TEXT.fullmatch(callee) or any(_NOT_A_DEVICE.fullmatch(name) for name in names):
            return
        is_test = isinstance(user, ast.Compare | ast.MatchValue) or callee == "startswith"
        has_cpu = any(getattr(entry, "value", None) == "cpu" for entry in listed_in)
        if is_nccl:
            self._add(node, "nccl-backend", is_converted=not (is_test and "get_backend" in ast.unparse(user)))
        elif is_test:
            self._check_test(node, user)
        elif has_cpu:
            self._add(node, "cuda-or-cpu", is_converted=True)
        elif not listed_in or text != "cuda" or isinstance(user, ast.Return) or "dev" in str(names).lower():
            is_converted = bool(is_device) and self._converts(user, callee)
            self._add(node, "cuda-device", repr(text.replace("{}", "N")), is_converted)

    def _user(self) -> tuple[ast.AST, str, list[ast.expr]]:
        """What takes the string at hand, under which keyword, and the list that it is an entry of."""
        keyword, child = "", self._parents[-1]
        listed_in: list[ast.expr] = []
        for node in reversed(self._parents[:-1]):
            if isinstance(node, ast.keyword):
                keyword = node.arg or ""
            elif isinstance(node, ast.Dict) and child not in node.keys[:_MOST_ENTRIES]:
                return child, keyword, listed_in
            elif isinstance(node, ast.List | ast.Tuple | ast.Set):
                listed_in = listed_in or node.elts[:_MOST_ENTRIES]
            elif not self._passes_on(node, child):
                return node, keyword, listed_in
            child = node
        return child, keyword, listed_in

    def _passes_on(self, node: ast.AST, child: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            return self._dotted(node.func) == "torch.device" or node.func is child
        is_format = isinstance(node, ast.Attribute) and node.attr == "format"
        return (
            is_format
            or isinstance(node, ast.IfExp | ast.BoolOp)
            or (isinstance(node, ast.BinOp) and node.left is child)
        )

    def _check_test(self, node: ast.expr, test: ast.AST) -> None:
        code = ".type" if isinstance(test, ast.MatchValue) else ast.unparse(test).replace("torch.device(", "dev(")
        if _OF_A_DEVICE.search(re.sub(r"'[^']*'", "''", code)) or "'type'" in code:
            # The transfer leaves a program's own string as it is, so only the test of a real device changes.
            is_real = re.search(r"\.type\b|(?<!args)(?<!self)(?<!opt)(?<!config)\.device\b", code)
            self._add(node, "cuda-test", "a test for a CUDA device", is_converted=not is_real)

    def _converts(self, user: ast.AST, callee: str) -> bool:
        """Only torch's own functions are known to take the string as it is."""
        name = self._dotted(user.func) if isinstance(user, ast.Call) else ""
        is_torchs = re.fullmatch(r"torch\.((fft|linalg|signal\.windows|nested)\.)?[a-z]\w+", name)
        return callee != "cuda" and (
            not is_torchs or name in transfer.converted_functions() or callee in _STAND_FOR_LATER
        )

    def _check_variable(self, node: ast.AST, name: str) -> None:
        own = npu_variable_for(name)
        if not own or own in self._source.code_of(self._scopes[-1]) or self._is_for_cuda_alone():
            return
        if not _TAKES_TEXT.fullmatch(_callee(self._user()[0])):
            self._add(node, "cuda-variable", name)


def _callee(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))


def _first_argument(call: ast.AST) -> list[ast.expr]:
    return call.args[:1] if isinstance(call, ast.Call) else []
