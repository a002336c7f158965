"""Runs every OpInfo sample on the device, and counts how often the dry run agrees with the vendor's runs on cards.

    PYTHONPATH=tests python tools/score_dtypes.py

It exits with 1 if under 95% of the refused pairs are refused here, or over 1 in 1,000 of the accepted ones.
"""

import sys
from collections import Counter

import drynpu

drynpu.activate()

from drynpu.ascend.observed import of_opinfos  # noqa: E402
from dtype_samples import refusal_of  # noqa: E402


def main() -> None:
    total, refused = Counter(), Counter()
    for name, seen in of_opinfos().items():
        for verdict, dtypes in (("refused", seen.refused), ("accepted", seen.accepted)):
            for dtype in dtypes:
                rule = refusal_of(name, dtype)
                total[verdict] += 1
                refused[verdict] += bool(rule)
                if bool(rule) != (verdict == "refused"):
                    print(f"{name} in {dtype}: {verdict} on the card, and here {rule or 'accepted'}", flush=True)
    print(f"Caught: {refused['refused']} of {total['refused']}.")
    print(f"False alarms: {refused['accepted']} in {total['accepted']}.")
    sys.exit(refused["refused"] < 0.95 * total["refused"] or refused["accepted"] > total["accepted"] / 1000)


if __name__ == "__main__":
    main()
