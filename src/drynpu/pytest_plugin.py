"""`pytest --drynpu`. Without the option, this plugin changes nothing and imports nothing of the device."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import pytest

from drynpu.errors import DrynpuError
from drynpu.options import OPTIONS, PYTEST_PREFIX


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("drynpu", "a dry run for the Ascend NPU").addoption
    add("--drynpu", action="store_true", help="Run the tests with a simulated npu device.")
    for option in OPTIONS:
        takes: dict[str, Any] = {"metavar": option.metavar, "action": "append" if option.repeats else "store"}
        takes = takes if option.metavar else {"action": "store_true"}
        add(option.flag(PYTEST_PREFIX), help=f"{option.help} [env: {option.variable}]", **takes)


# This early because a conftest.py usually imports torch, and libraries that look for a card on import.
@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    given = early_config.known_args_namespace
    values = {option.name: getattr(given, f"drynpu_{option.name}") for option in OPTIONS}
    if given.drynpu:
        from drynpu.pytest_session import DryRunSession

        capture = early_config.pluginmanager.getplugin("capturemanager")
        try:
            with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
                early_config.pluginmanager.register(DryRunSession(early_config, values), "drynpu-session")
        except DrynpuError as error:
            raise pytest.UsageError(f"drynpu: {error}") from None
    elif stray := next((option for option in OPTIONS if values[option.name]), None):
        raise pytest.UsageError(f"{stray.flag(PYTEST_PREFIX)} needs --drynpu")
    if os.environ.get("DRYNPU_FINDINGS_DIR"):  # ours, or that of `drynpu run`
        from drynpu.pytest_session import Outcomes

        early_config.pluginmanager.register(Outcomes(), "drynpu-outcomes")
