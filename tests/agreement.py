"""What a call meets, as a run that keeps going would report it."""

from collections import Counter
from unittest import mock

from drynpu import core
from drynpu.findings import locate, record


def findings_of(function, *args):
    """The result, and how often each rule was met, by its subject and places."""
    found = Counter()

    def add(rule, subject, message, traced=()):
        if rule.name != "inductor-needs-triton":  # which is about compiling, and no call
            found[rule.name, subject, locate.places(traced)] += 1
        return rule.has_result

    remembered = core.native.remember_verdicts(False)  # the core counts repeats on its own
    try:
        with mock.patch.object(record, "add", add):
            return function(*args), dict(found)
    finally:
        core.native.remember_verdicts(remembered)
