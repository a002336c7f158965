import pytest

from drynpu import core, enforce
from drynpu.findings.policy import Policy


@pytest.fixture(autouse=True)
def without_the_rules_that_differ_on_purpose(monkeypatch):
    monkeypatch.setattr(enforce, "policy", lambda: Policy(frozenset({"channels-last", "float64-downcast"}), False))
    core.native.forget_verdicts()
