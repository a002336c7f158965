"""The statements that a report can make about one API, each from what was run or read."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

from drynpu.consistency.report.data import Data
from drynpu.consistency.report.phrases import LANGUAGES, PHRASES, restriction


def one_line(text: object) -> str:
    """Without line breaks, or the control characters that a terminal would obey."""
    return "".join(character if character.isprintable() else "?" for character in " ".join(str(text).split()))


def _ending(test: Data) -> object:
    """The variants of a test, one for each dtype or operator, often fail at one line with one error."""
    return {**test, "test": None} if test["place"] else id(test)


class Statements:
    """Sentences in a language, with users' text kept as text in Markdown if `markdown` is set."""

    def __init__(self, report: Data, language: str = "en", markdown: bool = False) -> None:
        self.report, self.language, self._markdown = report, language, markdown

    def say(self, key: str, **fields: object) -> str:
        return PHRASES[key][LANGUAGES.index(self.language)].format(**fields)

    def text(self, text: object) -> str:
        line = one_line(text)
        return re.sub(r"([\\`*_\[\]<>|&~#!$@])", r"\\\1", line) if self._markdown else line

    def code(self, text: object) -> str:
        line = one_line(text)
        if not self._markdown:
            return line
        fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
        return f"{fence} {line} {fence}" if "`" in line or not line else f"`{line}`"

    def codes(self, texts: Iterable[object]) -> str:
        return ", ".join(map(self.code, texts))

    # The whole report

    def device(self) -> str:
        simulated = {environment["simulated"] for environment in self.report["environments"]}
        return self.say("mixed" if len(simulated) > 1 else "simulated" if True in simulated else "real")

    def chip(self, environment: Data) -> str:
        chip = self.text(environment["chip"])
        return self.say("simulated_chip", chip=chip) if environment["simulated"] else chip

    def suite(self) -> list[str]:
        if note := self.report.get("coverage_note"):
            return [self.say("unknown", note=note, clone=note.partition("(")[2].rstrip(")"))]
        if not (suite := self.report.get("suite")):
            return []
        lines = [self.say("suite", tests=suite["tests"], files=suite["files"], folder=self.code(suite["folder"]))]
        if skipped := suite["skipped"]:
            files = "; ".join(f"{self.code(one['file'])}: {self.text(one['reason'])}" for one in skipped[:5])
            lines.append(self.say("skipped_files", count=len(skipped), files=files + "; ..." * (len(skipped) > 5)))
        return lines

    def source(self) -> list[str]:
        source, release = self.report.get("support_source"), self.report.get("support_release")
        lines = [self.say("source", source=self.text(source))] if source else []
        others = [torch for torch in self.report["torch"].split(", ") if not torch.startswith(f"{release}.")]
        return lines + [self.say("other_release", release=release, torch=", ".join(others))] * bool(release and others)

    # One API

    def missing(self, result: Data) -> list[str]:
        if result["status"] == "found":
            return []
        lines = [self.say("invalid" if result["status"] == "invalid" else "absent", torch=self.report["torch"])]
        return lines + ([self.say("suggest", names=self.codes(result["suggestions"]))] if result["suggestions"] else [])

    def use(self, result: Data) -> list[str]:
        if result["status"] != "found":
            return self.missing(result)
        parent, _, name = result["name"].rpartition(".")
        article = "An" if result["kind"] == "attribute" else "A"
        lines = [self.say("kind", article=article, kind=self.say(result["kind"]), parent=self.code(parent or "Python"))]
        if result.get("signature"):
            lines.append(self.say("called", call=self.code(name + result["signature"])))
        for one in [one for one in result["evidence"] if not one["via"]][:1]:
            lines.append(self.say("used_in", source=self.code(one["source"]), place=self._place(one)))
        return lines

    def description(self, result: Data) -> list[str]:
        if result["status"] != "found":
            return self.missing(result)
        lines = [self.text(result["description"]) if result.get("description") else self.say("no_docstring")]
        return lines + ([self.say("value", value=self.code(result["value"]))] if result.get("value") else [])

    def coverage(self, result: Data, shown: int = 5) -> list[str]:
        if result["coverage"] == "unknown":
            return []
        lines = [self.say(result["coverage"], count=result["direct_tests"] or result["indirect_tests"])]
        return lines + [self._evidence(one) for one in result["evidence"][:shown] + result.get("refuted", [])]

    def _place(self, evidence: Data) -> str:
        return self.code(f"{evidence['file']}:{evidence['line']}")

    def _evidence(self, evidence: Data) -> str:
        remarks = [self.say("via", via=self.codes(evidence["via"]))] if evidence["via"] else []
        remarks += [self.say(evidence["traced"])] if "traced" in evidence else []
        head = " ".join(filter(None, [self._place(evidence), evidence["test"] and self.code(evidence["test"])]))
        tail = f" ({'; '.join(remarks)})" if remarks else ""
        return f"{head}{tail}: {self.code(evidence['assertion'] or evidence['source'])}"

    def support(self, result: Data) -> list[str]:
        if not result["listed_as"]:
            return [self.say("not_listed")]
        chips = ", ".join(f"{chip} {self.say(answer)}" for chip, answer in result["support_by_chip"].items())
        lines = [self.say("listed", page=self.code(result["page"]), chips=chips)]
        if result["dtypes"]:
            lines.append(self.say("dtypes", chip=result["chip"], dtypes=", ".join(result["dtypes"])))
        if result["npu_name"]:
            lines.append(self.say("npu_name", name=self.code(result["npu_name"])))
        return lines + self.restrictions(result)

    def restrictions(self, result: Data) -> list[str]:
        lines = [
            self.text(one["says"])
            if one.get("quoted")
            else restriction(one["kind"], [self.code(term) for term in one["terms"]], self.language)
            for one in result.get("restrictions", [])
        ]
        return [self.say("restricted", restriction=line) for line in lines]

    def adaptation(self, result: Data) -> list[str]:
        return self.missing(result)[:1] or [self.say(f"use_{result['device_use']}"), self.api_change(result)]

    def counts(self, run: Data) -> str:
        if not run["available"]:
            return self.say("unavailable")
        return ", ".join(f"{run[status]} {self.say(status)}" for status in ("passed", "failed", "skipped"))

    def checks(self, result: Data, with_passed: bool = True) -> list[str]:
        lines = []
        for run in result["runs"]:
            prefix = f"torch {self.text(run['torch'])}: " if len(result["runs"]) > 1 else ""
            shown = [test for test in run["tests"] if test["status"] != "passed" or with_passed]
            for _, (first, *alike) in itertools.groupby(shown, _ending):
                more = f" {self.say('alike', count=len(alike))}" if alike else ""
                lines.append(prefix + self._check(first) + more)
            for test in run["set_aside"][:3] if with_passed or run["verdict"] != "consistent" else ():
                reason = self.code(test["message"][:400])
                lines.append(prefix + self.say("set_aside", test=self._name(test), reason=reason))
        if with_passed and not lines:
            lines.append(self.say("no_checks"))
        return lines + [self.say("left_out", count=result["tests_left_out"])] * bool(result["tests_left_out"])

    def _name(self, test: Data) -> str:
        if test["kind"] == "invented":
            return self.code(test["test"][:200])
        name = self.code(f"{test['file']}::{test['test']}")
        return f"{name} ({self.say('recorded')})" if test["kind"] == "recorded" else name

    def _faults(self, faults: list[str]) -> str:
        return ", ".join(self.say(f"fault_{fault}") for fault in faults)

    def own_tests(self, result: Data) -> list[str]:
        lines = []
        for test in result.get("test_files", []):
            counts = self.counts({**test, "available": True})
            place = {True: "own_on_device", False: "own_off_device", None: "own_calls"}[test["on_device"]]
            said = [self.say("own_test", file=self.code(test["file"]), torch=self.text(test["torch"]), counts=counts)]
            said.append(self.say(place if test["calls"] else "own_never", count=test["calls"]))
            if test["calls"]:
                said.append(
                    self.say(
                        "own_notices" if test["notices_fault"] else "own_blind", faults=self._faults(test["notices"])
                    )
                )
            lines.append(" ".join(said))
        return lines

    def basis(self, result: Data) -> list[str]:
        """What the verdict rests on, in the first environment that gave it."""
        lines = [
            self.say("limit", name=self.code(one["name"]), says=self.text(one["says"])) for one in result["limits"]
        ]
        run = next(run for run in result["runs"] if run["verdict"] == result["verdict"] and run["available"])
        basis = run["basis"]
        if result["verdict"] == "inconsistent":
            test = next(test for test in run["tests"] if test["cause"] == "api")
            return [
                self.say("rests_on_difference", test=self._name(test), message=self.code(test["message"][:400])),
                *lines,
            ]
        if basis["matched"]:
            sources = ", ".join(self.say(f"from_{source}") for source in basis["from"])
            key = "rests_on_device" if basis["takes_tensors"] else "rests_on_processes"
            said = [self.say(key, count=basis["matched"], sources=sources)]
            return [
                *said,
                *[self.say("notices", faults=self._faults(basis["notices"]))] * bool(basis["notices"]),
                *lines,
            ]
        counts = {"watched": basis["tests_watched"], "recorded": basis["calls_recorded"]}
        lines.append(self.say("tried", **counts, invented=basis["calls_invented"]))
        if reason := basis["none_works_because"]:
            lines.append(self.say("none_works", reason=self.code(reason[:400])))
        return [*lines, " ".join([self.say("give_test"), *[self.say("give_suite")] * ("suite" not in self.report)])]

    def _check(self, test: Data) -> str:
        remarks = [self.say("moved")] if test["moved_to_device"] and test["status"] == "passed" else []
        remarks += [self.say(f"cpu_{test['on_cpu']}")] if test["on_cpu"] else []
        remarks += [self.say("flaky")] * (test["repeats"] is False)
        remarks += [self.say(f"cause_{test['cause']}")] if test["cause"] in ("api", "another", "unknown") else []
        remarks += [self.code(test["place"])] if test["place"] else []
        line = f"{self.say(test['status'])} {self._name(test)}"
        line += f" ({'; '.join(remarks)})" if remarks else ""
        return f"{line}: {self.code(test['message'][:400])}" if test["message"] else line

    def tests(self, result: Data) -> list[str]:
        if result["status"] != "found":
            return self.missing(result)[:1]
        lines = [self.say(action) for action in result["actions"] if action.endswith("test")]
        lines = lines or [self.say("tests_unknown")]
        lines += self.own_tests(result)
        if result["emitted"]:
            return [*lines, self.written(result)]
        if result["bundled"]:
            return [*lines, f"{self.say('ready', files=self.codes(result['bundled']))} {self.say('emit')}"]
        return lines if result["coverage"] == "direct" or "test_files" in result else [*lines, self.say("skeleton")]

    def written(self, result: Data) -> str:
        key = "skeleton_written" if result["emitted_test"]["skeleton"] else "written"
        return self.say(key, files=self.codes(result["emitted"]), reason=self.text(result.get("skeleton_because", "")))

    def docs_change(self, result: Data) -> str:
        if "add-docs" in result["actions"]:
            return self.say("add-docs")
        if result["support"] != "unlisted":
            return self.say("docs_listed")
        return self.say("docs_independent" if result["device_use"] == "none" else "docs_private")

    def docs(self, result: Data) -> list[str]:
        return self.support(result) + ([self.docs_change(result)] if result["status"] == "found" else [])

    def api_change(self, result: Data) -> str:
        return self.say({"consistent": "api_same", "inconsistent": "fix-api"}.get(result["verdict"], "api_unknown"))

    def conclusion(self, result: Data) -> list[str]:
        if missing := self.missing(result):
            return missing
        return [self.say(result["verdict"]), *self.basis(result), *map(self.say, result.get("actions", []))]
