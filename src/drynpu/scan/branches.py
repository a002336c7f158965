"""Which branches an NPU would not take, because it has one of its own beside them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from drynpu.scan.source import Source


class Branch(NamedTuple):
    test: ast.AST | None
    body: Sequence[ast.AST]


def branches_of(node: ast.If | ast.IfExp | ast.Match) -> list[Branch]:
    if isinstance(node, ast.Match):
        return [Branch(case.pattern, [*filter(None, [case.guard]), *case.body]) for case in node.cases]
    branches: list[Branch] = []
    rest: Sequence[ast.AST] = [node]
    while len(rest) == 1 and isinstance(link := rest[0], ast.If | ast.IfExp):
        body, rest = (part if isinstance(part, list) else [part] for part in (link.body, link.orelse))
        branches.append(Branch(link.test, body))
    return [*branches, Branch(None, rest)] if rest else branches


def is_negated(test: ast.AST | None) -> bool:
    if isinstance(test, ast.BoolOp):
        return isinstance(test.op, ast.And) and any(map(is_negated, test.values))
    if isinstance(test, ast.Compare):
        return isinstance(test.ops[0], ast.NotEq | ast.NotIn)
    return isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not)


def required_by(leaving: ast.expr) -> list[ast.expr]:
    """What holds for the code after `if leaving: return`."""
    parts = leaving.values if isinstance(leaving, ast.BoolOp) and isinstance(leaving.op, ast.Or) else [leaving]
    return [part.operand for part in parts if isinstance(part, ast.UnaryOp) and isinstance(part.op, ast.Not)]


def own_branches(branches: list[Branch], source: Source, names_cuda: Callable[[ast.AST], bool]) -> list[Branch] | None:
    """The NPU's. None if it has been given no thought here, so that any of them may be meant for it."""
    asking = [branch for branch in branches if branch.test and source.names_the_npu(branch.test)]
    if asking:
        return [branch for branch in asking if not _excludes_npu(branch.test, source)]
    # As in `"cuda" if torch.cuda.is_available() else "npu"`.
    last = branches[-1]
    if last.test or not source.names_the_npu(*last.body):
        return None
    parts = (part for branch in branches[:-1] for part in (branch.test, *branch.body) if isinstance(part, ast.expr))
    return [last] if any(map(names_cuda, parts)) else None


def _excludes_npu(test: ast.AST | None, source: Source) -> bool:
    parts = test.values if isinstance(test, ast.BoolOp) else [test]
    return all(is_negated(part) for part in parts if part and source.names_the_npu(part))


def in_groups(body: Sequence[ast.AST], source: Source) -> Iterator[list[ast.AST]]:
    """A block's statements, with a row of `if`s as one, up to where the NPU has left it."""
    index = 0
    while index < len(body):
        end = index + 1
        while end < len(body) and _is_plain_if(body[index]) and _is_plain_if(body[end]):
            end += 1
        group, index = list(body[index:end]), end
        yield group
        for node in group:
            leaves = isinstance(node, ast.If) and isinstance(node.body[-1], ast.Return | ast.Continue | ast.Break)
            if leaves and isinstance(node, ast.If) and source.names_the_npu(node.test) and not is_negated(node.test):
                return


def _is_plain_if(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and not node.orelse
