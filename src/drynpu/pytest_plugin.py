"""`pytest --drynpu`. Without the option, this plugin does nothing."""

from __future__ import annotations

import pytest

import drynpu


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("drynpu", "a dry run for the Ascend NPU")
    group.addoption("--drynpu", action="store_true", help="run the tests with a simulated npu device")
    group.addoption("--drynpu-chip", metavar="CHIP", help="the chip to simulate (DRYNPU_CHIP)")
    group.addoption("--drynpu-devices", metavar="N", help="the number of cards (DRYNPU_DEVICES)")
    group.addoption("--drynpu-memory", metavar="SIZE", help="the memory of each card (DRYNPU_MEMORY)")
    group.addoption("--drynpu-force", action="store_true", help="simulate even beside a real card (DRYNPU_FORCE)")


# This early because a conftest.py usually imports torch, and libraries that look for a card on import.
@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    options = early_config.known_args_namespace
    choices = {name: getattr(options, f"drynpu_{name}") for name in ("chip", "devices", "memory", "force")}
    if options.drynpu:
        try:
            drynpu.activate(**choices)
        except drynpu.DrynpuError as error:
            raise pytest.UsageError(f"drynpu: {error}") from None
    elif stray := next((name for name, value in choices.items() if value), None):
        raise pytest.UsageError(f"--drynpu-{stray} needs --drynpu")


def pytest_report_header(config: pytest.Config) -> str | None:
    if not config.option.drynpu:
        return None
    from drynpu.settings import Settings

    return f"drynpu: simulating {Settings.read()}"
