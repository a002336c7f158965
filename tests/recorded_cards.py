"""Recordings of dry runs that stand in for a card."""

import json
import re

from helpers import DRYNPU, ROOT, run

STAND_IN = {"PYTHONPATH": ROOT / "tests/recording/stand_in"}
RECORD = [*DRYNPU, "run", *DRYNPU, "record"]


def record(path, only="", added=(), removed=(), flags=()):
    rows = json.dumps({"added": added, "removed": removed})
    chosen = ["--only", *only.split()] if only else []
    run(*DRYNPU, "run", *flags, *DRYNPU, "record", "-o", path, *chosen, env={**STAND_IN, "CARD_ROWS": rows})
    return path


def compared(path):
    """The table's rows, without the column for drynpu."""
    done = run(*DRYNPU, "record", "--compare", path, env={"ASCEND_RT_VISIBLE_DEVICES": 7}, status=None)
    rows = re.findall(r"^\| `(\S+)` \| (.*) \| (.*) \| .* \| (.*) \|$", done.stdout, re.MULTILINE)
    assert done.returncode == int(bool(rows)) and ("No difference." in done.stdout) != bool(rows), done.stderr
    return sorted(rows)
