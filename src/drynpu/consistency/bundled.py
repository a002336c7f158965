"""The checks that ship in `checks/`. The audit finds which APIs each one covers; nothing registers them."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from drynpu.consistency.audit.coverage import Suite
from drynpu.consistency.audit.library import Library
from drynpu.consistency.audit.matching import spells, words
from drynpu.consistency.audit.values import is_scaffolding
from drynpu.consistency.running import Job

CHECKS = Path(__file__).with_name("checks")


def _subjects(test: str, apis: list[str]) -> list[str]:
    owner, _, method = test.rpartition(".")
    names = {api: api.rpartition(".")[2] for api in apis}
    leading = [api for api in apis if spells(words(method)[1:], names[api], at_start=True)]
    # `test_bool` is about the method that it calls, and not about the dtype that it expects.
    leading = [api for api in leading if not is_scaffolding(api.removeprefix("torch."))] or leading
    longest = max((len(names[api]) for api in leading), default=0)
    named = [api for api in leading if len(names[api]) == longest]
    return list(dict.fromkeys(named + [api for api in apis if words(owner)[1:] == words(names[api])])) or apis


class BundledChecks:
    """A test checks the APIs that it asserts on. If it is named for some of those, the rest are its tools."""

    def __init__(self, library: Library, folder: Path = CHECKS) -> None:
        self._library = library
        suite = Suite(folder, library)
        asserted: dict[Job, list[str]] = defaultdict(list)
        for api in suite.apis():
            for one in sorted(suite.direct_tests(api), key=lambda evidence: (evidence.file, evidence.line)):
                asserted[Job("bundled", one.test, str(folder / one.file), str(folder))].append(api)
        self.by_api: dict[str, list[Job]] = defaultdict(list)
        for job, apis in asserted.items():
            for api in _subjects(job.test, apis):
                self.by_api[api].append(job)

    def jobs(self, api: str) -> list[Job]:
        ending = "." + api.rpartition(".")[2]
        same = [name for name in self.by_api if name.endswith(ending) and self._library.is_same(api, name)]
        return list(dict.fromkeys(job for name in same for job in self.by_api[name]))
