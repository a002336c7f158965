import pytest
from hypothesis import settings

import drynpu
from helpers import PLAIN_ENVIRONMENT  # noqa: F401  (read before activation changes it)
from sweeps import WHOLE

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure():
    drynpu.activate(chip="910B3", devices=2, memory="62420MiB")
    # torch boots the device, which it cannot do from the middle of one of the device's own modules.
    import torch  # noqa: F401


def pytest_collection_modifyitems(config, items):
    if not WHOLE:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture
def allow(monkeypatch):
    """`--allow`, for one test."""
    from drynpu import core, enforce
    from drynpu.findings.policy import Policy

    def allow(*rules):
        policy = Policy(enforce.policy().allowed | {*rules}, False)
        monkeypatch.setattr(enforce, "policy", lambda: policy)
        core.native.forget_verdicts()

    yield allow
    core.native.forget_verdicts()


@pytest.fixture
def every_dtype(allow):
    """For a test of values, which a run that allows these rules still gets."""
    allow(*(f"{kind}-kernel" for kind in ("float64", "complex", "integer", "bool", "half")))
