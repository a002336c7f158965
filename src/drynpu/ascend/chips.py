"""The chips that can be simulated: the Atlas A2 family."""

import re
from dataclasses import dataclass

from drynpu.errors import DrynpuError

_MIB = 2**20


@dataclass(frozen=True)
class Chip:
    model: str
    soc_version: int
    memory: int
    cube_cores: int = 20
    vector_cores: int = 40
    l2_cache: int = 192 * _MIB

    @property
    def name(self) -> str:
        return f"Ascend{self.model}"


# Memory is as seen in public output, or else nominal. Cores and cache were seen for the 910B3 alone, and
# stand in for the others.
CHIPS = (
    Chip("910B1", 220, 65536 * _MIB),
    Chip("910B2", 221, 62420 * _MIB),
    Chip("910B2C", 222, 62432 * _MIB),
    Chip("910B3", 223, 62420 * _MIB),
    Chip("910B4", 224, 32768 * _MIB),
    Chip("910B4-1", 225, 65536 * _MIB),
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
    raise DrynpuError(f"unknown chip {name!r}{why}. Choose one of {', '.join(chip.model for chip in CHIPS)}.")
