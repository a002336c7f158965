import os
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent


def pytest_ignore_collect(config):
    """These tests need libraries that `make test` does not install, so they run only when named."""
    named = (Path(config.invocation_params.dir, word.partition("::")[0]).resolve() for word in config.args)
    return None if any(path.is_relative_to(FOLDER.resolve()) for path in named) else True


def pytest_configure(config):
    # pytest calls this for a conftest.py that it merely passes as well.
    if not pytest_ignore_collect(config) and not os.environ.get("TEST_WITH_MODELS"):
        os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """accelerate keeps its device and precision for the life of the process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
