"""Writes tools/verified_apis.tsv: one API from each verification commit of Ascend/pytorch, dealt into sets.

python tools/list_verified_apis.py PYTORCH_CLONE    (with the torch whose APIs are wanted)

A verification commit changes only tests, and its message lists an API that those tests use. A hash of the name picks
the API and its set, so that nobody chooses what is held out.
"""

import hashlib
import re
import subprocess
import sys
from pathlib import Path

from drynpu.consistency.worker.describe import describe

TABLE = Path(__file__).with_name("verified_apis.tsv")
BRANCHES, SINCE = ("master", "v2.7.1"), "2026-01-01"
NAME = r"(?<![\w/.#])torch(?:\.[A-Za-z_]\w*)+"
LISTED = re.compile(rf"^[\s>|#*\-•\d.、)]*(?:API\W+)?[`*]*({NAME})", re.MULTILINE)
# A contributor adapts PyTorch's test where there is a direct one, and otherwise writes their own.
COVERAGE = {"test_upstream": "direct", "test": "not direct"}
# Commits whose APIs were known before the split. They can only be tuned on.
SEEN = {
    *("7536754fc", "94607eabb", "b2933bc8b", "b994957f7", "ccc58df59", "acc7e9a5c", "68763bb3d", "339c20e39"),
    *("55092bbf3", "7405f967c", "3c08729dc", "987f7a648", "47e23ec2f", "bca2ae164", "f406abb33", "6ab4d960c"),
    *("ccfdd9778", "a4a3557f4"),
}


def git(clone: str, *arguments: str) -> str:
    check = arguments[0] == "log"  # a partial clone cannot show every commit
    return subprocess.run(["git", "-C", clone, *arguments], capture_output=True, errors="replace", check=check).stdout


def digest(text: str) -> int:
    return int(hashlib.sha256(text.encode()).hexdigest(), 16)


def commits(clone: str) -> list[tuple[str, list[str], str]]:
    found = []
    log = git(clone, "log", *BRANCHES, f"--since={SINCE}", "--abbrev=9", "--name-only", "--format=%x01%h%x02%B%x02")
    for entry in log.split("\x01")[1:]:
        commit, message, files = entry.split("\x02")
        subject = message.partition("\n")[0]
        is_tests = files.split() and all(file.startswith(("test/", "test_upstream/")) for file in files.split())
        if not is_tests or not re.search(r"\bAPIs?\b|接口", message, re.IGNORECASE | re.ASCII):
            continue
        added = "\n".join(line for line in git(clone, "show", "--format=", commit).splitlines() if line[:1] == "+")
        words = set(re.findall(r"\w+", added))
        names = {name for name in re.findall(NAME, subject) or LISTED.findall(message) if "npu" not in name}
        used = [name for name in names if name.rpartition(".")[2] in words]
        if apis := [name for name in used if describe(name, False).get("kind", "module") != "module"]:
            folders = {file.partition("/")[0] for file in files.split()}
            found.append((commit, sorted(apis, key=digest), COVERAGE[folders.pop()] if len(folders) == 1 else ""))
    return found


def main(clone: str) -> None:
    rows, taken = [], set()
    for commit, apis, coverage in sorted(commits(clone), key=lambda row: row[0] not in SEEN):
        if taken.isdisjoint(apis):  # otherwise it is the same work, on another branch
            rows.append(
                (apis[0], commit, coverage, "tuning" if commit in SEEN or digest(apis[0]) % 5 < 2 else "held-out")
            )
        taken.update(apis)
    credit = "# Names from the commit messages of Ascend/pytorch (Huawei and contributors, BSD-3-Clause)\n"
    TABLE.write_text(
        credit + "".join("\t".join(row) + "\n" for row in [("api", "commit", "coverage", "set"), *sorted(rows)])
    )
    print({name: sum(row[3] == name for row in rows) for name in ("tuning", "held-out")})


if __name__ == "__main__":
    main(*sys.argv[1:])
