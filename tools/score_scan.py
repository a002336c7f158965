"""Measures `drynpu scan`.

python tools/score_scan.py recall CLONES     the lines of scan_commits.tsv that it finds; CLONES/OWNER/NAME is a clone
python tools/score_scan.py draw SEED PATH... 50 findings at random, with their code, for labelling
"""

import csv
import random
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from drynpu.scan.project import scan


def recall(clones):
    rows = csv.DictReader(Path(__file__).with_name("scan_commits.tsv").read_text().splitlines()[1:], delimiter="\t")
    hits = defaultdict(list)
    for row in rows:
        show = ["git", "-C", Path(clones, row["repository"]), "show", f"{row['commit']}^:{row['file']}"]
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "parent.py")
            file.write_bytes(subprocess.check_output(show))
            found = {finding.line for finding in scan([str(file)]).findings}
            for line in map(int, row["lines"].split()):
                hits[row["commit"]].append(line in found)
                if line not in found:
                    print(f"missed {row['file']}:{line}", file.read_text().split("\n")[line - 1].strip())
    lines = [hit for commit in hits.values() for hit in commit]
    mean = sum(sum(commit) / len(commit) for commit in hits.values()) / len(hits)
    print(f"{sum(lines)} of {len(lines)} lines in {len(hits)} commits; {mean:.0%} as the mean of the commits")


def draw(seed, *paths):
    findings = sorted(scan(paths).findings, key=lambda finding: (finding.file, finding.line, finding.rule))
    print(f"of {len(findings)} findings")
    for finding in random.Random(seed).sample(findings, 50):
        print(f"\n{finding.file}:{finding.line} [{finding.rule}]")
        lines = Path(finding.file).read_text(encoding="utf-8").split("\n")
        for number in range(max(1, finding.line - 4), min(len(lines), finding.line + 3) + 1):
            print(">" if number == finding.line else " ", lines[number - 1])


if __name__ == "__main__":
    {"recall": recall, "draw": draw}[sys.argv[1]](*sys.argv[2:])
