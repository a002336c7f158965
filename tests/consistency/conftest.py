import json
import textwrap

import pytest
from click.testing import CliRunner

from drynpu.cli import main
from drynpu.consistency.audit.library import Library
from drynpu.torch_install import find_torch


@pytest.fixture(scope="session")
def library():
    return Library(find_torch().folder)


@pytest.fixture(scope="session")
def write_files():
    def write(folder, files):
        for name, content in files.items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return folder

    return write


@pytest.fixture(scope="session")
def command():
    """Runs drynpu in this process, which spares a start; its workers are processes all the same."""

    def run(*arguments, status=0):
        done = CliRunner().invoke(main, [str(word) for word in arguments], catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done

    return run


@pytest.fixture(scope="session")
def report_of(command):
    return lambda *arguments, status=0: json.loads(command(*arguments, "--format", "json", status=status).stdout)
