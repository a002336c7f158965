"""Comparing CANN versions, which are spelt 8.0.0, 8.1.RC1, 8.0.T5 or 8.2.RC1.alpha002."""

from __future__ import annotations

import re

from drynpu.state.properties import get_cann_version

_VERSION = re.compile(r"(\d+)\.(\d+)\.(T|RC|)(\d+)([.-]?(?:alpha|beta)\.?\d+)?", re.IGNORECASE)


def _order(version: str) -> tuple[int, ...]:
    match = _VERSION.fullmatch(version)
    if not match:
        raise RuntimeError(f"{version!r} is not a CANN version, such as 8.1.RC1 or 8.5.0")
    major, minor, stage, number, preview = match.groups()
    return int(major), int(minor), ("T", "RC", "").index(stage.upper()), int(number), preview is None


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    current = get_cann_version(module)
    return bool(current) and _order(current) >= _order(version)
