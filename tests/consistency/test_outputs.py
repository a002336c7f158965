import os

import pytest

FILES = {
    "apis.csv": "api,owner\ntorch.flip,me\n",
    "suite/test_flip.py": "import torch\ndef test_flip():\n    assert torch.flip(load('https://me:hunter22@host/x'))\n",
    "mine.py": "import torch\n",
    "docs/torch.md": "|API|Supported|\n|--|--|\n|torch.flip|Yes|\n",
}
READERS = {
    "apis.csv": ["support", "--from", "apis.csv"],
    "suite/test_flip.py": ["audit", "torch.flip", "--tests", "suite"],
    "mine.py": ["verify", "torch.flip", "--test-file", "mine.py"],
    "docs/torch.md": ["support", "torch.flip", "--docs", "docs"],
}


@pytest.fixture(autouse=True)
def folder(write_files, tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, FILES))


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("file", FILES)
def test_an_input_is_never_the_output(file, link, command, tmp_path):
    if link:
        link(file, "report.txt")
    assert "would overwrite an input" in command(*READERS[file], "-o", "report.txt" if link else file, status=2).stderr
    assert (tmp_path / file).read_text() == FILES[file]


def test_a_report_in_the_suite_is_rewritten_with_its_permissions_and_no_secret(command, tmp_path):
    report = tmp_path / "suite/report.json"
    report.touch(0o600)
    command(*READERS["suite/test_flip.py"], "-o", report)
    assert "https://me:***@host/x" in report.read_text() and "hunter22" not in report.read_text()
    assert report.stat().st_mode & 0o777 == 0o600
