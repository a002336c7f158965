"""A report as Markdown: a verdict to file, or the description of a pull request."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from drynpu.consistency.report.data import Data
from drynpu.consistency.report.statements import Statements
from drynpu.consistency.submitting.composing import folder_of

Section = tuple[str, list[str]]  # a heading's key, and blocks
_NUMERALS = "一二三四五六七八九"


def as_markdown(report: Data, language: str = "en", pull_request: bool = False) -> str:
    page = _Page(report, language, markdown=True)
    if report["command"] != "verify":
        return "\n\n".join(page.brief()) + "\n"
    return "\n\n".join(page.pull_request() if pull_request else page.verdict()) + "\n"


def _bullets(lines: list[str]) -> list[str]:
    return ["\n".join(f"- {line}" for line in lines)] if lines else []


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


class _Page(Statements):
    def verdict(self) -> list[str]:
        results = self.report["results"]
        many = len(results) > 1
        title = self.say("title_many" if many else "title", count=len(results), api=self._api(results[0]))
        sections = [
            ("environment", self._environment()),
            ("use", self._each(self.use)),
            ("description", self._each(self.description)),
            ("coverage", self.suite() + self._each(self.coverage)),
            ("adaptation", self._each(self.adaptation)),
            ("verification", self._verification()),
            ("tests", self._each(self.tests)),
            ("docs", self._each(lambda result: [*self.docs(result), self.api_change(result)]) + self.source()),
            ("conclusion", self._each(self.conclusion) + self._dry_run()),
        ]
        return [f"# {title}", *self._numbered(sections, "##")]

    def pull_request(self) -> list[str]:
        results = self.report["results"]
        files = [
            folder_of(result["name"]) / Path(name).name
            for result in results
            for name in [one["file"] for one in result.get("test_files", [])] + result["emitted"] or result["bundled"]
        ]
        plan = [
            ("description", self._each(self.description)),
            ("pr_completeness", self.suite() + self._each(lambda result: self.coverage(result) + self.tests(result))),
            ("pr_adaptation", self._each(self.adaptation)),
            (
                "pr_files",
                _bullets([self.code(f"test/{name}") for name in dict.fromkeys(files)]) or [self.say("no_files")],
            ),
        ]
        on_a_card = not self._dry_run() and any(run["passed"] for result in results for run in result["runs"])
        checklist = [f"[{'x' if on_a_card else ' '}] {self.say('item_card')}"]
        checklist += [f"[ ] {self.say(key)}" for key in ("item_comments", "item_title", "item_ci")]
        environment = [f"### {self.say('environment')}", *self._environment(), f"### {self.say('results')}"]
        sections = [
            ("pr_source", [self.say("issue"), *_bullets([self._api(result) for result in results])]),
            ("pr_plan", self._numbered(plan, "###")),
            ("pr_docs", self._each(self.docs) + self.source()),
            ("pr_interface", self._each(lambda result: [self.api_change(result)])),
            ("pr_verification", environment + self._verification() + self._each(self.conclusion) + self._dry_run()),
            ("pr_checklist", _bullets(checklist)),
        ]
        return [block for key, blocks in sections for block in [f"## {self.say(key)}", *blocks]]

    def brief(self) -> list[str]:
        """For audit, support and check."""
        command = self.report["command"]
        if command == "check":
            conclusions = self._each(self.conclusion)
            sections = [("environment", self._environment()), ("verification", self._verification())]
            return self._numbered([*sections, ("conclusion", conclusions)], "##")
        heading, statements = ("coverage", self.coverage) if command == "audit" else ("support", self.support)
        blocks = self._each(lambda result: self.missing(result) + statements(result), always_named=True)
        return [f"## {self.say(heading)}", *self.suite(), *blocks, *self.source()]

    def _numbered(self, sections: list[Section], level: str) -> list[str]:
        blocks = []
        for number, (key, content) in enumerate(sections):
            numeral = f"{_NUMERALS[number]}、" if self.language == "zh" else f"{number + 1}. "
            blocks += [f"{level} {numeral}{self.say(key)}", *content]
        return blocks

    def _api(self, result: Data) -> str:
        return self.code(result["name"] or result["api"])

    def _each(self, statements: Callable[[Data], list[str]], always_named: bool = False) -> list[str]:
        is_named = always_named or len(self.report["results"]) > 1
        blocks = []
        for result in self.report["results"]:
            if lines := statements(result):
                blocks += [self._api(result)] * is_named + _bullets(lines)
        return blocks

    def _environment(self) -> list[str]:
        def row(one: Data) -> list[str]:
            package = self.say("stand_in", version=self.report["drynpu"]) if one["simulated"] else one["torch_npu"]
            cann = "-" if one["simulated"] else one["cann"] or "-"
            cells = [one["torch_build"], package, cann, one["python"], one["system"]]
            return [self.chip(one), *map(self.text, cells)]

        header = [self.say("device"), "torch", "torch_npu", "CANN", "Python", self.say("system")]
        return [f"**{self.device()}**", _table(header, [row(one) for one in self.report["environments"]])]

    def _verification(self) -> list[str]:
        header = [f"torch {self.text(one['torch'])}, {self.chip(one)}" for one in self.report["environments"]]
        named = [result for result in self.report["results"] if result["name"]]
        matrix = _table(["API", *header], [[self._api(one), *map(self.counts, one["runs"])] for one in named])
        return [matrix, *self._each(lambda result: self.checks(result) if result["status"] == "found" else [])]

    def _dry_run(self) -> list[str]:
        is_simulated = any(one["simulated"] for one in self.report["environments"])
        return [f"**{self.say('dry_run')}**"] if is_simulated else []
