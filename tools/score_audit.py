"""How often the audit, and a plain search for the API's last name, agree with labels on direct or not direct.

python tools/score_audit.py TEST_FOLDER LABELS.tsv    (with the columns `api` and `coverage`)
"""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path


def main(suite: str, labels: str) -> None:
    with open(labels, encoding="utf-8", newline="") as file:
        is_direct = {row["api"]: row["coverage"] == "direct" for row in csv.DictReader(file, delimiter="\t")}
    command = [sys.executable, "-m", "drynpu", "audit", *is_direct, "--tests", suite, "--format", "json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    audited = {result["api"]: result["coverage"] == "direct" for result in json.loads(done.stdout)["results"]}
    words = {word for file in Path(suite).rglob("*.py") for word in re.findall(rb"\w+", file.read_bytes())}
    searched = {api: api.rpartition(".")[2].encode() in words for api in is_direct}
    for name, answers in (("audit", audited), ("search", searched)):
        agreed = sum(answers[api] == label for api, label in is_direct.items())
        print(f"{name}: {agreed} of {len(is_direct)} ({agreed / len(is_direct):.0%})")
    sys.exit(done.returncode)


if __name__ == "__main__":
    main(*sys.argv[1:])
