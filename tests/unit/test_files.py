import os
import subprocess
import sys
from pathlib import Path

import pytest

from drynpu import DrynpuError
from drynpu.files import refuse_overwriting, write_file


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("suite/deep").mkdir(parents=True)
    Path("elsewhere").mkdir()
    for name in ("list.csv", "suite/deep/test_a.py", "suite/report.json", "elsewhere/test_b.py", "other.json"):
        Path(name).write_text("mine")
    Path("soft").symlink_to("list.csv")
    os.link("list.csv", "hard")
    Path("suite/linked").symlink_to("../elsewhere")
    Path("suite/deep/loop").symlink_to("..")
    return tmp_path


@pytest.mark.parametrize(
    "output", ["list.csv", "soft", "hard", "new/../list.csv", "suite/deep/test_a.py", "elsewhere/test_b.py"]
)
def test_an_input_is_refused_by_any_name(folder, output):
    with pytest.raises(DrynpuError, match="would overwrite an input"):
        refuse_overwriting(Path(output), ["missing", "list.csv", folder / "suite"], [".py"])


@pytest.mark.parametrize("output", ["other.json", "suite/new.py", "suite/report.json", os.devnull])
def test_other_files_may_be_written(folder, output):
    refuse_overwriting(Path(output), ["list.csv", "suite", os.devnull], [".py"])
    write_file(Path(output), "report")
    assert Path("list.csv").read_text() == "mine"


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_a_rewritten_file_keeps_its_permissions_and_its_links(folder, mode):
    os.chmod("list.csv", mode)
    os.utime("list.csv", (0, 0))
    write_file(Path("soft"), "new")
    status = os.stat("list.csv")
    assert (status.st_mode & 0o777, Path("list.csv").read_text(), Path("soft").is_symlink()) == (mode, "new", True)
    assert status.st_mtime > 0


def test_a_link_to_itself_is_an_error(folder):
    Path("loop").symlink_to("loop")
    with pytest.raises(DrynpuError, match="cannot write loop: Too many levels"):
        write_file(Path("loop"), "new")


def test_a_log_that_stdout_appends_to_is_kept(folder):
    program = "import pathlib, drynpu.files; drynpu.files.write_file(pathlib.Path('/dev/stdout'), ' and new')"
    with open("other.json", "a") as log:
        subprocess.run([sys.executable, "-c", program], stdout=log, check=True)
    assert Path("other.json").read_text() == "mine and new"
