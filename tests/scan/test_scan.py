import json
import re
from pathlib import Path

import pytest

from drynpu.ascend import transfer
from drynpu.scan.project import scan
from helpers import DRYNPU, run

PROGRAM = Path(__file__).with_name("program.txt")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def found(*paths, **options):
    return sorted((Path(one.file).name, one.line, one.rule) for one in scan(paths, **options).findings)


@pytest.mark.parametrize(("after_transfer", "marks"), [(False, ("", "*")), (True, ("*", "!"))])
def test_each_line_gets_the_rule_in_its_comment(after_transfer, marks):
    lines = enumerate(PROGRAM.read_text().splitlines(), 1)
    comments = [(number, re.search(r"  # ([a-z]+-[a-z-]+)([*!]?)$", line)) for number, line in lines]
    expected = [(PROGRAM.name, number, match[1]) for number, match in comments if match and match[2] in marks]
    assert found(str(PROGRAM), transfer=after_transfer) == expected


def test_aliases_are_followed_through_other_files():
    write(
        {
            "pkg/__init__.py": "from .compat import gpu as card",
            "pkg/compat.py": "import torch.cuda as gpu\nfrom torch.cuda import empty_cache as tidy\n"
            "import torch_npu as ops",
            "pkg/star.py": "from .compat import *\ntidy()\nops.npu_made_up()",
            "main.py": "import pkg.compat\nfrom pkg import card\ncard.synchronize()\npkg.compat.tidy()",
            "other.py": "from elsewhere import card\nimport apex\ncard.synchronize()\n"
            "from torch.cuda import *\nStream()",
            "apex.py": "",
        }
    )
    assert found(".") == [
        ("main.py", 3, "cuda-api"),
        ("main.py", 4, "cuda-api"),
        ("other.py", 5, "cuda-api"),
        ("star.py", 2, "cuda-api"),
        ("star.py", 3, "unknown-npu-name"),
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_files_as_they_are_saved(encoding, newline):
    text = "# \u4e2d\u6587 \x0c\n\nx.cuda()\n"
    write({"plain.py": text, "saved.py": text.replace("\n", newline).encode(encoding)})
    plain, saved = scan(["."]).findings
    assert (saved.line, saved.fingerprint) == (3, plain.fingerprint)


def test_the_command_runs_nothing_and_names_what_it_skips():
    write(
        {
            "a/train.py": "open('ran', 'w')\nx.cuda()\nimport triton",
            "a/old.py": "print 'x'",
            "a/binary.py": b"\0\xff\x81",
            "a/deep.py": "x = " + "(" * 500 + "'cuda'" + ")" * 500,
            "a/long.py": "x" + ".cuda()" * 2000,
            "a/.hidden/x.py": "x.cuda()",
            "a/env/pyvenv.cfg": "",
            "a/env/x.py": "x.cuda()",
            "torch.py": "raise SystemExit('imported')",
        }
    )
    env = {"CXX": "false", "DRYNPU_CACHE_DIR": "cache"}
    done = run(*DRYNPU, "scan", "a", "--format", "json", "--report", "base.json", "--report", "page.html", env=env)
    report = json.loads(done.stdout)
    assert report == json.loads(Path("base.json").read_text()) and "train.py:2" in Path("page.html").read_text()
    assert [(one["path"], one["line"]) for one in report["findings"]] == [("train.py", 2), ("train.py", 3)]
    assert "skipped a/old.py: Missing parentheses" in done.stderr and "1 file scanned, 4 skipped" in done.stderr
    assert not Path("ran").exists() and not Path("cache").exists()

    write({"b/train.py": "\n\nx.cuda()\nimport apex"})
    again = [*DRYNPU, "scan", "b", "--baseline", "base.json", "--fail-on", "note"]
    assert run(*again, status=1).stdout.startswith("b/train.py:4\n  note [cuda-package] apex needs CUDA\n")
    assert "train.py:3 no longer occurs" in run(*again, "--allow", "cuda-package").stdout
    assert "does not exist" in run(*DRYNPU, "scan", "c", status=2).stderr


def test_the_table_of_the_transfer():
    assert all(map(transfer.replaces, ["torch.cuda.amp.autocast", "torch.cuda.Stream.wait_event", "torch.cuda"]))
    assert not any(map(transfer.replaces, ["torch.cuda.nvtx.range", "torch.cuda.memory.empty_cache"]))
