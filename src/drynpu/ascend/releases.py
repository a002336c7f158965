"""The releases of torch_npu that can be simulated. Each file in `data/releases` holds one line of them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache

from drynpu.ascend.chips import DATA
from drynpu.ascend.profile import Facts, Layer
from drynpu.errors import DrynpuError


@dataclass(frozen=True)
class Release:
    """`differences` holds None for what it lacks against the vendor's newest source, under such keys as these:

    torch_npu.npu.ExternalStream      a module, a name or a member
    torch_npu.npu.MemPool.__init__(no_split)
    npu::npu_clipped_swiglu           an overload; a number is how many results it has
    npu::npu_rotary_mul(rotate)       an argument; a text is its default
    $PYTORCH_ALLOC_CONF, backend npugraph_ex, level 3, errors in backward
    """

    version: str
    cann: str
    line: str = ""
    torch: str = ""  # the one that its wheel pins
    differences: Mapping[str, str | int | None] = field(default_factory=dict, compare=False, repr=False)

    def lacks(self, key: str) -> bool:
        return self.differences.get(key, "") is None

    def lacking(self, *prefixes: str) -> Iterator[str]:
        return (key for key, value in self.differences.items() if value is None and key.startswith(prefixes))

    def variable(self, name: str) -> str | None:
        """The value that it reads from the environment."""
        return None if self.lacks(f"${name}") else os.environ.get(name)

    def explain(self, key: str, what: str = "") -> str:
        """Says which release brought something. Of that line, it names a version for the same torch if it can."""
        later = [other for other in older_releases() if _order(other.line) >= _order(self.line)]
        having = [other for other in later if not any(map(other.lacks, _with_parents(key)))]
        lacks = f"torch_npu {self.version} (release {self.line}) lacks {what or key}"
        if not having:
            return f"{lacks}, which came after release {later[-1].line}. drynpu's default, {NEWEST.version}, has it."
        first_line = [other for other in having if other.line == having[0].line]
        first = next((other for other in first_line if _order(other.torch) >= _order(self.torch)), first_line[-1])
        return f"{lacks}, which came with release {first.line}, as in torch_npu {first.version}."

    @property
    def layer(self) -> Layer:
        return Layer([], {"torch_npu_version": self.version, "cann_version": self.cann})


NEWEST = Release(Facts().torch_npu_version, Facts().cann_version)


def _order(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)))


def _with_parents(key: str) -> list[str]:
    """An argument is also lacking where its operator is, and a name where its module is."""
    name = key.partition("(")[0]
    return [key, name, *(name[: dot.start()] for dot in re.finditer(r"\.", name) if "::" not in name)]


@cache
def older_releases() -> list[Release]:
    """Oldest first. Read only when one is asked for."""
    releases = [
        Release(version, line["cann"], line["line"], own["torch"], line["differences"] | own["differences"])
        for line in (json.loads(path.read_bytes()) for path in DATA.glob("releases/*.json"))
        for version, own in line["versions"].items()
    ]
    return sorted(releases, key=lambda release: (_order(release.line), _order(release.version)))


def find_release(text: str) -> Release:
    """By pip's version, as pip would read it, or as a requirements file has it."""
    spelled = re.fullmatch(r"(?:torch[_-]npu *(?:==|-)|==|v)? *(\d+\.\d+)(\.\d+)?(?:[._-]?post(\d+))?", text.lower())
    version = spelled and f"{spelled[1]}{spelled[2] or '.0'}{f'.post{spelled[3]}' if spelled[3] else ''}"
    if version == NEWEST.version:
        return NEWEST
    if found := next((release for release in older_releases() if release.version == version), None):
        return found
    if of_line := [release.version for release in older_releases() if release.line == version]:
        raise DrynpuError(f"{version} is a release line of torch_npu. Give pip's version: {', '.join(of_line)}.")
    versions = sorted((release.version for release in older_releases()), key=_order)
    raise DrynpuError(f"unknown version of torch_npu {text!r}. Choose one of {', '.join([*versions, NEWEST.version])}.")
