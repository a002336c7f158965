"""A file's tree, and which of its lines are worth a look: walking the whole would cost several times the parsing."""

from __future__ import annotations

import ast
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property

from drynpu.ascend.porting import CUDA_PACKAGES

# A line without one of these, in lower case, or an alias of one, holds no finding; unless it imports a package.
_CLUES = ("cud", "cublas", "nccl", "torch_npu", ".npu", "parallel(", "autocast_", ".major", ".minor")
_PACKAGE = re.compile("|".join(map(re.escape, CUDA_PACKAGES)))
_NPU = re.compile(r"(?<![a-z])(npu|hccl|ascend)(?![a-z])", re.IGNORECASE)


class Source:
    def __init__(self, text: str) -> None:
        self.tree = ast.parse(text)
        self.lines = text.split("\n")
        self._lowered = text.lower()
        self._words: set[str] = set()
        self._code: dict[ast.AST, str] = {}
        self._with_clues = [line for line in self._lines_with(["import "]) if _PACKAGE.search(self.lines[line - 1])]
        self.look_for(_CLUES)

    @cached_property
    def _with_npu(self) -> list[int]:
        named = (line for line in self._lines_with(["npu", "hccl", "ascend"]) if _NPU.search(self.lines[line - 1]))
        return sorted({*named, *self._lines_with(["accelerator"])})

    def look_for(self, words: Iterable[str]) -> None:
        if new := {word.lower() for word in words} - self._words:
            self._words |= new
            self._with_clues = sorted({*self._with_clues, *self._lines_with(new)})

    def _lines_with(self, words: Iterable[str]) -> Iterator[int]:
        text = self._lowered
        for word in words:
            line, start = 1, 0
            while (found := text.find(word, start)) >= 0:
                line += text.count("\n", start, found)
                yield line
                line, start = line + 1, text.find("\n", found) + 1 or len(text)

    def has_clue(self, node: ast.AST) -> bool:
        return _spans(node, self._with_clues)

    def names_the_npu(self, *nodes: ast.AST) -> bool:
        """In code, not in a comment or a sentence. `torch.accelerator` counts, since it takes in the NPU."""
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if _spans(node, self._with_npu):
                word = next((getattr(node, name) for name in ("id", "attr", "name", "value") if hasattr(node, name)), 0)
                if isinstance(word, str) and " " not in word and _NPU.search(word):
                    return True
                if (
                    isinstance(node, ast.Attribute)
                    and word == "accelerator"
                    and getattr(node.value, "id", 0) == "torch"
                ):
                    return True
                pending += ast.iter_child_nodes(node)
        return False

    def code_of(self, scope: ast.AST) -> str:
        """Of a function or the module, without its comments."""
        if scope not in self._code:
            first, last = _span(scope) or (1, len(self.lines))
            self._code[scope] = "\n".join(line.partition("#")[0] for line in self.lines[first - 1 : last])
        return self._code[scope]


def _span(node: ast.AST) -> tuple[int, int] | None:
    if not hasattr(node, "lineno"):
        return None
    decorators = getattr(node, "decorator_list", None)
    return decorators[0].lineno if decorators else node.lineno, node.end_lineno  # type: ignore[attr-defined]


def _spans(node: ast.AST, lines: list[int]) -> bool:
    if not (span := _span(node)):
        return True
    index = bisect_left(lines, span[0])
    return index < len(lines) and lines[index] <= span[1]
