"""Follows values through expressions, to learn which names an assertion is about.

A value keeps telling about the name that made it while it is only looked at: indexed, measured, converted or
compared. Once it is an argument of some other computation, the name was used on the way to something else.
"""

from __future__ import annotations

import ast
import builtins
import re
from collections.abc import Callable, Iterable
from typing import Any

from drynpu.consistency.audit.facts import (
    ASSERTED,
    CALL,
    ITEM,
    MANY,
    MODULE,
    PLAIN,
    TEXT,
    UNKNOWN,
    Span,
)
from drynpu.consistency.audit.values import (
    ANYTHING,
    LITERAL,
    Mention,
    Value,
    compared,
    either,
    item,
    joined,
    many,
    step,
    texts,
)

_BUILTINS = frozenset(dir(builtins))
_NAME_LIKE = re.compile(r"[A-Za-z_][\w.]{0,80}").fullmatch
_ASSERTION = re.compile(r"_*assert|(grad)+check$|raises$|warns$").match
_CHECKER = re.compile(r"_*(check|test|verify|compare|expect|validate|run_?[tT]est|common$)(?![a-z])").match
_NOT_OPERANDS = frozenset(["msg", "message", "atol", "rtol", "delta", "places"])
_COMPARISONS = frozenset(["equal", "allclose", "isclose", "array_equal", "eq", "same"])
_CONVERSIONS = frozenset(
    {"item", "tolist", "numpy", "cpu", "detach", "to", "float", "double", "long", "int", "to_dense", "all", "any"}
    | {"size", "dim", "numel", "stride", "keys", "values", "items", "get", "getvalue", "read", "count", "decode"}
    | {"split", "splitlines", "strip", "startswith", "endswith", "lower", "join", "format"}
)
_SUMMARIES = frozenset(["sum", "mean", "abs", "max", "min", "std", "norm", "clone", "contiguous", "flatten"])
_SAME_TYPE = frozenset(["deepcopy", "copy", "partial", "list", "tuple", "set", "sorted", "reversed", "iter", "subtest"])
_COLLECTORS = frozenset(["append", "add", "extend", "update", "insert"])
_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
}


def span(node: ast.stmt | ast.expr) -> Span:
    return node.lineno, node.end_lineno or node.lineno


def _concatenated(starts: list[str], endings: list[str]) -> list[str]:
    """Those that are short enough to be names."""
    return [start + ending for start in starts for ending in endings if len(start) + len(ending) <= 81][:48]


def callee_name(node: ast.expr) -> str:
    if type(node) is ast.Call:
        node = node.func
    return node.attr if type(node) is ast.Attribute else node.id if type(node) is ast.Name else ""


def variable_of(node: ast.expr) -> str:
    """The variable that an expression is a part of: `a` for `a.b[0]`, and `self.a` for `self.a.b`."""
    member = ""
    while True:
        if type(node) is ast.Attribute:
            member, node = node.attr, node.value
        elif type(node) is ast.Subscript:
            node = node.value
        elif type(node) is ast.Name:
            return f"self.{member}" if node.id == "self" else node.id
        else:
            return ""


