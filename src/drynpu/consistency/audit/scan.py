"""Reduces one source file to its facts: what it defines, and what each of its scopes does with each name."""

from __future__ import annotations

import ast
import posixpath
import warnings
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from drynpu.consistency.audit.expressions import Expressions, callee_name, span, variable_of
from drynpu.consistency.audit.facts import (
    ASSERTED,
    CALL,
    ENTER,
    FIXTURE,
    IMPORT,
    MANY,
    MODULE,
    PLAIN,
    RETURNED,
    TABLE,
    TOP_LEVEL,
    UNKNOWN,
    Facts,
    Symbol,
    Use,
    is_test,
    module_id,
)
from drynpu.consistency.audit.values import ANYTHING, LITERAL, Mention, Value, either, item, joined, many, step, texts

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_EXPECTATIONS = ("assert", "raises", "warns")
_COLLECTIONS = frozenset(["list", "set", "tuple", "sequence", "iterable", "iterator", "generator", "dict", "mapping"])
# PyTorch's decorators that run a test over a table, and the argument that gets each entry.
_TABLE_DECORATORS = {"ops": "op", "modules": "module_info", "optims": "optim_info"}


def scan(source: bytes | str, root: str, file: str) -> Facts:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(source)
    return _Scanner(root, file).read(tree)


