"""How often the audit, and two trivial answers, agree with labels on direct or not direct.

python tools/score_audit.py TEST_FOLDER LABELS.tsv [--trace]    (with the columns `api` and `coverage`)
"""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path


def main(suite: str, labels: str, *options: str) -> None:
    lines = [line for line in Path(labels).read_text(encoding="utf-8").splitlines() if not line.startswith("#")]
    is_direct = {row["api"]: row["coverage"] == "direct" for row in csv.DictReader(lines, delimiter="\t")}
    command = [sys.executable, "-m", "drynpu", "audit", *is_direct, "--tests", suite, "--format", "json", *options]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    words = {word for file in Path(suite).rglob("*.py") for word in re.findall(rb"\w+", file.read_bytes())}
    answers = {
        "audit": {result["api"]: result["coverage"] == "direct" for result in json.loads(done.stdout)["results"]},
        "a search for the name": {api: api.rpartition(".")[2].encode() in words for api in is_direct},
        "never direct": dict.fromkeys(is_direct, False),
    }
    for name, answer in answers.items():
        agreed = sum(answer[api] == label for api, label in is_direct.items())
        print(f"{name}: {agreed} of {len(is_direct)} ({agreed / len(is_direct):.0%})")
    sys.exit(done.returncode)


if __name__ == "__main__":
    main(*sys.argv[1:])
