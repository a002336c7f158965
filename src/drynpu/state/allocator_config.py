"""`PYTORCH_NPU_ALLOC_CONF`: the allocator's options, and the cap on each card's memory."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from types import SimpleNamespace
from typing import NamedTuple

from drynpu import core, enforce
from drynpu.errors import say

_VARIABLES = ("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_MIB = 2**20

fractions: dict[int, float] = {}
state = SimpleNamespace(expandable=False, pinned_expandable=False)
out_of_memory_observers: list[Callable[[int, int], object]] = []  # of the card, and the bytes asked for


class _Values(NamedTuple):
    """What an option takes. A value of one that torch parses is a ValueError, and of the vendor's a RuntimeError."""

    takes: Callable[[str], object]
    complaint: str
    rule: str = "allocator-value"


def _number_in(lowest: float, highest: float = float("inf")) -> Callable[[str], bool]:
    return lambda text: bool(re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?", text)) and lowest <= float(text) <= highest


def _whole_in(lowest: int, highest: int) -> Callable[[str], bool]:
    return lambda text: text.isdecimal() and lowest <= int(text) <= highest


def _are_powers_of_two(text: str) -> bool:
    counts = re.findall(r":([^,\]]*)", text) if text.startswith("[") else [text]
    return all(count.isdecimal() and int(count).bit_count() <= 1 for count in counts)


_is_bool = ("True", "False").__contains__
_SWITCH = _Values(_is_bool, "Expected a single True/False argument for {key}")
_TORCHS_SWITCH = _Values(_is_bool, "Expected 'True' or 'False' for {key}", "allocator-option")
_TORCHS_SIZE = _Values(_number_in(0), "{key} takes a number", "allocator-option")
_SPLIT_SIZE = _Values(_number_in(20), "CachingAllocator option {key} too small, must be >= 20", "allocator-option")
# Ascend/pytorch, NPUAllocatorConfig.cpp, and torch's AllocatorConfig.cpp
_OPTIONS = {
    **dict.fromkeys(("expandable_segments", "pinned_use_background_threads"), _TORCHS_SWITCH),
    **dict.fromkeys(("max_split_size_mb", "max_non_split_rounding_mb"), _SPLIT_SIZE),
    **dict.fromkeys(
        ("large_segment_size_mb", "pinned_max_round_threshold_mb", "pinned_max_cached_size_mb"), _TORCHS_SIZE
    ),
    **dict.fromkeys(("pin_memory_expandable_segments", "pinned_mem_register", "multi_stream_lazy_reclaim"), _SWITCH),
    **dict.fromkeys(("release_lock_on_npumalloc", "throw_on_npumalloc_oom"), _SWITCH),
    "pinned_reserve_segment_size_mb": _TORCHS_SIZE,
    "garbage_collection_threshold": _Values(
        lambda text: _number_in(0, 1)(text) and float(text) % 1,
        "{key} is invalid, set it in (0.0, 1.0)",
        "allocator-option",
    ),
    "roundup_power2_divisions": _Values(
        _are_powers_of_two, "For roundups, the divisions has to be power of 2", "allocator-option"
    ),
    "base_addr_aligned_kb": _Values(_whole_in(0, 16), "CachingAllocator option {key} error, must be [0~16]"),
    "segment_size_mb": _Values(_whole_in(20, 512), "CachingAllocator option {key} error, must be [20, 512]"),
    "page_size": _Values("1g".__eq__, "Unsupported page_size value"),
    "per_process_memory_fraction": _Values(_number_in(0, 1), "{key} is invalid, set it in [0.0, 1.0]"),
}
_MODELLED = {"expandable_segments", "max_split_size_mb", "per_process_memory_fraction"}
WHILE_RUNNING = {
    *(*_MODELLED, "max_non_split_rounding_mb", "release_lock_on_npumalloc", "throw_on_npumalloc_oom"),
    *("pinned_max_round_threshold_mb", "pinned_max_cached_size_mb"),
}


def set_fraction(card: int, fraction: float) -> None:
    core.native.set_memory_fraction(card, fraction)
    fractions[card] = fraction


def parse(text: str, settable: Collection[str] = _OPTIONS) -> dict[str, str]:
    """Refuses as the card does. If the run goes on, it does so without that option."""
    options = {}
    # A value in brackets is a list, with commas of its own.
    for item in re.findall(r"(?:\[[^\]]*\]|[^,])+", re.sub(r"\s", "", text)):
        key, colon, value = item.partition(":")
        if key not in _OPTIONS:
            enforce.refuse("allocator-option", detail=f"Unrecognized key '{key}' in NPU allocator config")
        elif key not in settable:
            enforce.refuse("allocator-option", detail=f"_set_allocator_settings() unsupported setting: {key}")
        elif not colon:
            enforce.refuse("allocator-option", detail=f"Expected ':' after {key}")
        elif not (values := _OPTIONS[key]).takes(value):
            enforce.refuse(values.rule, detail=f"{values.complaint.format(key=key)}, not {value!r}")
        else:
            options[key] = value
    is_expandable = options.get("expandable_segments", str(state.expandable)) == "True"
    if is_expandable and options.keys() & {"max_split_size_mb", "garbage_collection_threshold"}:
        conflict = "`max_split_size_mb` or `garbage_collection_threshold`, cannot be enabled with `expandable_segments`"
        enforce.refuse("allocator-value", detail=conflict)
    if others := [key for key in options if key not in _MODELLED]:
        say(f"{_VARIABLES[0]}: not modelled, so memory statistics may differ from the card's: {', '.join(others)}")
    return options


def apply(options: dict[str, str], cards: Iterable[int]) -> None:
    state.expandable = options.get("expandable_segments", str(state.expandable)) == "True"
    state.pinned_expandable |= options.get("pin_memory_expandable_segments") == "True"
    max_split = min(int(float(options["max_split_size_mb"]) * _MIB), 2**62) if "max_split_size_mb" in options else -1
    for card in cards:
        core.native.configure_allocator(card, state.expandable, max_split)
        if "per_process_memory_fraction" in options:
            set_fraction(card, float(options["per_process_memory_fraction"]))


def apply_from_environment(cards: Iterable[int]) -> None:
    texts = [text for text in map(core.variable, _VARIABLES) if text is not None]
    if len(texts) > 1:
        enforce.refuse("allocator-value", detail=f"Both {' and '.join(_VARIABLES)} have been set, please set only one")
    apply(parse(texts[0] if texts else ""), cards)
