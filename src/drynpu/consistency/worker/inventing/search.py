"""Searches for calls that work, by changing one argument at a time, and keeps a few that differ the most."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import random
import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from drynpu.consistency.worker import fixtures, sandbox
from drynpu.consistency.worker.faults import faults_of
from drynpu.consistency.worker.forking import Emit
from drynpu.consistency.worker.inventing import tables, writing
from drynpu.consistency.worker.inventing.candidates import Candidates
from drynpu.consistency.worker.inventing.drafts import BEFORE, RECEIVER, Draft, from_recorded, written
from drynpu.consistency.worker.inventing.signatures import Parameter, signatures
from drynpu.consistency.worker.inventing.trials import Trial, attempt
from drynpu.consistency.worker.literals import source_of
from drynpu.consistency.worker.snippets import Snippet
from drynpu.consistency.worker.subject import Subject

# The budget is of the processor's time, so that a busy machine finds the same calls.
_CPU_SECONDS_TO_FIND, _CPU_SECONDS_TO_VARY = 12.0, 3.0
_MAX_TRIALS, _MAX_HANGS, _MAX_NESTING = 500, 2, 3
_MAX_KEPT, _MAX_ERRORS, _MAX_VARIATIONS = 8, 2, 40


class Workshop:
    """What the searches for an API and for the objects that it needs have in common."""

    def __init__(self, task: dict[str, Any], emit: Emit) -> None:
        self.scratch, self.emit = task["scratch"], emit
        self.tabled: list[dict[str, Any]] = []
        self.hangs = self.count = 0
        self.seconds_left = _CPU_SECONDS_TO_FIND
        self._built: dict[type, list[str]] = {}
        self._depth = 0

    def instances(self, cls: type) -> list[str]:
        """Sources that make one. An abstract class is stood in for by its subclasses."""
        if cls not in self._built and self._depth < _MAX_NESTING:
            self._built[cls] = []
            self._depth += 1
            if inspect.isabstract(cls):
                _import_neighbours(cls)
            for one in [cls, *_subclasses(cls)[:4]]:
                if not self._built[cls] and not inspect.isabstract(one) and (name := source_of(one)):
                    self._built[cls] = fixtures.of_class(one) or self._constructed(name)
            self._depth -= 1
        return self._built.get(cls, [])

    def _constructed(self, name: str) -> list[str]:
        subject = Subject(name)
        search = Search(subject, self, is_quick=True)
        search.find(self.tabled if self._depth == 1 else [])
        placed = ".to(device_type)" * issubclass(subject.target, torch.nn.Module)
        return [f"{name}({draft.arguments()}){placed}" for draft in search.working[:3]]


def _subclasses(cls: type) -> list[type]:
    found: list[type] = type.__subclasses__(cls)
    direct = sorted((one for one in found if one.__module__.startswith("torch")), key=repr)
    return direct + [inner for one in direct for inner in _subclasses(one)]


def _import_neighbours(cls: type) -> None:
    """Its subclasses may be in modules that nothing has imported yet."""
    package = sys.modules[cls.__module__].__package__ or ""
    folder = Path(sys.modules[cls.__module__].__file__ or "").parent
    for file in sorted(folder.glob("[!_]*.py")) if package.count(".") > 1 else ():
        with contextlib.suppress(Exception):
            if re.search(rf"^class \w+\(.*\b{cls.__name__}\b", file.read_text(encoding="utf-8"), re.MULTILINE):
                importlib.import_module(f"{package}.{file.stem}")


class Search:
    def __init__(self, subject: Subject, workshop: Workshop, is_quick: bool = False) -> None:
        self._subject, self._workshop, self._is_quick = subject, workshop, is_quick
        self._signatures = signatures(subject)
        self._needs_receiver = subject.kind in ("method", "property")
        docstring = f"{getattr(subject.target, '__doc__', '')}\n{getattr(subject.original, '__doc__', '')}"
        self._candidates = Candidates(subject.module, docstring, _words_in(subject.original), workshop.instances)
        self._is_pythons = getattr(subject.declared, "__objclass__", None) in (dict, list, set, tuple)
        self._knows_tensors = _mentions_tensors(subject.module) and not self._is_pythons
        self._recorded: dict[str, list[str]] = {}
        self._mistakes: list[Draft] = []
        self.tried: dict[Draft, Trial] = {}

    @property
    def working(self) -> list[Draft]:
        return [draft for draft, trial in self.tried.items() if trial.status == "works"]

    # What each slot may hold

    def _fitting(self, slot: Parameter) -> list[str]:
        if slot.name == BEFORE:
            return self._preparations()
        if slot.name == RECEIVER:
            owner = self._subject.owner
            found = fixtures.of_class(owner) or self._workshop.instances(owner)
        else:
            found = self._candidates.fitting(slot)
        if slot.form == "star":
            found = [one for one in found if one[0] not in "[("] or ["x", "2"]
            found = [", ".join(found[:2]), *found] + ["torch.float16"] * (slot.name == "args" and self._knows_tensors)
        found = (
            self._without_tensors(found) if slot.name != RECEIVER and slot.annotation in (None, Any, "Any") else found
        )
        return list(dict.fromkeys(found[:1] + self._recorded.get(slot.name, [])[:3] + found[1:]))

    def _possible(self, slot: Parameter) -> list[str]:
        found = self._fitting(slot)[:8]
        anything = self._without_tensors(fixtures.ANYTHING) + fixtures.ANYTHING * (not self._is_pythons)
        return found if slot.name in (RECEIVER, BEFORE) else list(dict.fromkeys(found + anything))

    def _without_tensors(self, sources: list[str]) -> list[str]:
        """Where the API's module has no word for them, a tensor that happens to be accepted means nothing."""
        return sources if self._knows_tensors else [one for one in sources if not writing.needs_the_device(one)]

    def _preparations(self) -> list[str]:
        """Calls of the class's other methods, first those that name the same things as the API does."""
        subject, found = self._subject, []
        if not subject.owner or subject.owner is torch.Tensor:
            return []
        mine = {*_names_used(subject.original), subject.member}
        others = {name: getattr(subject.owner, name, None) for name in dir(subject.owner) if name != subject.member}
        shared = {name: len(mine & {*_names_used(one)}) for name, one in others.items() if inspect.isroutine(one)}
        public = [name for name in shared if name[0] != "_" or name == "__setitem__"]
        for name in sorted(public, key=lambda name: (-shared[name], not name.startswith(("set", "add", "init"))))[:5]:
            other = Search(Subject(f"{subject.name.rpartition('.')[0]}.{name}"), self._workshop)
            other._knows_tensors = False  # or an API that has nothing to do with them would seem to
            draft = other._completed(Draft(tuple(other._signatures[0]), ((RECEIVER, "_"),)))
            found.append(f"{name}({draft.arguments()})")
        return found

    def _slots(self, draft: Draft, optional: bool) -> list[Parameter]:
        receiver = [Parameter(RECEIVER)] * self._needs_receiver
        before = [Parameter(BEFORE, is_required=False)] * (not self._is_quick)
        public = [one for one in draft.signature if one.is_required or not one.name.startswith("_")]
        return [one for one in [*receiver, *public, *before] if one.is_required != optional]

    def _completed(self, draft: Draft) -> Draft:
        for slot in self._slots(draft, optional=False):
            if slot.name not in dict(draft.choices):
                draft = draft.choosing(slot.name, next(iter(self._possible(slot)), None))
        return draft

    # Trying

    def _try(self, drafts: Iterable[Draft], until_one_works: bool = False) -> None:
        workshop = self._workshop
        fresh = [one for one in dict.fromkeys(drafts) if one not in self.tried and self._is_whole(one)]
        snippets = {}
        for draft in fresh if self._has_time() else ():
            with contextlib.suppress(SyntaxError):
                snippets[draft] = written(draft, self._subject)
        unbound = []
        trials = attempt(list(snippets.values()), self._subject, workshop.scratch, self._is_quick)
        with contextlib.closing(trials):  # type: ignore[type-var]
            for draft, trial in zip(snippets, trials, strict=False):
                self._account(trial)
                if trial.overrides:
                    trial = Trial("unready")
                    unbound += [replace(draft, is_unbound=True)] * (self._subject.kind == "method")
                self.tried[draft] = trial
                if not self._has_time() or (until_one_works and trial.status == "works"):
                    break
        if unbound and not (until_one_works and self.working):
            self._try(unbound, until_one_works)

    def _is_whole(self, draft: Draft) -> bool:
        return not self._needs_receiver or RECEIVER in dict(draft.choices)

    def _account(self, trial: Trial) -> None:
        workshop = self._workshop
        workshop.count += 1
        workshop.hangs += trial.status == "hung"
        workshop.seconds_left -= min(trial.cpu_seconds, 1.5) + 0.01  # a slow import is paid only once
        workshop.emit("tried")

    def _has_time(self) -> bool:
        workshop = self._workshop
        return workshop.seconds_left > 0 and workshop.hangs < _MAX_HANGS and workshop.count < _MAX_TRIALS

    def _neighbours(self, draft: Draft, optional: bool, widely: bool) -> list[Draft]:
        """The likeliest change of each slot comes before the second likeliest of any."""
        slots = self._slots(draft, optional)
        is_open = [widely or not (slot.annotation or optional) for slot in slots]
        lists = [
            (slot, self._possible(slot) if wide else self._fitting(slot) or self._possible(slot)[:5])
            for slot, wide in zip(slots, is_open, strict=True)
        ]
        ranked = [(rank, n, slot, one) for n, (slot, listed) in enumerate(lists) for rank, one in enumerate(listed)]
        changed = [draft.choosing(slot.name, one) for *_, slot, one in sorted(ranked, key=lambda row: row[:2])]
        return changed + [draft.choosing(slot.name, None) for slot in slots if slot.form == "star"]

    def find(self, recorded: list[dict[str, Any]]) -> None:
        """Ends with a call that works, if it can. A call that got further into the API is the better start."""
        starts = [from_recorded(one, self._signatures, self._needs_receiver) for one in recorded]
        for slot, source in [choice for draft in starts for choice in draft.choices]:
            self._recorded[slot] = sorted({*self._recorded.get(slot, []), source}, key=lambda text: (len(text), text))
        plain = [self._completed(Draft(tuple(signature), ())) for signature in self._signatures]
        plain += [draft.choosing(one.name, None) for draft in plain for one in draft.signature if one.form == "star"]
        starts = [self._completed(draft) for draft in starts]
        self._try(
            [*starts[:3], *plain] if self._is_quick else [*plain, *starts],
            until_one_works=self._is_quick and not starts,
        )
        explored: set[Draft] = set()
        chance = random.Random(0)
        for turn in range(2 if self._is_quick else 8):
            if self.working or not (left := [one for one in self.tried if one not in explored]):
                return
            best = max(left, key=lambda one: (self.tried[one].status == "refused", len(self.tried[one].lines)))
            explored.add(best)
            self._try(self._neighbours(best, optional=False, widely=turn > 0), until_one_works=True)
            if not self.working:
                self._try(self._neighbours(best, optional=True, widely=False)[:24], until_one_works=True)
            if not self.working and turn and not self._is_quick:
                self._try([self._at_random(chance.choice(plain), chance) for _ in range(20)], until_one_works=True)

    def _at_random(self, draft: Draft, chance: random.Random) -> Draft:
        for slot in self._slots(draft, optional=False):
            draft = draft.choosing(slot.name, chance.choice(self._fitting(slot)[:6] or self._possible(slot) or [""]))
        return draft

    def vary(self) -> None:
        """Other calls near the best, and calls with one mistake."""
        self._workshop.seconds_left = _CPU_SECONDS_TO_VARY
        first = max(self.working, key=lambda draft: (_worth(self.tried[draft]), draft.origin == "its signature"))
        best = self._best_near(first)
        if self.tried[best].has_tensors > self.tried[first].has_tensors:  # as when a factory is given its device
            self._workshop.seconds_left = _CPU_SECONDS_TO_VARY / 2
            best = self._best_near(best)
        if self.tried[best].result == "None":  # it did nothing that shows
            self._workshop.seconds_left = _CPU_SECONDS_TO_VARY
            self._try([one for flag in (True, False) for one in self._neighbours(best, flag, widely=flag)][:60])
        self._workshop.seconds_left = _CPU_SECONDS_TO_VARY / 2
        slots = [slot for slot in best.signature if slot.form != "star"][:5]
        self._mistakes = [best.choosing(slot.name, one) for one in fixtures.MISTAKES for slot in slots]
        self._try(self._mistakes)

    def _best_near(self, draft: Draft) -> Draft:
        required, optional = (self._neighbours(draft, one, widely=False) for one in (False, True))
        mixed = [one for pair in zip(required, optional, strict=False) for one in pair]
        self._try(list(dict.fromkeys([*mixed, *required, *optional]))[:_MAX_VARIATIONS])
        return max(self.working, key=lambda one: _worth(self.tried[one]))

    def kept(self) -> list[Snippet]:
        """The most telling calls that work, each with a use of its result, and then some that the API refuses."""
        left = [draft for draft in self.working if draft not in self._mistakes] or self.working
        lines: set[int] = set()
        results: set[str] = set()
        snippets: list[Snippet] = []
        self._workshop.seconds_left = _CPU_SECONDS_TO_VARY

        def news(draft: Draft) -> tuple[Any, ...]:
            trial = self.tried[draft]
            has_effect, is_clean, *others = _worth(trial)
            brings_gradients = bool(snippets) and "backward" in str(trial.uses) and "backward" not in str(snippets)
            further = min(len({*trial.lines} - lines), 3)
            return (
                has_effect,
                trial.result not in results,
                brings_gradients,
                is_clean,
                trial.has_tensors,
                further,
                others,
            )

        while left and len(snippets) < _MAX_KEPT and (self._workshop.seconds_left > 0 or not snippets):
            left.remove(draft := max(left, key=news))
            trial = self.tried[draft]
            if trial.result not in results or {*trial.lines} - lines:
                snippets.append({**self._with_a_use(draft, trial), "goes_further": bool({*trial.lines} - lines)})
                self._workshop.seconds_left -= trial.cpu_seconds
            lines.update(trial.lines)
            results.add(trial.result)
        refused = {
            trial.error["text"][:20]: draft
            for draft, trial in reversed(self.tried.items())
            if self._is_an_error_path(trial)
        }
        ranked = sorted(
            refused.values(), key=lambda draft: (not self.tried[draft].error["deliberate"], len(str(draft.choices)))
        )
        return snippets + [{**written(draft, self._subject), "refused": True} for draft in ranked[:_MAX_ERRORS]]

    def _is_an_error_path(self, trial: Trial) -> bool:
        """As opposed to an accident inside it, such as an attribute that a wrong argument lacks."""
        if trial.status != "refused" or sandbox.REFUSED in trial.error["text"]:
            return False
        is_compiled = os.path.basename(trial.error["file"]).startswith("snippet_")
        return is_compiled or bool(trial.error["deliberate"])

    def _with_a_use(self, draft: Draft, trial: Trial) -> Snippet:
        uses = trial.uses
        if draft.use:
            run = ["result.to(device_type)", f"output = result({draft.use})"]
            uses = [[*run, "output.sum().backward()"], run, *uses]
        snippets = [written(draft, self._subject, tuple(use)) for use in uses]
        found = written(draft, self._subject)
        with contextlib.closing(attempt(snippets, self._subject, self._workshop.scratch, True)) as trials:  # type: ignore[type-var]
            for snippet, tried in zip(snippets, trials, strict=False):
                self._account(tried)
                if tried.status == "works":
                    found = snippet
                    break
        if trial.prints:
            found["imports"] = sorted({*found["imports"], "import contextlib", "import io"})
            found["steps"][0] = f"with contextlib.redirect_stdout(io.StringIO()) as printed:\n    {found['steps'][0]}"
        elif trial.logger and trial.result == "None":
            found["steps"][0] = f'with self.assertLogs("{trial.logger}", "DEBUG") as logs:\n    {found["steps"][0]}'
        return found


