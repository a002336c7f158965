"""What the scanner knows of an expression: where its value came from, and which names it tells about."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import cache

from drynpu.consistency.audit.facts import ITEM, MANY, PLAIN, TEXT, UNKNOWN, USED, Handover, Span, last_step

# These bound the work per expression, so that a file costs no more than its length.
_MAX_PATHS, _MAX_MENTIONS, _MAX_PATH_LENGTH = 48, 400, 240

# What tests build their inputs and expected values from.
_SCAFFOLDING = re.compile(
    r"(as_|make_)?tensor|(ones|zeros|empty|full|rand|randn|randint)(_like)?|arange|linspace|eye|randperm|from_numpy"
    r"|(Float|Double|Long|Int|Byte|Bool|Half)?Tensor|Size|device|clone|requires_grad_|to|manual_seed"
    r"|b?float\d*|u?int\d*|double|half|long|bool|complex\d+"
)


@cache
def is_scaffolding(name: str) -> bool:
    return _SCAFFOLDING.fullmatch(name) is not None


class Mention:
    """One place where a name is written."""

    __slots__ = ("assertion", "handovers", "hint", "lasting", "line", "name", "path", "role")

    def __init__(self, path: str, line: int, hint: str = "") -> None:
        self.path = path
        self.name = last_step(path)
        self.line = line
        self.hint = hint
        self.role = USED
        self.assertion: Span | None = None
        self.handovers: tuple[Handover, ...] = ()
        # Whatever an object's methods return tells about its class, and about the calls that changed it.
        self.lasting = self.name[:1].isupper() and not self.name.endswith("Tensor")

    @property
    def is_scaffolding(self) -> bool:
        return is_scaffolding(self.name)


class Value:
    __slots__ = ("mentions", "name", "own", "paths", "writes")

    def __init__(self, paths: tuple[str, ...], mentions: tuple[Mention, ...] = ()) -> None:
        self.paths = paths
        self.mentions = mentions  # an assertion on this value is an assertion on these
        self.own: tuple[Mention, ...] = ()  # those of the outermost name
        self.name = ""  # for a binding: the path that writing its name mentions
        self.writes: tuple[str, ...] = ()  # for a callback: the outer variables that it changes


ANYTHING = Value((UNKNOWN,))
LITERAL = Value((PLAIN,))


def step(paths: tuple[str, ...], name: str) -> tuple[str, ...]:
    if len(paths) == 1:
        return (_step(paths[0], name),)
    return tuple(dict.fromkeys([_step(path, name) for path in paths]))


def _step(path: str, name: str) -> str:
    root = path[0]
    if root == MANY:
        return path[1:] if name == ITEM else PLAIN
    if root in (PLAIN, TEXT):
        return UNKNOWN if name == ITEM else PLAIN
    if root == UNKNOWN or len(path) > _MAX_PATH_LENGTH:
        return f"{UNKNOWN}.{name}" if name.isidentifier() else UNKNOWN
    return f"{path}.{name}"


def joined(groups: Iterable[tuple[Mention, ...]]) -> tuple[Mention, ...]:
    found: dict[Mention, None] = {}
    for group in groups:
        if group:
            found.update(dict.fromkeys(group))
    return tuple(found)[-_MAX_MENTIONS:]


def either(values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    paths = dict.fromkeys([path for value in values for path in value.paths])
    return Value(tuple(paths)[:_MAX_PATHS] or (UNKNOWN,), joined([value.mentions for value in values]))


def many(value: Value) -> Value:
    return Value(tuple([MANY + path[: _MAX_PATH_LENGTH * 2] for path in value.paths]), value.mentions)


def item(value: Value) -> Value:
    return Value(step(value.paths, ITEM), value.mentions)


def compared(operands: Sequence[Value]) -> tuple[Mention, ...]:
    """What a comparison is about: `f(x) == torch.ones(2)` tells about `f`, and not about `ones`."""
    subjects = [tuple([m for m in operand.mentions if not m.is_scaffolding]) for operand in operands]
    kept = []
    count = sum(map(bool, subjects))
    for operand, own in zip(operands, subjects, strict=True):
        kept.append(own if count > bool(own) else operand.mentions)
    return joined(kept)


def texts(value: Value) -> list[str]:
    return [path[1:] for path in value.paths if path[0] == TEXT]
