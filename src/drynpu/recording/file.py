"""The JSON file. It may come from a stranger, so every field is checked, and none is ever run."""

from __future__ import annotations

import json
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drynpu.errors import DrynpuError
from drynpu.recording import catalogue, outcomes
from drynpu.recording.catalogue import Trial
from drynpu.recording.outcomes import Outcome
from drynpu.version import __version__

FORMAT, VERSION = "drynpu-recording", 1
MAX_BYTES = 32 * 2**20  # a whole recording takes about a tenth
WORDS = r"[A-Za-z0-9_.+ -]{0,64}"  # a chip or a version: it can be no path, and steers no terminal
_NAME = r"[A-Za-z0-9_.:-]{1,100}"
# A text is a pattern, a list holds the shape of its items, and `?` marks what may be left out.
_OUTCOME = {
    **{"dtypes": [_NAME], "outcome": "|".join(outcomes.KINDS), "host?": bool, "late?": bool, "poisoned?": bool},
    **{"results?": [{"dtype": _NAME, "strides": [int], "contiguous": bool}], "code?": int, "takes?": [_NAME]},
    **dict.fromkeys(("error?", "kernel?", "adapter?", "rule?"), _NAME),
}
_SHAPE = {
    "simulated": bool,
    "machine": {
        **dict.fromkeys(("chip", "driver", "cann", "torch", "torch_npu"), WORDS),
        **{"jit_compile?": bool, "allow_internal_format?": bool, "level?": int},
    },
    "calls": [{"operator": _NAME, "arguments": dict, "outcomes": [_OUTCOME]}],
}


@dataclass
class Recording:
    simulated: bool
    machine: dict[str, Any]
    outcomes: dict[Trial, Outcome]
    unknown_calls: int = 0  # in the file, from another release's catalogue

    def operators(self) -> list[str]:
        return list(dict.fromkeys(trial.operator for trial in self.outcomes))

    def text(self) -> str:
        """One line for each call, with the dtypes that fared alike together."""
        grouped: dict[tuple[str, int], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for trial, outcome in self.outcomes.items():
            grouped[trial.operator, trial.call][json.dumps(outcome)].append(trial.dtype)
        lines = []
        for (operator, index), groups in grouped.items():
            entry = catalogue.entries()[operator]
            call = {
                "operator": operator,
                "arguments": catalogue.signature(entry.calls[index]),
                "control": entry.control,
            }
            answers = [{"dtypes": dtypes, **json.loads(outcome)} for outcome, dtypes in groups.items()]
            lines.append(json.dumps({**call, "outcomes": answers}, separators=(",", ":")))
        head = {"format": FORMAT, "version": VERSION, "drynpu": __version__, "simulated": self.simulated}
        start = json.dumps({**head, "machine": self.machine}, indent=1).removesuffix("\n}")
        return start + ',\n "calls": [\n' + ",\n".join(lines) + "\n]}\n"


def read_bytes(path: Path) -> bytes:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise DrynpuError(f"the recording {path} is not a plain file. Give the file that `drynpu record` wrote.")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise DrynpuError(f"cannot read the recording {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise DrynpuError(f"{path} is no recording: it has more than {MAX_BYTES >> 20} MiB.")
    return data


def parse(data: bytes, path: Path) -> Recording:
    cure = "Copy it again, or make it anew with `drynpu record`."
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        why = (
            f"{error.msg}, at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else "it is no JSON text"
        )
        raise DrynpuError(f"the recording {path} is damaged: {why}. {cure}") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise DrynpuError(f"{path} is no recording. Give a file that `drynpu record` wrote.")
    version = content.get("version")
    if type(version) is int and version > VERSION:
        raise DrynpuError(
            f"the recording {path} is of version {version}, and this drynpu reads version {VERSION}. Upgrade drynpu."
        )
    if fault := "version" if (type(version), version) != (int, VERSION) else next(_faults(content, _SHAPE, ""), ""):
        raise DrynpuError(f"the recording {path} is damaged: {fault.lstrip('.')} is missing or wrong. {cure}")
    return _recording(content)


def read(path: Path) -> Recording:
    return parse(read_bytes(path), path)


def _faults(value: Any, shape: Any, place: str) -> Iterator[str]:
    kind: Any = shape if isinstance(shape, type) else type(shape)
    if type(value) is not kind or (isinstance(shape, str) and not re.fullmatch(shape, value)):
        yield place
    elif isinstance(shape, list):
        for index, item in enumerate(value):
            yield from _faults(item, shape[0], f"{place}[{index}]")
    elif isinstance(shape, dict):
        for key, part in shape.items():
            if (name := key.removesuffix("?")) == key or name in value:
                yield from _faults(value.get(name), part, f"{place}.{name}")


def _known(fields: Mapping[str, Any], shape: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name.isidentifier() and {name, f"{name}?"} & shape.keys()}


def _recording(content: Mapping[str, Any]) -> Recording:
    found = Recording(content["simulated"], _known(content["machine"], _SHAPE["machine"]), {})  # type: ignore[arg-type]
    for call in content["calls"]:
        entry = catalogue.entries().get(call["operator"])
        signatures = [catalogue.signature(each) for each in entry.calls] if entry else []
        if call["arguments"] not in signatures:
            found.unknown_calls += 1
            continue
        for answer in call["outcomes"]:
            outcome = _known(answer, _OUTCOME)
            found.simulated |= "rule" in outcome  # only a dry run names one
            for dtype in outcome.pop("dtypes"):
                if dtype in catalogue.DTYPES or dtype == catalogue.TRANSPOSED:
                    found.outcomes[Trial(call["operator"], signatures.index(call["arguments"]), dtype)] = outcome
    return found
