"""Sweeps run a sample under `make test`, and whole under `make sweeps`."""

import os
import zlib

WHOLE = bool(os.environ.get("TEST_SWEEPS"))


def sampled(names, count, always=()):
    """`always`, and `count` others. A name's checksum picks it, so that a new name hardly changes the sample."""
    names = list(names)
    if WHOLE:
        return names
    chosen = {*always, *sorted(names, key=lambda name: zlib.crc32(str(name).encode()))[:count]}
    return [name for name in names if name in chosen]