@cache
def _mentions_tensors(module: Any) -> bool:
    try:
        return bool(re.search(r"(?i)tensor|torch\.nn|\bimport torch$", inspect.getsource(module), re.MULTILINE))
    except (OSError, TypeError):  # it is compiled
        return True


def _worth(trial: Trial) -> tuple[bool, ...]:
    return trial.result != "None", not trial.is_odd, trial.has_tensors, trial.changes > 0


def _words_in(function: Any) -> list[str]:
    """The words that its code holds, which are often those that it takes."""
    constants = (
        getattr(getattr(inspect.unwrap(function), "__code__", None), "co_consts", ()) if callable(function) else ()
    )
    return [f'"{one}"' for one in constants if isinstance(one, str) and re.fullmatch(r"[a-z]\w{1,20}", one)][:4]


def _names_used(function: Any) -> tuple[str, ...]:
    return getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ()) if callable(function) else ()


def invent(task: dict[str, Any], emit: Emit) -> None:
    """`recorded` holds calls' arguments as source. `tabled` says that ModuleInfo or OptimizerInfo has the class."""
    sandbox.confine(task["scratch"])
    subject, workshop, recorded = Subject(task["api"]), Workshop(task, emit), task["recorded"]
    if subject.kind == "module":
        emit("invented", snippets=[], tried=0, reason="it is a module; --members checks what it holds", faults=[])
        return
    if task["tabled"]:
        cls = subject.owner or subject.target
        origin = "OptimizerInfo" if issubclass(cls, torch.optim.Optimizer) else "ModuleInfo"
        rows = [{**one, "origin": origin} for one in tables.constructions(cls)]
        workshop.tabled, recorded = (rows, recorded) if subject.owner else ([], rows + recorded)
    search = Search(subject, workshop)
    search.find(recorded)
    snippets, reason = [], ""
    if search.working:
        search.vary()
        snippets = search.kept()
    elif failures := [trial for trial in search.tried.values() if trial.error]:
        reason = max(
            failures, key=lambda trial: (trial.status == "refused", len(trial.lines), trial.error["deliberate"])
        ).error["message"]
    else:
        reason = "they hung" if workshop.hangs else f"no {getattr(subject.owner, '__name__', 'call')} could be made"
    emit("invented", snippets=snippets, tried=len(search.tried), reason=reason, faults=faults_of(subject))
