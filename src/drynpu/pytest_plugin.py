"""`pytest --drynpu`. Without the option, this plugin does nothing and imports nothing of the device."""

from __future__ import annotations

import pytest

from drynpu.errors import DrynpuError

_CHOICES = ("chip", "devices", "memory", "force", "allow", "keep_going", "report", "format")


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("drynpu", "a dry run for the Ascend NPU").addoption
    add("--drynpu", action="store_true", help="run the tests with a simulated npu device")
    add("--drynpu-chip", metavar="CHIP", help="the chip to simulate (DRYNPU_CHIP)")
    add("--drynpu-devices", metavar="N", help="the number of cards (DRYNPU_DEVICES)")
    add("--drynpu-memory", metavar="SIZE", help="the memory of each card (DRYNPU_MEMORY)")
    add("--drynpu-force", action="store_true", help="simulate even beside a real card (DRYNPU_FORCE)")
    add("--drynpu-allow", metavar="RULE", action="append", help="turn a rule off (DRYNPU_ALLOW)")
    add("--drynpu-keep-going", action="store_true", help="record refusals and carry on (DRYNPU_KEEP_GOING)")
    add("--drynpu-report", metavar="FILE", action="append", help="write a .json or .html report (DRYNPU_REPORT)")
    add("--drynpu-format", metavar="text|github", help="how to print findings (DRYNPU_FORMAT)")


# This early because a conftest.py usually imports torch, and libraries that look for a card on import.
@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    options = early_config.known_args_namespace
    if options.drynpu:
        from drynpu.pytest_session import DryRunSession

        try:
            early_config.pluginmanager.register(DryRunSession(options), "drynpu-session")
        except DrynpuError as error:
            raise pytest.UsageError(f"drynpu: {error}") from None
    elif stray := next((name for name in _CHOICES if getattr(options, f"drynpu_{name}")), None):
        raise pytest.UsageError(f"--drynpu-{stray.replace('_', '-')} needs --drynpu")
