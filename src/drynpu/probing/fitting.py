"""Tries a recording's rows on the dry run's device, and keeps those that are needed.

A composite fails when one of its steps does, and a row of its own would then say more than the card has shown. But it
needs one where the card's answer for it is not that for its steps.
"""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import torch_npu  # noqa: F401  (it boots the device)
from drynpu import core
from drynpu.ascend.profile import TAKES, Layer, Profile, Row
from drynpu.probing import calls, trials
from drynpu.recording import catalogue
from drynpu.recording.catalogue import Trial
from drynpu.recording.layer import row_from
from drynpu.recording.outcomes import RAN
from drynpu.rules.install import install


def _as_tried(row: Row) -> Row:
    """A call was tried with numbers that do not promote its tensors. Its `out` only follows its inputs."""
    op = calls.overload_named(row.operator)
    alike = {row.argument, *{*row.alike, *calls.operands_of(op)} - {*calls.outs_of(op)}}
    return row._replace(alike=tuple(sorted(alike)))


def _is_composite(row: Row) -> bool:
    return "::" not in row.operator and not calls.has_kernel(calls.overload_named(row.operator), "CPU")


def main(task: dict[str, Any]) -> None:
    proposed = [(_as_tried(row_from(row)), indices, is_latent) for row, indices, is_latent in task["proposed"]]
    # Nothing inside a kernel is judged, so only a composite can be changed by another operator's row.
    tried = {row: indices for row, indices, is_latent in proposed if not is_latent or _is_composite(row)}
    first = Layer([row for row, _, is_latent in proposed if not is_latent])
    rows = defaultdict(list, {operator: [*its_rows] for operator, its_rows in core.profile().under(first).rows.items()})
    steps_first = sorted(tried, key=lambda row: (_is_composite(row), len([*catalogue.entries()[row.operator].steps])))

    def agrees(row: Row) -> bool:
        core.native.forget_verdicts()
        made = (trials.make(Trial(row.operator, index, row.dtypes[0])) for index in tried[row])
        return all((outcome["outcome"] == RAN) == (row.effect == TAKES) for outcome in made)

    def add_if_needed(row: Row) -> None:
        if row not in rows[row.operator] and not agrees(row):
            rows[row.operator].append(row)

    changing = Profile(core.profile().facts, rows)
    with mock.patch.object(core, "profile", lambda: changing):
        install(Profile().under(Layer(steps_first)))
        for row in steps_first:
            add_if_needed(row)
        for row in reversed(steps_first):
            if row in rows[row.operator]:
                rows[row.operator].remove(row)
                add_if_needed(row)
        for row in steps_first:  # one may have relied on a row that has gone since
            add_if_needed(row)
        kept = [[row, agrees(row)] if row in rows[row.operator] else None for row, _, _ in proposed]
    Path(task["answer"]).write_text(json.dumps(kept), encoding="utf-8")
