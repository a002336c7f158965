"""The chips that can be simulated. Each file in `data/families` holds one family."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from drynpu.errors import DrynpuError

DATA = Path(__file__).with_name("data")


@dataclass(frozen=True)
class Chip:
    family: Path
    model: str
    soc_version: int
    memory_mib: int
    cube_cores: int
    vector_cores: int
    l2_cache_mib: int
    per_board: int = 1  # chips on what npu-smi calls one NPU

    @property
    def name(self) -> str:
        return f"Ascend{self.model}"

    @property
    def memory(self) -> int:
        return self.memory_mib * 2**20


CHIPS = tuple(
    Chip(family, **fields)
    for family in sorted(DATA.glob("families/*.json"))
    for fields in json.loads(family.read_bytes())["chips"]
)
DEFAULT_CHIP = "910B3"


def _bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).upper().removeprefix("ASCEND")


def find_chip(name: str) -> Chip:
    """The chip called `name`, in any letter case and with or without "Ascend"."""
    for chip in CHIPS:
        if _bare(chip.model) == _bare(name):
            return chip
    why = " (plain 910B is the older generation, which is not simulated)" if _bare(name) == "910B" else ""
    why = why or (" (that is a family, the Atlas A3)" if _bare(name) in ("A3", "910C", "91093") else "")
    raise DrynpuError(f"unknown chip {name!r}{why}. Choose one of {', '.join(chip.model for chip in CHIPS)}.")
