"""Follows an API to the tests that reach it: by name, through helpers and tables, or through torch's own code."""

from __future__ import annotations

import posixpath
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from drynpu.consistency.audit.expressions import is_checker
from drynpu.consistency.audit.facts import (
    ASSERTED,
    RETURNED,
    SUITE,
    TABLE,
    TOP_LEVEL,
    Handover,
    Span,
    Use,
    is_test,
    last_step,
    module_id,
)
from drynpu.consistency.audit.index import Index, Progress
from drynpu.consistency.audit.library import Library
from drynpu.consistency.audit.matching import Match, Target, spells, words
from drynpu.consistency.audit.resolve import MAX_STEPS, Resolver, Thing, TooIntricate
from drynpu.errors import DrynpuError

_LARGE_SUITE = 100  # files
_MAX_HELPER_DEPTH, _MAX_HELPERS = 5, 150
_MAX_CALL_DEPTH, _MAX_CALLERS, _MAX_CALLER_BYTES = 5, 40, 1_500_000
_FILLER_WORDS = frozenset(["register", "get", "set", "create", "module"])
_FIXTURES = frozenset(["setUp", "setUpClass", "setUpModule", "tearDown", "setup_method", "setup_class", TOP_LEVEL])
_RUN_BY_THEIR_CLASS = re.compile(r"forward|backward|setup_context|__(?!reduce|deepcopy|[gs]etstate|repr)\w+__")


@dataclass(frozen=True)
class Evidence:
    file: str
    line: int
    test: str  # its qualified name; empty for code that runs before the tests
    direct: bool
    how: str  # assertion, name, table, use or torch; after a run, also fault
    assertion_at: tuple[str, Span] | None = None  # a file and lines
    via: tuple[str, ...] = ()  # the helpers or torch functions between the test and the API
    certain: bool = True
    traced: str | None = None  # confirmed, asserted, not asserted, not reached, not run or not observable


@dataclass
class Coverage:
    evidence: list[Evidence] = field(default_factory=list)  # the strongest first, one for each test
    candidates: list[Evidence] = field(default_factory=list)  # the same name on a receiver of unknown class

    @property
    def direct(self) -> list[Evidence]:
        return [evidence for evidence in self.evidence if evidence.direct]

    @property
    def level(self) -> str:
        return "direct" if self.direct else "indirect" if self.evidence else "none"


@dataclass(frozen=True)
class _Trail:
    """How far the search has come from the API."""

    via: tuple[str, ...] = ()
    flows: bool = True  # the API's result is what the helper gives its caller
    assertion_at: tuple[str, Span] | None = None  # a helper has asserted on it already
    certain: bool = True


def _is_named_after(scope: str, name: str) -> bool:
    telling = [word for word in words(name) if word not in _FILLER_WORDS]
    wanted = telling if len(telling) > 1 else words(name)
    owner, _, test = scope.rpartition(".")
    title = words(test)[1:]
    return bool(wanted) and (set(wanted) <= set(title) or spells(title, name) or words(owner)[1:] == words(name))


