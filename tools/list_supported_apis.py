"""Writes src/drynpu/ascend/support.tsv from a clone of Ascend/pytorch, with the facts of each release of torch.

python tools/list_supported_apis.py PYTORCH_CLONE
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from drynpu.ascend.support import TABLE_FILE, as_tsv
from drynpu.ascend.support_docs import read_docs

# For each release, the newest branch that has its pages.
PAGES = {
    "2.7": ("master", "docs/zh/api/native_api"),
    "2.8": ("v2.7.1-26.0.0", "docs/zh/native_apis"),
    "2.9": ("v2.7.1-26.1.0", "docs/zh/native_apis"),
    "2.10": ("v2.7.1-26.1.0", "docs/zh/native_apis"),
    "2.11": ("master", "docs/zh/api/native_api"),
    "2.12": ("master", "docs/zh/api/native_api"),
    "2.13": ("master", "docs/zh/api/native_api"),
}


def main(clone: str) -> None:
    def git(*arguments: str) -> bytes:
        return subprocess.run(["git", "-C", clone, *arguments], stdout=subprocess.PIPE, check=True).stdout

    tables = []
    for release, (branch, pages) in PAGES.items():
        commit = git("for-each-ref", "--count=1", "--format=%(objectname)", f"refs/**/{branch}").decode()[:9]
        with tempfile.TemporaryDirectory() as scratch:
            subprocess.run(["tar", "-x", "-C", scratch], input=git("archive", commit, pages), check=True)
            table = read_docs(Path(scratch, pages), release)
        assert table.release == release, f"{branch} has no pages for {release}"
        folder = Path(table.source).name
        table.source = f"Ascend/pytorch at {commit}, {pages}/{folder} (Huawei, CC BY 4.0; facts extracted)"
        tables.append(table)
        print(f"{release}: {len(table.listings)} APIs")
    TABLE_FILE.write_text(as_tsv(tables), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
