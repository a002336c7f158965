"""One odd file is read within the limits, or else skipped and counted. The other files get their answer."""

import os
import subprocess

import pytest

from drynpu.consistency.audit import coverage, reading
from drynpu.consistency.audit.coverage import Suite
from helpers import DRYNPU, PLAIN_ENVIRONMENT

GOOD = "import torch\ndef test_flip():\n    assert torch.flip(torch.ones(1), [0]) == 1\n"
TEST = "import torch\ndef test_x():\n    assert helper(torch.flip(1))\n"


def lines(template, count):
    return "".join(template.format(n=n, next=n + 1) + "\n" for n in range(count))


def audited(files, library, write_files, folder):
    suite = Suite(write_files(folder, {"test_good.py": GOOD, **files}), library)
    return {one.file for one in suite.coverage("torch.flip").evidence}, suite.skipped


def chains(length):
    bases = "import torch\nclass C0:\n    def f(self): return torch.flip(1)\n" + lines("class C{next}(C{n}): 0", length)
    return {
        "bases": {"test_x.py": f"{bases}class TestX(C{length}):\n    def test_x(self): assert self.f()\n"},
        "star imports": {f"m{n}.py": f"from m{n + 1} import *" for n in range(length)}
        | {"test_x.py": "from m0 import *\n" + TEST.replace("assert ", "")},
        "aliases": {f"m{n}.py": f"from m{n + 1} import helper" for n in range(length)}
        | {"test_x.py": "from m0 import helper\n" + TEST},
    }


@pytest.mark.parametrize("kind", chains(0))
def test_a_long_chain_is_skipped_and_a_usual_one_followed(kind, library, write_files, tmp_path):
    found, skipped = audited(chains(1500)[kind], library, write_files, tmp_path / "long")
    assert (found, list(skipped)) == ({"test_good.py"}, ["test_x.py"])
    assert audited(chains(40)[kind], library, write_files, tmp_path / "usual") == ({"test_good.py", "test_x.py"}, {})


@pytest.mark.parametrize(
    "source",
    [
        "s = 'a'\n" + "s = s + s\n" * 60,
        "s = 'a'\n" + "s = f'{s}{s}'\n" * 60,
        "import torch\nT = [" + "torch.add, " * 500 + "]\n" + "T = [T, T]\n" * 60,
    ],
    ids=["a string", "an f-string", "a table"],
)
def test_a_value_that_doubles_is_not_computed(source, library, write_files, tmp_path):
    assert audited({"test_x.py": source + TEST}, library, write_files, tmp_path) == ({"test_good.py", "test_x.py"}, {})


def test_a_file_that_takes_too_long_is_skipped(library, write_files, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_SECONDS", 0.3)
    files = {"test_a.py": TEST + lines("    a{n} = lambda: 0", 40_000), "test_z.py": GOOD}
    found, skipped = audited(files, library, write_files, tmp_path)
    assert (found, skipped) == ({"test_good.py", "test_z.py"}, {"test_a.py": "takes more than 0.3 s to read"})


def test_names_that_fan_out_are_not_followed_for_ever(library, write_files, tmp_path, monkeypatch):
    monkeypatch.setattr(coverage, "MAX_STEPS", 20_000)
    everything = " or ".join(f"self.a{n}" for n in range(40))
    source = "import torch\nclass TestX:\n    def f(self): return torch.flip(1)\n    def test_x(self):\n"
    source += lines(f"        self.a{{n}} = {everything}", 40) + "        assert self.a0.f()"
    found, skipped = audited({"test_x.py": source}, library, write_files, tmp_path)
    assert found == {"test_good.py"} and "steps to follow" in skipped["test_x.py"]


def test_folders_that_go_on_and_on_are_skipped(library, write_files, tmp_path):
    found, skipped = audited({"a/" * 150 + "test_x.py": GOOD}, library, write_files, tmp_path)
    assert (found, list(skipped.values())) == ({"test_good.py"}, ["more than 100 folders deep"])


def test_a_file_that_needs_gigabytes_gets_none(write_files, tmp_path):
    write_files(tmp_path, {"test_good.py": GOOD, "test_x.py": "a;" * 4_000_000})
    command = [*DRYNPU, "audit", "torch.flip", "--tests", tmp_path]
    job = subprocess.Popen(command, env=PLAIN_ENVIRONMENT, stdout=subprocess.PIPE, text=True)
    with job:
        said = job.stdout.read()
    assert job.returncode == 0 and "test_good.py:3" in said and "skipped: 1 (test_x.py" in said
    assert "512 MiB" in said or os.uname().sysname != "Linux"