class Suite:
    """A folder of tests, indexed."""

    def __init__(self, folder: Path, library: Library, progress: Progress | None = None) -> None:
        if not folder.exists():
            raise DrynpuError(f"--tests: {folder} does not exist. Give the test folder of a PyTorch checkout.")
        self.index = Index(folder, SUITE)
        if self.index.update(self.index.files, progress) >= _LARGE_SUITE:
            library.read_ahead(self.index, progress)
        self.folder = self.index.folder
        self.skipped = self.index.problems()
        self.tests = self.index.count_tests()
        if not self.tests:
            unread = "".join(f" {file} could not be read: {why}." for file, why in list(self.skipped.items())[:3])
            raise DrynpuError(
                f"--tests: no tests in {folder}: none of its {len(self.index.files)} Python files has a test "
                f"function.{unread} Give the test folder of a PyTorch checkout."
            )
        self._library = library
        self._resolver = Resolver(library.index, self.index)
        self._lines: dict[str, list[bytes]] = {}
        self._steps: Counter[str] = Counter()  # by file, for the API in hand

    @contextmanager
    def _within_limits(self, file: str) -> Iterator[None]:
        """A file whose names are too hard to follow is skipped from here on."""
        self._resolver.steps_left = MAX_STEPS - self._steps[file]
        try:
            yield
        except (TooIntricate, RecursionError) as error:
            self.skipped[file] = str(error) if isinstance(error, TooIntricate) else "nested too deeply"
        else:
            self._steps[file] = MAX_STEPS - int(self._resolver.steps_left)
        finally:
            self._resolver.steps_left = float("inf")

    def _uses(self, name: str) -> Iterator[tuple[str, Use]]:
        return ((file, use) for file, use in self.index.uses(name) if file not in self.skipped)

    def coverage(self, api: str) -> Coverage:
        self._steps.clear()
        found: list[Evidence] = []
        targets = self._library.targets(api, self._resolver)
        for target in targets:
            found += self._in_suite(target, _Trail())
        found += self._in_tables(api)
        found += list(self._beside_its_class(api, found)) if targets[0].owner else []
        if not any(evidence.certain for evidence in found):
            found += self._through_torch(targets)
        name = api.rpartition(".")[2]
        order = ["assertion", "table", "name", "use", "torch"]

        def rank(one: Evidence) -> tuple[int, ...]:
            is_named = _is_named_after(one.test, name)
            # A suite keeps its general tests at the top, and those of compilers and exporters in folders.
            return (
                not one.certain,
                not one.direct,
                not is_named,
                order.index(one.how),
                len(one.via),
                one.file.count("/"),
            )

        best: dict[tuple[str, str], Evidence] = {}
        for evidence in sorted((one for one in found if one.file not in self.skipped), key=rank):
            best.setdefault((evidence.file, evidence.test), evidence)
        return Coverage([e for e in best.values() if e.certain], [e for e in best.values() if not e.certain])

    def direct_tests(self, api: str) -> list[Evidence]:
        """The tests that name the API and assert on it, without the slower searches for indirect ones."""
        self._steps.clear()
        found = [e for target in self._library.targets(api, self._resolver) for e in self._in_suite(target, _Trail())]
        return list({(e.file, e.test): e for e in found if e.direct and e.certain}.values())

    def apis(self) -> list[str]:
        """Every API of torch that the suite names."""
        paths = {use.path for name in self.index.names() for _, use in self.index.uses(name)}
        return sorted({name for path in paths for name in self._library.public_names(path, self._resolver)})

    def text_at(self, file: str, lines: Span) -> str:
        if file not in self._lines:
            try:
                self._lines[file] = (self.folder / file).read_bytes().splitlines()
            except OSError:
                self._lines[file] = []
        raw = b" ".join(line.strip() for line in self._lines[file][lines[0] - 1 : lines[1]])
        try:
            text = raw.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = raw.decode("gb18030", "replace")
        text = "".join(character if character.isprintable() else " " for character in text)
        return text if len(text) <= 240 else text[:237] + "..."

    def _in_suite(self, api: Target, start: _Trail) -> list[Evidence]:
        found = []
        queue = deque([(api, start)])
        seen: set[tuple[Thing, bool, bool, bool]] = set()
        while queue:
            target, trail = queue.popleft()
            for file, use in (row for name in target.names for row in self._uses(name)):
                with self._within_limits(file):
                    match = target.match(use)
                    if match is Match.NO or (match is Match.MAYBE and target is not api):
                        continue
                    onward = replace(trail, certain=trail.certain and match is Match.YES)
                    if trail.flows and not trail.assertion_at:
                        onward = replace(onward, assertion_at=self._assertion(file, use))
                    if is_test(use.scope) or use.scope.rpartition(".")[2] in _FIXTURES:
                        found.append(self._judge(file, use, onward, api.name, may_be_direct=start.flows))
                    elif len(trail.via) < len(start.via) + _MAX_HELPER_DEPTH and len(seen) < _MAX_HELPERS:
                        helper = self._scope(module_id(SUITE, file), use.scope)
                        flows = trail.flows and use.role == RETURNED
                        key = helper.thing, flows, bool(onward.assertion_at), onward.certain
                        if key not in seen:
                            seen.add(key)
                            queue.append((helper, replace(onward, via=(use.scope, *trail.via), flows=flows)))
        return found

    def _judge(self, file: str, use: Use, trail: _Trail, name: str, may_be_direct: bool) -> Evidence:
        test = use.scope if is_test(use.scope) else ""
        weakest = Evidence(file, use.line, test, False, "use", None, trail.via, trail.certain)
        if not may_be_direct:
            return replace(weakest, how="torch")
        if test and trail.assertion_at:
            return replace(weakest, direct=True, how="assertion", assertion_at=trail.assertion_at)
        if test and use.assertion and _is_named_after(test, name):
            return replace(weakest, direct=True, how="name", assertion_at=(file, use.assertion))
        return weakest

    def _assertion(self, file: str, use: Use) -> tuple[str, Span] | None:
        if use.role >= ASSERTED and use.assertion:
            return file, use.assertion
        return self._handed_to(use.handovers, (file, use.assertion) if use.assertion else None)

    def _handed_to(
        self, handovers: tuple[Handover, ...], nearest: tuple[str, Span] | None, depth: int = 0
    ) -> tuple[str, Span] | None:
        """The assertion that some helper makes on its argument."""
        for callee, place in handovers:
            helpers = [t for t in self._resolver.things(callee) if t.kind == "function" and t.module.startswith(SUITE)]
            if not helpers and is_checker(last_step(callee)):
                return nearest
            for helper in helpers:
                symbol = self._resolver.symbol(helper)
                self._resolver.step(len(symbol.parameters) if symbol else 0)
                for position, (name, lines, onward) in enumerate(symbol.parameters if symbol else ()):
                    if place in (position, name):
                        if lines:
                            return self.index.modules[helper.module], lines
                        if depth < 3 and (found := self._handed_to(onward, nearest, depth + 1)):
                            return found
        return None

    def _scope(self, module: str, scope: str) -> Target:
        """What code has to name to run this scope."""
        owner, _, name = scope.rpartition(".")
        if owner and _RUN_BY_THEIR_CLASS.fullmatch(name):
            return self._scope(module, owner)
        symbol = self._resolver.symbol(Thing("", module, scope))
        thing = Thing(symbol.kind if symbol else "function", module, scope)
        if symbol and symbol.kind == "alias":
            thing = next(iter(self._resolver.things(symbol.paths[0])), thing)
        return Target(self._resolver, self._library.text, thing, name, Thing("class", module, owner) if owner else None)

    def _beside_its_class(self, api: str, found: list[Evidence]) -> Iterator[Evidence]:
        """Settles uses of a member on something unknown, in tests that name the member's class."""
        is_only_lead = not any(evidence.certain for evidence in found)
        owner = self._library.targets(api.rpartition(".")[0], self._resolver)[0]
        doubtful = [evidence for evidence in found if not evidence.certain]
        tests = {(evidence.file, evidence.test) for evidence in doubtful}
        given_to: dict[tuple[str, str], set[str]] = {}
        for file, use in self._uses(owner.name):
            with self._within_limits(file):
                if (file, use.scope) in tests and owner.match(use) is Match.YES:
                    given_to.setdefault((file, use.scope), set()).update(last_step(path) for path, _ in use.handovers)
        for one in doubtful:
            helpers = given_to.get((one.file, one.test))
            if helpers and one.via and last_step(one.via[0]) in helpers:  # the helper's argument is an instance
                yield replace(one, certain=True)
            elif helpers is not None and is_only_lead:
                yield replace(one, direct=False, how="use", assertion_at=None, certain=True)

    def _in_tables(self, api: str) -> Iterator[Evidence]:
        """Tests that run over one of torch's OpInfo, ModuleInfo or OptimizerInfo tables, which lists the API."""
        if not any(self.index.uses(table) for table in self._library.TABLES):
            return
        for entry in self._library.entries(api):
            for table in entry.tables:
                for file, use in self.index.uses(table):
                    if use.role == TABLE and is_test(use.scope) and use.path.startswith("@torch"):
                        at = (file, use.assertion) if use.assertion else None
                        yield Evidence(file, use.line, use.scope, bool(at), "table", at, (table, entry.place))

    def _through_torch(self, targets: list[Target]) -> list[Evidence]:
        """Walks up torch's own calls, nearest files first, until a test names one of the callers."""
        torch, text = self._library.index, self._library.text
        queue: deque[tuple[Target, tuple[str, ...]]] = deque((target, ()) for target in targets)
        seen = {target.thing for target in targets}
        parsed: set[str] = set()
        budget = _MAX_CALLER_BYTES
        while queue:
            target, via = queue.popleft()
            home = torch.modules.get(target.thing.module, "")
            is_local = bool(via) or target.name.startswith("_")
            files = text.files_with(target.name, posixpath.dirname(home) if is_local else "")
            if target.owner:
                files = [f for f in files if f == home or target.owner.last_name.encode() in text.source(f)]
            files.sort(key=lambda file: (-len(posixpath.commonprefix([file, home])), len(text.source(file))))
            for file in files:
                if file not in parsed and file.endswith(".py") and (budget > len(text.source(file)) or file == home):
                    parsed.add(file)
                    budget -= len(text.source(file))
            for file, use in torch.uses(target.name, [file for file in files if file in parsed]):
                if use.scope == TOP_LEVEL or len(seen) > _MAX_CALLERS or target.match(use) is not Match.YES:
                    continue
                caller = self._scope(module_id("torch", file), use.scope)
                if caller.thing not in seen:
                    seen.add(caller.thing)
                    trail = _Trail((str(caller.thing), *via), flows=False)
                    if found := [evidence for evidence in self._in_suite(caller, trail) if evidence.certain]:
                        return found
                    if len(trail.via) < _MAX_CALL_DEPTH:
                        queue.append((caller, trail.via))
        return []