class Expressions:
    """Evaluates expressions in one scope at a time. The statements' scanner extends it."""

    def __init__(self, module: str) -> None:
        self.module = MODULE + module
        self.globals: dict[str, Value] = {}
        self.locals: dict[str, Value] = {}
        self.mentions: list[Mention] = []
        self.assertions: list[Span] = []
        self.written: list[str] = []
        self._handlers: dict[type, Callable[[Any], Value]] = {
            ast.Name: self._name,
            ast.Constant: self._constant,
            ast.Attribute: self._attribute,
            ast.Call: self._call,
            ast.Subscript: self._subscript,
            ast.BinOp: self._arithmetic,
            ast.UnaryOp: lambda node: self.value(node.operand),
            ast.Compare: lambda node: Value((PLAIN,), compared(self.values([node.left, *node.comparators]))),
            ast.BoolOp: lambda node: either(self.values(node.values)),
            ast.IfExp: lambda node: either(self.values([node.test, node.body, node.orelse])[1:]),
            ast.Starred: lambda node: item(self.value(node.value)),
            ast.Await: lambda node: self.value(node.value),
            ast.NamedExpr: lambda node: self.bind(node.target, self.value(node.value)),
            ast.Dict: lambda node: many(either(self.values(filter(None, [*node.keys, *node.values])))),
            ast.JoinedStr: self._formatted,
            ast.Lambda: self._lambda,
            **dict.fromkeys([ast.List, ast.Tuple, ast.Set], lambda node: many(either(self.values(node.elts)))),
            **dict.fromkeys([ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp], self._comprehension),
            **dict.fromkeys([ast.Yield, ast.YieldFrom], self._yield),
        }

    def value(self, node: ast.expr) -> Value:
        return self._handlers.get(type(node), self._other)(node)

    def values(self, nodes: Iterable[ast.expr]) -> list[Value]:
        handlers, other = self._handlers, self._other
        return [handlers.get(type(node), other)(node) for node in nodes]

    def bind(self, target: ast.expr, value: Value) -> Value:
        raise NotImplementedError

    def give_back(self, value: Value, yielded: bool = False) -> None:
        raise NotImplementedError

    def mention(self, paths: tuple[str, ...], line: int, hint: str = "") -> tuple[Mention, ...]:
        made = tuple([Mention(path, line, hint) for path in paths if path != PLAIN])
        self.mentions += made
        return made

    def assert_on(self, mentions: Iterable[Mention], where: Span) -> None:
        self.assertions.append(where)
        for mention in mentions:
            if mention.role < ASSERTED:
                mention.role, mention.assertion = ASSERTED, where

    def affect(self, variable: str, mentions: tuple[Mention, ...]) -> None:
        """From here on, looking at the variable tells about these."""
        known = self.locals.get(variable) or self.globals.get(variable) or ANYTHING
        if not variable or (known.name and known.paths == (known.name,)):  # a module, class or function
            return
        changed = Value(known.paths, joined([known.mentions, mentions]))
        changed.name, changed.writes = known.name, known.writes
        self.locals[variable] = changed

    def effect(self, node: ast.Call, result: Value) -> None:
        """A call whose result is dropped is made for what it does to its receiver and arguments."""
        for mention in result.own:
            mention.lasting = True
        if type(node.func) is ast.Attribute:
            receiver = variable_of(node.func.value)
            self.written.append(receiver)
            self.affect(receiver, result.own)
        if result.own:
            for argument in node.args:
                if type(argument) is ast.Name:
                    self.affect(argument.id, result.own)

    def _other(self, node: ast.expr) -> Value:
        inner = self.values([child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)])
        return Value((UNKNOWN,), joined([value.mentions for value in inner]))

    def _constant(self, node: ast.Constant) -> Value:
        text = node.value
        return Value((TEXT + text,)) if type(text) is str and _NAME_LIKE(text) else LITERAL

    def _formatted(self, node: ast.JoinedStr) -> Value:
        parts, results = [], [""]
        for part in node.values:
            if type(part) is ast.FormattedValue:
                parts.append(self.value(part.value))
                endings = texts(parts[-1])
            else:
                endings = [str(getattr(part, "value", ""))]
            results = _concatenated(results, endings)
        paths = tuple([TEXT + text for text in results if _NAME_LIKE(text)])
        return Value(paths or (PLAIN,), joined([part.mentions for part in parts]))

    def _name(self, node: ast.Name) -> Value:
        known = self.locals.get(node.id) or self.globals.get(node.id)
        if known is None:
            if node.id in _BUILTINS:
                return LITERAL
            known = Value((f"{self.module}.{node.id}",))  # from a star import
            known.name = known.paths[0]
        if not known.name or known.name == "@torch":
            return known
        own = self.mention((known.name,), node.lineno)
        result = Value(known.paths, known.mentions + own)
        result.own = own
        return result

    def _attribute(self, node: ast.Attribute) -> Value:
        return self._member(self.value(node.value), node.attr, node.value, node.end_lineno or node.lineno)

    def _member(self, owner: Value, name: str, source: ast.expr, line: int) -> Value:
        paths = step(owner.paths, name)
        own = self.mention(paths, line, callee_name(source))
        inherited = owner.mentions
        if name == "grad":
            inherited = tuple([mention for mention in inherited if not mention.is_scaffolding])
        elif type(source) is ast.Name and source.id == "self":
            inherited = self.locals.get(f"self.{name}", ANYTHING).mentions
        result = Value(paths, inherited + own)
        result.own = own
        return result

    def _implicit(self, owner: Value, method: str, line: int) -> tuple[Mention, ...]:
        """An operator is a call of a special method."""
        known = tuple([path for path in owner.paths if path[0] == MODULE])
        return self.mention(step(known, f"__{method}__"), line) if known else ()

    def _subscript(self, node: ast.Subscript) -> Value:
        owner = self.value(node.value)
        self.value(node.slice)
        paths = owner.paths if type(node.slice) is ast.Slice else step(owner.paths, ITEM)
        return Value(paths, owner.mentions + self._implicit(owner, "getitem", node.lineno))

    def _arithmetic(self, node: ast.BinOp) -> Value:
        left, right = self.value(node.left), self.value(node.right)
        if left.paths[0][0] == MANY:
            return either([left, right])
        if type(node.op) is ast.Add and (starts := texts(left)) and (endings := texts(right)):
            return Value(tuple([TEXT + text for text in _concatenated(starts, endings)]) or (PLAIN,))
        # A difference or a ratio is how tests measure an error.
        kept = compared([left, right]) if type(node.op) in (ast.Sub, ast.Div) else ()
        kept = tuple([mention for mention in kept if not mention.is_scaffolding])
        own = self._implicit(left, _OPERATORS[type(node.op)], node.lineno)
        return Value(right.paths if left.paths[0][0] in (PLAIN, TEXT) else left.paths, kept + own)

    def _comprehension(self, node: ast.ListComp | ast.DictComp) -> Value:
        conditions = []
        for loop in node.generators:
            self.bind(loop.target, item(self.value(loop.iter)))
            conditions += self.values(loop.ifs)
        made = either(self.values([node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]))
        return many(Value(made.paths, joined([made.mentions, *[value.mentions for value in conditions]])))

    def _lambda(self, node: ast.Lambda) -> Value:
        outer, self.locals = self.locals, {**self.locals, **{argument.arg: ANYTHING for argument in node.args.args}}
        result = Value((UNKNOWN,), self.value(node.body).mentions)
        self.locals = outer
        if type(node.body) is ast.Call and callee_name(node.body) in _COLLECTORS:
            result.writes = (variable_of(node.body.func),)
        return result

    def _yield(self, node: ast.Yield | ast.YieldFrom) -> Value:
        if node.value:
            given = self.value(node.value)
            self.give_back(item(given) if type(node) is ast.YieldFrom else given, yielded=True)
        return ANYTHING

    def _call(self, node: ast.Call) -> Value:
        function, name = node.func, callee_name(node)
        receiver = None
        if type(function) is ast.Attribute:
            if name.startswith("assert") and type(function.value) is ast.Name and function.value.id == "self":
                callee = ANYTHING  # by far the most frequent call, and never the API
            else:
                receiver = self.value(function.value)
                callee = self._member(receiver, name, function.value, function.end_lineno or function.lineno)
        else:
            callee = self.value(function)
        arguments = self.values(node.args)
        keywords = {keyword.arg or "": self.value(keyword.value) for keyword in node.keywords}
        given = arguments + [value for key, value in keywords.items() if key not in _NOT_OPERANDS]
        origin = callee.paths[0]

        if _ASSERTION(name) or (name == "run" and "FileCheck" in origin):
            operands = arguments[:2] if name.endswith("Equal") else given
            self.assert_on(compared(operands), span(node))
            return Value((UNKNOWN,), callee.own)
        if callee is LITERAL or name in _SAME_TYPE:
            if (result := self._builtin(name, node, arguments, receiver)) is not None:
                return result
        elif name.endswith("Info") and arguments:
            return self._entry(name, node, arguments[0], keywords)

        is_torchs = origin.startswith("@torch") and not origin.startswith("@torch/testing")
        if not is_torchs:
            self._hand_over(name, node, origin, arguments, keywords)
        self._call_back(node, callee.own, given)

        if name in _COMPARISONS:
            kept = compared([receiver, *arguments] if receiver else arguments)
        elif receiver is None or name in _CONVERSIONS:
            kept = callee.mentions
        elif name in _SUMMARIES:
            kept = tuple([mention for mention in receiver.mentions if not mention.is_scaffolding])
        else:
            kept = tuple([mention for mention in receiver.mentions if mention.lasting])
        if receiver is not None and not is_torchs and arguments:
            if name in _COLLECTORS and receiver.paths[0][0] in (MANY, PLAIN):
                self.affect(variable_of(function), arguments[-1].mentions)
            elif name in _CONVERSIONS:
                kept += arguments[0].mentions
        is_view = receiver is not None and receiver.paths[0][0] == MANY and name in ("values", "keys", "items")
        paths = receiver.paths if receiver and is_view else step(callee.paths, CALL)
        result = Value(many(Value(paths)).paths if is_view and name == "items" else paths, joined([kept, callee.own]))
        result.own = callee.own
        return result

    def _builtin(self, name: str, node: ast.Call, arguments: list[Value], receiver: Value | None) -> Value | None:
        if not arguments:
            return None
        first = arguments[0]
        if name == "getattr" and len(arguments) > 1:
            found = []
            for text in texts(arguments[1]):
                found.append(first)
                for part in filter(None, text.split(".")):
                    found[-1] = self._member(found[-1], part, node.args[0], node.lineno)
            if not found:
                return Value((UNKNOWN,), first.mentions)
            result = Value(either(found).paths, joined([value.mentions for value in found]))
            result.own = joined([value.own for value in found])
            return result
        if name in _SAME_TYPE:
            is_method = receiver is not None and not receiver.paths[0].startswith("~")
            return None if is_method else Value(first.paths, first.mentions)
        if name == "next":
            return item(first)
        if name in ("zip", "enumerate"):
            return many(many(either([item(argument) for argument in arguments])))
        if name == "hasattr":
            return LITERAL
        own = self._implicit(first, name, node.lineno) if name in ("len", "str", "repr") else ()
        # `isinstance(x, Tensor)` tells about x.
        subjects = arguments[:1] if name == "isinstance" and not arguments[-1].own else arguments
        return Value((PLAIN,), compared(subjects) + own)

    def _entry(self, kind: str, node: ast.Call, first: Value, keywords: dict[str, Value]) -> Value:
        """`OpInfo("add")` names an operator with its variants, and `ModuleInfo(nn.Linear)` a class."""
        paths = [mention.path for mention in first.own]
        for name in texts(first) + texts(item(keywords.get("aliases", ANYTHING))):
            paths.append(f"@torch._foreach_{name}" if kind.startswith("Foreach") else f"@torch.{name}")
            if kind.startswith("Foreach"):
                paths.append(f"{paths[-1]}_")
            elif "." not in name:
                paths += [f"@torch.Tensor.{name}", f"@torch.Tensor.{name}_"]
        return Value((UNKNOWN,), self.mention(tuple(paths), node.args[0].lineno, kind))

    def _hand_over(
        self, name: str, node: ast.Call, callee: str, arguments: list[Value], keywords: dict[str, Value]
    ) -> None:
        """A helper may assert on its arguments. Whether it does is looked up when the helper can be found."""
        if _CHECKER(name):
            self.assertions.append(span(node))
        elif callee[0] not in "@~" or callee.startswith("@torch") or self.module.startswith("@torch"):
            return
        places: list[tuple[int | str, Value]] = [*enumerate(arguments), *keywords.items()]
        for place, argument in places:
            for mention in argument.mentions:
                if len(mention.handovers) < 4 and not mention.is_scaffolding:
                    mention.handovers += ((callee, place),)

    def _call_back(self, node: ast.Call, own: tuple[Mention, ...], given: list[Value]) -> None:
        """What a callback records tells about the call that was given the callback."""
        for argument in given:
            for variable in argument.writes:
                self.affect(variable, own)
        for source in node.args:
            if type(source) is ast.Attribute and source.attr in _COLLECTORS:
                self.affect(variable_of(source), own)


def is_checker(name: str) -> bool:
    """Whether a helper's name says that it asserts."""
    return _CHECKER(name) is not None
