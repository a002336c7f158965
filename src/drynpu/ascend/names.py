"""The names that the vendor's package has, so that one we lack can be told from a misspelling."""

from functools import cache
from pathlib import Path


@cache
def _listed() -> frozenset[str]:
    lines = Path(__file__).with_name("names.txt").read_text(encoding="utf-8").splitlines()
    return frozenset(line for line in lines if not line.startswith("#"))


def is_vendor_module(name: str) -> bool:
    return f"{name}/" in _listed()


def is_vendor_name(name: str) -> bool:
    """Whether a dotted name is a module or attribute of the vendor's package."""
    return name in _listed() or f"{name}*" in _listed() or is_vendor_module(name)


def vendor_exports(module: str) -> list[str]:
    """The `__all__` of `torch_npu.npu` or a module under it; empty where the vendor has none."""
    starred = (line[:-1].rpartition(".") for line in _listed() if line.endswith("*"))
    return sorted(name for parent, _, name in starred if parent == module)


def vendor_members(module: str) -> list[str]:
    names = (line.rstrip("*/").rpartition(".") for line in _listed())
    return sorted(name for parent, _, name in names if parent == module)
