"""Scores `drynpu verify` on APIs from the vendor's verification commits, with this Python's torch and its suite.

Each API is verified with --emit-test. The emitted test is run as it is, and with the API broken. An API that was
consistent is verified again with a fault planted on the npu alone. Results are kept, so a run can be taken up again.
"""

import argparse
import csv
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import time
import zlib
from pathlib import Path

TOOLS = Path(__file__).resolve().parent
DRYNPU = [sys.executable, "-m", "drynpu"]
FAULTS = ("wrong", "raises", "skips", "wrong")
TIMEOUT = 180  # three times the default, so that a busy machine does not decide a verdict


def apis_of(name: str) -> list[str]:
    """Shuffled, always in the same way, so that the first of them are a random sample."""
    lines = (TOOLS / "verified_apis.tsv").read_text(encoding="utf-8").splitlines()[1:]
    apis = [row["api"] for row in csv.DictReader(lines, delimiter="\t") if row["set"] == name]
    return random.Random(0).sample(apis, len(apis))


def run(command: list[object], folder: Path, fault: str = "") -> subprocess.CompletedProcess[str]:
    variables = dict(os.environ)
    if fault:
        paths = filter(None, [str(TOOLS / "planted_fault"), os.environ.get("PYTHONPATH")])
        variables |= {"PLANTED_FAULT": fault, "PYTHONPATH": os.pathsep.join(paths)}
    return subprocess.run([*map(str, command)], env=variables, cwd=folder, capture_output=True, text=True, check=False)


def verify(api: str, suite: Path, folder: Path, fault: str = "") -> dict:
    report = folder / ("planted.json" if fault else "sound.json")
    emit = [] if fault else ["--emit-test", folder / "test"]
    done = run([*DRYNPU, "verify", api, "--tests", suite, "--timeout", TIMEOUT, "-o", report, *emit], folder, fault)
    if not report.exists():
        return {"verdict": "error", "error": done.stderr[-300:], "emitted_test": None}
    return json.loads(report.read_text(encoding="utf-8"))["results"][0]


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def score(api: str, suite: Path, folder: Path) -> dict:
    folder.mkdir(parents=True, exist_ok=True)
    start, used = time.perf_counter(), cpu_seconds()
    sound = verify(api, suite, folder)
    row = {"api": api, "verdict": sound["verdict"], "seconds": time.perf_counter() - start, "cpu": cpu_seconds() - used}
    row["fault"] = FAULTS[zlib.crc32(api.encode()) % len(FAULTS)]
    fault = f"{row['fault']} {api}"
    if sound["verdict"] == "consistent":
        row["planted"] = verify(api, suite, folder, fault)["verdict"]
    if (emitted := sound["emitted_test"]) and not emitted["skeleton"]:
        test = [*DRYNPU, "run", emitted["file"]]
        row["passes"] = run(test, folder).returncode == 0
        row["notices"] = "FAILED (" in run(test, folder, fault).stderr
    row["timed out"] = any("it hung" in report.read_text(encoding="utf-8") for report in folder.glob("*.json"))
    return row


def summarise(rows: list[dict]) -> bool:
    consistent = [row for row in rows if row["verdict"] == "consistent"]
    emitted = [row for row in rows if "passes" in row]
    # A fault that cannot be planted, as in a class that takes no attribute, ends the run in an error.
    planted = [row for row in consistent if row["planted"] != "error"]
    figures = {
        "consistent": (consistent, rows, 0.7),
        "not inconsistent": ([row for row in rows if row["verdict"] != "inconsistent"], rows, 1),
        "with an emitted test": (emitted, rows, 0.5),
        "emitted tests that pass": ([row for row in emitted if row["passes"]], emitted, 1),
        "emitted tests that fail with the fault": ([row for row in emitted if row["notices"]], emitted, 1),
        "planted faults convicted": ([row for row in planted if row["planted"] == "inconsistent"], planted, 0.9),
    }
    is_met = True
    for name, (good, among, least) in figures.items():
        is_met &= len(good) >= least * len(among)
        print(f"{name:40}{len(good):3} of {len(among):3}  {len(good) / max(len(among), 1):4.0%}, wanted {least:.0%}")
        for row in among:
            if row not in good and name != "with an emitted test":
                print(f"    {row['api']}: {row['verdict']}, and with `{row['fault']}` {row.get('planted', '-')}")
    print(f"faults that could not be planted: {[row['api'] for row in consistent if row not in planted]}")
    print(f"with a check that timed out: {[row['api'] for row in rows if row['timed out']]}")
    print(
        *(f"median {key}: {statistics.median(row[key] for row in rows):.1f} s" for key in ("seconds", "cpu")), sep="; "
    )
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("results", type=Path, help="a folder for each API's reports, test and score")
    parser.add_argument("--set", default="held-out", choices=["held-out", "tuning"])
    parser.add_argument("--sample", type=int, metavar="N", help="a random N of the set")
    parser.add_argument("--only", nargs="+", metavar="API", help="these, in place of the set")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no API after so long; exits with 3")
    options = parser.parse_args()
    deadline, rows = time.monotonic() + 60 * options.minutes, []
    for api in options.only or apis_of(options.set)[: options.sample]:
        kept = options.results.resolve() / api / "score.json"
        if not kept.exists():
            if time.monotonic() > deadline:
                sys.exit(3)
            row = score(api, options.suite.resolve(), kept.parent)
            kept.write_text(json.dumps(row), encoding="utf-8")
            print(row, file=sys.stderr)
        rows.append(json.loads(kept.read_text(encoding="utf-8")))
    sys.exit(not summarise(rows))


if __name__ == "__main__":
    main()