class _Scanner(Expressions):
    def __init__(self, root: str, file: str) -> None:
        super().__init__(module_id(root, file))
        self.folder = module_id(root, posixpath.join(posixpath.dirname(file), "__init__.py"))
        self.symbols: dict[str, Symbol] = {}
        self.stars: list[str] = []
        self.uses: dict[str, list[Use]] = {}
        self.tests = 0
        self.owner = ""  # the class being read
        self.in_function = False
        self.returned: list[Value] = []
        self.deferred: list[tuple[_Function, str]] = []
        self._statements: dict[type, Callable[[Any], object]] = {
            ast.Expr: self._expression,
            ast.Assign: self._assign,
            ast.AnnAssign: self._annotated,
            ast.AugAssign: self._augmented,
            ast.Return: lambda node: self.give_back(self.value(node.value) if node.value else LITERAL),
            ast.Assert: lambda node: self.assert_on(self.value(node.test).mentions, span(node)),
            ast.If: self._if,
            ast.Import: self._import,
            ast.ImportFrom: self._import_from,
            ast.ClassDef: self._class,
            ast.Nonlocal: lambda node: self.written.extend(node.names),
            **dict.fromkeys([ast.For, ast.AsyncFor], self._for),
            **dict.fromkeys([ast.With, ast.AsyncWith], self._with),
            **dict.fromkeys([ast.FunctionDef, ast.AsyncFunctionDef], self._function),
        }

    def read(self, tree: ast.Module) -> Facts:
        self.block(tree.body)
        self._record(TOP_LEVEL, [mention for mention in self.mentions if mention.role != RETURNED])
        self.in_function = True
        # Bodies come last, because they see every name of the module.
        for node, owner in self.deferred:
            self.owner = owner
            self._scope(node)
        return Facts(self.symbols, self.stars, self.uses, self.tests)

    def block(self, body: list[Any]) -> None:
        for node in body:
            self._statements.get(type(node), self._compound)(node)

    def _compound(self, node: ast.AST) -> None:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                self.value(child)
            else:
                self.block([child])

    def _record(self, scope: str, mentions: list[Mention] | tuple[Mention, ...], role: int | None = None) -> None:
        best: dict[tuple[str, str], Mention] = {}
        for mention in mentions:
            if not mention.path:  # a parameter
                continue
            rival = best.setdefault((mention.path, mention.hint), mention)
            if (mention.role, bool(mention.handovers)) > (rival.role, bool(rival.handovers)):
                best[mention.path, mention.hint] = mention
        assertions = sorted(self.assertions) if role is None and scope != TOP_LEVEL else []
        for mention in best.values():
            assertion = mention.assertion
            if assertion is None and assertions:
                assertion = assertions[min(bisect_left(assertions, (mention.line, 0)), len(assertions) - 1)]
            use = Use(
                mention.path, scope, mention.line, role or mention.role, assertion, mention.handovers, mention.hint
            )
            self.uses.setdefault(mention.name, []).append(use)

    def _qualified(self, name: str) -> str:
        return f"{self.owner}.{name}" if self.owner else name

    def _define(self, name: str, path: str, paths: tuple[str, ...] | None = None) -> None:
        value = Value(paths or (path,))
        value.name = path
        (self.locals if self.in_function or self.owner else self.globals)[name] = value

    # Imports

    def _module_path(self, dotted: str, level: int = 0) -> str:
        parts = dotted.split(".") if dotted else []
        if level:
            base = self.folder.split("/")
            return MODULE + "/".join(base[: max(1, len(base) - level + 1)] + parts)
        if parts[0] == "torch":
            return MODULE + "/".join(parts)
        return f"{IMPORT}{self.folder}|{'/'.join(parts)}"

    def _alias(self, name: str, path: str, line: int) -> None:
        self._define(name, path)
        if not self.in_function:
            self.symbols[self._qualified(name)] = Symbol("alias", (path,), line)
            if not path.endswith(name):  # other files may use it by the new name
                self._record(self._qualified(name), [Mention(path, line)], RETURNED)

    def _import(self, node: ast.Import) -> None:
        for alias in node.names:
            first = alias.name.partition(".")[0]
            self._alias(alias.asname or first, self._module_path(alias.name if alias.asname else first), node.lineno)

    def _import_from(self, node: ast.ImportFrom) -> None:
        module = self._module_path(node.module or "", node.level)
        for alias in node.names:
            if alias.name == "*":
                self.stars.append(module)
            else:
                self._alias(alias.asname or alias.name, f"{module}.{alias.name}", node.lineno)

    # Assignments

    def bind(self, target: ast.expr, value: Value) -> Value:
        if type(target) is ast.Name:
            self.locals[target.id] = held = Value(value.paths, value.mentions)
            held.writes = value.writes
        elif isinstance(target, ast.Tuple | ast.List):
            for part in target.elts:
                self.bind(part, item(value))
        elif type(target) is ast.Starred:
            self.bind(target.value, value)
        else:
            variable = variable_of(target)
            self.written.append(variable)
            self.affect(variable, value.mentions + self.value(target).own)
            if type(target) is ast.Attribute and self.owner and variable == f"self.{target.attr}":
                self._hold(self._qualified(target.attr), value, target.lineno)
        return value

    def _hold(self, name: str, value: Value, line: int, kind: str = "value") -> None:
        """A variable of a module, class or instance. It is a scope too: whoever reads it gets what it holds."""
        known = self.symbols.get(name)
        if known is None or (known.kind == "value" and known.paths[0] in (PLAIN, UNKNOWN)):
            self.symbols[name] = Symbol(kind, value.paths, line)
        self._record(name, value.mentions, RETURNED)

    def _store(self, target: ast.expr, value: Value, is_alias: bool = False) -> None:
        if self.in_function or type(target) is not ast.Name:
            self.bind(target, value)
            return
        name = self._qualified(target.id)
        if value.paths == (PLAIN,) and name in self.symbols:  # the fallback of a failed import
            return
        self.locals.pop(target.id, None)
        self._hold(name, value, target.lineno, "alias" if is_alias and value.own else "value")
        self._define(target.id, f"{self.module}.{name}", value.paths)
        for mention in value.mentions:
            mention.role = max(mention.role, RETURNED)

    def _assign(self, node: ast.Assign) -> None:
        first, source = node.targets[0], node.value
        if type(first) is ast.Tuple and type(source) is ast.Tuple and len(first.elts) == len(source.elts):
            for target, value in zip(first.elts, self.values(source.elts), strict=True):
                self._store(target, value)
            return
        value = self.value(source)
        if not self.in_function and isinstance(source, ast.List | ast.Tuple) and len(value.mentions) >= 400:
            # A long table, such as op_db, is kept whole.
            entries = self.values(source.elts)
            value = Value(value.paths, tuple({mention: None for entry in entries for mention in entry.mentions}))
        for target in node.targets:
            self._store(target, value, isinstance(source, ast.Name | ast.Attribute))

    def _annotated(self, node: ast.AnnAssign) -> None:
        if node.value and not self.in_function and isinstance(node.value, ast.List | ast.Tuple):
            self._assign(ast.Assign([node.target], node.value))
            return
        value = self.value(node.value) if node.value else ANYTHING
        declared = self._type(node.annotation)
        self._store(node.target, Value(value.paths if declared == (UNKNOWN,) else declared, value.mentions))

    def _augmented(self, node: ast.AugAssign) -> None:
        added = self.value(node.value)
        variable = variable_of(node.target)
        if not self.in_function and type(node.target) is ast.Name:
            self._hold(self._qualified(variable), added, node.lineno)
        elif type(node.target) is not ast.Name:
            self.written.append(variable)
        self.affect(variable, added.mentions)

    def _type(self, node: ast.expr | None) -> tuple[str, ...]:
        """The paths of the values that an annotation allows."""
        if type(node) is ast.Constant and type(node.value) is str:
            try:
                return self._type(ast.parse(node.value.strip(), mode="eval").body)
            except (SyntaxError, ValueError):
                return (UNKNOWN,)
        if type(node) is ast.Constant:
            return (PLAIN,)
        if type(node) is ast.BinOp:
            return self._type(node.left) + self._type(node.right)
        if type(node) is ast.Subscript:
            kind = callee_name(node.value).lower()
            parts = node.slice.elts if type(node.slice) is ast.Tuple else [node.slice]
            inner = tuple([path for part in parts for path in self._type(part)]) or (UNKNOWN,)
            if kind in _COLLECTIONS:
                return tuple([MANY + path for path in inner])
            if kind == "type":
                return tuple([path.removesuffix(f".{CALL}") for path in inner])
            return inner if kind in ("optional", "union", "final", "classvar") else self._type(node.value)
        if not isinstance(node, ast.Name | ast.Attribute) or callee_name(node) in ("Any", "object", "Callable"):
            return (UNKNOWN,)
        if callee_name(node) in ("Self", "T", "_T"):
            return (f"{self.module}.{self.owner}.{CALL}" if self.owner else UNKNOWN,)
        outer, self.mentions = self.mentions, []  # an annotation uses nothing
        paths = step(self.value(node).paths, CALL)
        self.mentions = outer
        return paths

    # Control flow

    def _expression(self, node: ast.Expr) -> None:
        count = len(self.assertions)
        result = self.value(node.value)
        if type(node.value) is ast.Call and len(self.assertions) == count:
            self.effect(node.value, result)

    def _if(self, node: ast.If) -> None:
        condition, first = self.value(node.test), node.body[0]
        failure = first.exc if type(first) is ast.Raise else first.value if type(first) is ast.Expr else None
        if failure is not None and callee_name(failure) in ("fail", "AssertionError"):
            self.assert_on(condition.mentions, span(node.test))
        self.block(node.body)
        self.block(node.orelse)

    def _for(self, node: ast.For) -> None:
        self.bind(node.target, item(self.value(node.iter)))
        self.block(node.body)
        self.block(node.orelse)

    def _with(self, node: ast.With) -> None:
        expectation = None
        managers: list[Mention] = []
        for entry in node.items:
            manager = self.value(entry.context_expr)
            if callee_name(entry.context_expr).startswith(_EXPECTATIONS):
                expectation = span(entry.context_expr)
            else:
                managers += manager.own
            if entry.optional_vars:
                self.bind(entry.optional_vars, Value(step(manager.paths, ENTER), manager.mentions))
        self.block(node.body[:-1])
        last, start = node.body[-1], len(self.mentions)
        if expectation is None:
            self.block([last])
            return
        # It is the block's last statement that is expected to raise.
        if isinstance(last, ast.Expr | ast.Assign):
            result = self.value(last.value)
            subjects = list(result.own or result.mentions)
            if type(last) is ast.Assign:
                subjects += [mention for target in last.targets for mention in self.value(target).own]
                self.bind(last.targets[0], result)
            if not result.own:
                subjects += [mention for mention in self.mentions[start:] if not mention.is_scaffolding]
        else:
            self.block([last])
            subjects = [mention for mention in self.mentions[start:] if not mention.is_scaffolding]
        self.assert_on(subjects + managers, (expectation[0], min(span(last)[1], expectation[0] + 8)))

    # Definitions

    def give_back(self, value: Value, yielded: bool = False) -> None:
        self.returned.append(many(value) if yielded else value)

    def _class(self, node: ast.ClassDef) -> None:
        bases = self.values([base.value if type(base) is ast.Subscript else base for base in node.bases])
        self.values(node.decorator_list)
        name = f"{node.name}:{node.lineno}" if self.in_function else self._qualified(node.name)
        self.symbols[name] = Symbol("class", tuple([base.paths[0] for base in bases]), node.lineno)
        inherited = joined([base.own for base in bases])
        outer = self.owner, self.locals
        self.owner, self.locals = name, dict(self.locals)
        self.block(node.body)
        members = self.locals
        self.owner, self.locals = outer
        if self.in_function:
            computed = [members[method].mentions for method in ("forward", "__call__") if method in members]
            self.locals[node.name] = Value((f"{self.module}.{name}",), joined([inherited, *computed]))
        else:
            self._define(node.name, f"{self.module}.{name}")
            self._record(name, inherited, RETURNED)

    def _function(self, node: _Function) -> None:
        name = self._qualified(node.name)
        if not self.in_function:
            if not any(callee_name(decorator) in ("setter", "deleter") for decorator in node.decorator_list):
                self.symbols.setdefault(name, Symbol("function", (UNKNOWN,), node.lineno))
                self.deferred.append((node, self.owner))
            self._define(node.name, f"{self.module}.{name}")
            return
        # An inner function is part of its scope, and its name stands for what it returns.
        if ":" in self.owner:
            self.symbols.setdefault(name, Symbol("function", (UNKNOWN,), node.lineno))
        outer = self.locals, self.returned, self.written
        self.locals, self.returned, self.written = dict(self.locals), [], []
        decorators = self.values(node.decorator_list)
        self._parameters(node)
        self.block(node.body)
        result = Value((UNKNOWN,), joined([value.mentions for value in self.returned] + [d.own for d in decorators]))
        result.writes = tuple({variable for variable in self.written if variable in outer[0]})
        self.locals, self.returned, self.written = outer
        self.locals[node.name] = result

    def _parameters(self, node: _Function) -> list[str]:
        """Binds them, and returns those that a caller gives."""
        arguments = node.args
        listed = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]
        defaults = dict(zip(reversed(arguments.args), reversed(arguments.defaults), strict=False))
        for argument in filter(None, [*listed, arguments.vararg, arguments.kwarg]):
            default = self.value(defaults[argument]) if argument in defaults else ANYTHING
            self.locals[argument.arg] = Value(self._type(argument.annotation), default.mentions)
        names = [argument.arg for argument in listed]
        if self.owner and names and names[0] in ("self", "cls"):
            own = f"{self.module}.{self.owner}"
            self.locals[names[0]] = Value((own if names[0] == "cls" else f"{own}.{CALL}",))
            return names[1:]
        return names

    def _parametrise(self, decorator: ast.expr) -> list[str]:
        """Binds the arguments that a decorator supplies, and returns their names."""
        kind = callee_name(decorator)
        if type(decorator) is not ast.Call or not decorator.args:
            self.value(decorator)
        elif kind == "parametrize" and len(decorator.args) > 1:
            listed, rows = decorator.args[:2]
            text = listed.value if type(listed) is ast.Constant else ",".join(texts(item(self.value(listed))))
            names = str(text).replace(",", " ").split()
            row = item(self.value(rows))
            for position, name in enumerate(names):
                self.locals[name] = row if len(names) == 1 else self._column(rows, position) or item(row)
            return names
        elif kind in _TABLE_DECORATORS:
            table = self.value(decorator.args[0])
            for mention in table.own:
                mention.role = TABLE
            self.locals[_TABLE_DECORATORS[kind]] = Value((UNKNOWN,), table.mentions)
            return [_TABLE_DECORATORS[kind]]
        else:
            self.value(decorator)
        return []

    def _column(self, rows: ast.expr, position: int) -> Value | None:
        cells = [getattr(row, "elts", ())[position : position + 1] for row in getattr(rows, "elts", ())]
        return either(self.values([cell[0] for cell in cells])) if cells and all(cells) else None

    def _scope(self, node: _Function) -> None:
        name = self._qualified(node.name)
        self.locals, self.mentions, self.assertions, self.returned, self.written = {}, [], [], [], []
        given = self._parameters(node)
        supplied = [name for decorator in node.decorator_list for name in self._parametrise(decorator)]
        decorators = [callee_name(decorator) for decorator in node.decorator_list]
        parameters = {}
        for parameter in given:
            if parameter in supplied:
                continue
            known = self.locals[parameter]
            if is_test(name) or "fixture" in decorators:
                fixture = f"{FIXTURE}{self.module[1:]}|{parameter}"
                paths = (f"{fixture}.{CALL}.{ENTER}",) if known.paths == (UNKNOWN,) else known.paths
                self.locals[parameter] = Value(paths, self.mention((fixture,), node.lineno))
            else:
                parameters[parameter] = Mention("", node.lineno)
                parameters[parameter].lasting = True
                self.locals[parameter] = Value(known.paths, (*known.mentions, parameters[parameter]))
        self.block(node.body)

        returned = either(self.returned) if self.returned else ANYTHING
        for mention in returned.mentions:
            mention.role = max(mention.role, RETURNED)
        declared = self._type(node.returns)
        if self.symbols[name].line == node.lineno or self.symbols[name].paths == (UNKNOWN,):
            self.symbols[name] = Symbol(
                "value" if any(decorator.endswith("property") for decorator in decorators) else "function",
                returned.paths[:8] if declared == (UNKNOWN,) else declared,
                node.lineno,
                tuple([(k, m.assertion if m.role == ASSERTED else None, m.handovers) for k, m in parameters.items()]),
            )
        self.tests += is_test(name)
        self._record(name, self.mentions)
