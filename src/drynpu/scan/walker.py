"""Walks the parts of a file that an NPU may run, and knows what their names stand for."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from drynpu.ascend.names import vendor_exports
from drynpu.scan.branches import Branch, branches_of, in_groups, is_negated, own_branches, required_by
from drynpu.scan.names import OF_INTEREST, Bindings, Project, Scope, chain_of
from drynpu.scan.source import Source

DEVICE = re.compile(r"cuda(:(\d*|%[sdi]|\{\w*\}))?")
_ABOUT_CUDA = re.compile(r"cuda|requires?_\w*cuda\w*")  # a class's own .cuda() is found where it is called
_MOST_CONDITIONS = 100  # so that a long block takes linear time


class Walker:
    """Subclasses add `_on_NODE` methods. Each check says whether `transfer_to_npu` would see to what it found."""

    def __init__(self, source: Source, project: Project, file: str, after_transfer: bool) -> None:
        self._source, self._project, self._file, self._after_transfer = source, project, file, after_transfer
        self._found: dict[tuple[int, str], str] = {}
        self._parents: list[ast.AST] = []
        self._scopes: list[Scope] = []
        self._bindings: Bindings | None = None
        self._conditions: list[ast.AST] = []  # the tests that have led here
        self._caught: list[str] = []  # the exceptions of the `try`s around here
        self._transfer_line = 0

    def check(self) -> list[tuple[int, str, str]]:
        """Lines, rules and details."""
        self._source.look_for(self._project.passed_on)
        self._visit(self._source.tree)
        choices = {line for line, rule in self._found if rule == "cuda-or-cpu"}
        is_part = {(line, rule) for line in choices for rule in ("cuda-api", "cuda-device", "cuda-test")}
        return [(*key, detail) for key, detail in self._found.items() if key not in is_part]

    def _add(self, node: Any, rule: str, detail: str = "", is_converted: bool = False) -> None:
        if not (is_converted and self._after_transfer):
            self._found.setdefault(((isinstance(node, ast.Attribute) and node.end_lineno) or node.lineno, rule), detail)

    def _visit(self, node: ast.AST) -> None:
        if not self._source.has_clue(node):
            return
        self._parents.append(node)
        getattr(self, f"_on_{type(node).__name__}", self._visit_children)(node)
        self._parents.pop()

    def _visit_children(self, node: ast.AST) -> None:
        for name, value in ast.iter_fields(node):
            if isinstance(value, list):
                self._visit_all([item for item in value if isinstance(item, ast.AST)])
            elif isinstance(value, ast.AST) and name not in ("annotation", "returns"):
                self._visit(value)

    def _visit_all(self, nodes: Sequence[ast.AST]) -> None:
        if any(map(self._source.has_clue, nodes)):
            with _added(self._conditions, []):
                self._visit_block(nodes)

    def _visit_block(self, nodes: Sequence[ast.AST]) -> None:
        for group in in_groups(nodes, self._source):
            # In a row of `if`s, one for the NPU stands beside those for CUDA.
            tests = [node.test for node in group if isinstance(node, ast.If) and len(group) > 1]
            has_own = any(self._source.names_the_npu(test) and not self._names_cuda(test) for test in tests)
            for node in group:
                if not (has_own and isinstance(node, ast.If) and self._names_cuda(node.test)):
                    self._visit(node)
                if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Return | ast.Raise):
                    for test in required_by(node.test):
                        self._note_condition(test)

    def _note_condition(self, test: ast.AST) -> None:
        """Until the end of the block at hand."""
        if self._source.has_clue(test) and len(self._conditions) < _MOST_CONDITIONS:
            self._conditions.append(test)

    def _names_cuda(self, node: ast.AST) -> bool:
        return "cuda" in ast.unparse(node).lower() or any(
            self._dotted(part).startswith("torch.cuda") for part in ast.walk(node)
        )

    def _enter_scope(self, node: Scope) -> None:
        if _ABOUT_CUDA.fullmatch(getattr(node, "name", "")):
            return
        outer, self._bindings = self._bindings, Bindings(node, self._bindings)
        self._source.look_for(
            name
            for name, (target, _, _) in self._bindings.names.items()
            if target.startswith(OF_INTEREST) or target.endswith(("DataParallel", "autocast_enabled"))
        )
        self._source.look_for(name for star in self._bindings.stars for name in _exports(star))
        self._scopes.append(node)
        self._visit_children(node)
        self._scopes.pop()
        self._bindings = outer

    _on_Module = _on_FunctionDef = _on_AsyncFunctionDef = _on_Lambda = _enter_scope

    def _on_Try(self, node: ast.Try) -> None:
        with _added(self._caught, [ast.unparse(part.type) if part.type else "Exception" for part in node.handlers]):
            self._visit_all(node.body)
        self._visit_all([*node.handlers, *node.orelse, *node.finalbody])

    def _is_caught(self, *exceptions: str) -> bool:
        return any(name in caught for caught in self._caught for name in (*exceptions, "Exception"))

    def _is_for_cuda_alone(self) -> bool:
        """In a branch that an NPU does not take. The transfer makes most such tests true."""
        tests = (test for test in self._conditions if not is_negated(test) and not self._source.names_the_npu(test))
        return not self._after_transfer and any(map(self._names_cuda, tests))

    def _on_Expr(self, node: ast.Expr) -> None:
        if not isinstance(node.value, ast.Constant):  # a docstring
            self._visit(node.value)

    def _on_choice(self, node: ast.If | ast.IfExp | ast.Match) -> None:
        branches = branches_of(node)
        own = own_branches(branches, self._source, self._names_cuda)
        if own is None and self._is_cuda_or_cpu(branches):
            self._add(branches[0].test, "cuda-or-cpu", is_converted=True)
        if isinstance(node, ast.Match):
            self._visit(node.subject)
        for branch in branches if own is None else own:
            if branch.test and own is None:
                self._visit(branch.test)
            with _added(self._conditions, [branch.test] if branch.test else []):
                self._visit_all(branch.body)

    _on_If = _on_IfExp = _on_Match = _on_choice

    def _is_cuda_or_cpu(self, branches: list[Branch]) -> bool:
        values = [branch.body[0] for branch in branches if len(branch.body) == 1]
        texts = [
            part.value
            for value in values
            if not isinstance(value, ast.Expr) and not hasattr(value, "body")
            for part in ast.walk(value)
            if isinstance(part, ast.Constant) and isinstance(part.value, str)
        ]
        return len(values) > 1 and "cpu" in texts and any(map(DEVICE.fullmatch, texts))

    def _on_BoolOp(self, node: ast.BoolOp) -> None:
        if not self._source.names_the_npu(node):
            with _added(self._conditions, []):
                for value in node.values:
                    self._visit(value)
                    if isinstance(node.op, ast.And):
                        self._note_condition(value)

    def _on_collection(self, node: ast.List | ast.Tuple | ast.Set | ast.Dict) -> None:
        entries = [key for key in node.keys if key] if isinstance(node, ast.Dict) else node.elts
        # A table may get its entry for the NPU later.
        names = [name for target in getattr(self._parents[-2], "targets", ()) for name in chain_of(target)[-1:]]
        code = self._source.code_of(self._scopes[0]) if names else ""
        if not (self._source.names_the_npu(*entries) or any(f'{name}["npu"]' in code for name in names)):
            self._visit_children(node)

    _on_List = _on_Tuple = _on_Set = _on_Dict = _on_collection

    def _dotted(self, node: ast.AST) -> str:
        assert self._bindings
        if not (names := chain_of(node)):
            return ""
        if dotted := self._bindings.dotted(node):
            return self._project.resolve(dotted, self._file)
        scope: Bindings | None = self._bindings
        while scope and not self._bindings.find(names[0]):
            for star in scope.stars:
                dotted = ".".join([star.removesuffix("."), *names])
                if names[0] in _exports(star):
                    return dotted
                if (resolved := self._project.resolve(dotted, self._file)) != dotted:
                    return resolved
            scope = scope.outer
        return ""


@cache
def _exports(module: str) -> list[str]:
    return vendor_exports(module.replace("torch.cuda", "torch_npu.npu")) if module.startswith("torch.cuda") else []


@contextmanager
def _added(stack: list[Any], items: Sequence[Any]) -> Iterator[None]:
    size = len(stack)
    stack += items
    yield
    del stack[size:]
