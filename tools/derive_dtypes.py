"""Writes the dtypes that each of the card's kernels refuses and accepts, from the vendor's runs of torch's suite.

    PYTHONPATH=tests python tools/derive_dtypes.py PYTORCH_NPU OP_PLUGIN WHEEL

docs/rules.md gives the method. For a newer run, change the objects named in card_dtypes/runs.py.
"""

import argparse
import csv
import pickle
from pathlib import Path

from card_dtypes import tables
from card_dtypes.blame import Blame
from card_dtypes.runs import Runs
from card_dtypes.tracing import Use, trace
from list_host_fallbacks import host_fallbacks
from vendor_kernels import aclnn_kernels, registered, release_of

from drynpu.ascend.chips import DATA
from drynpu.files import write_file, write_whole


def vouched_for() -> set[Use]:
    lines = (Path(__file__).parent / "card_dtypes/vendor_tests.tsv").read_text(encoding="utf-8").splitlines()
    rows = csv.DictReader((line for line in lines if not line.startswith("#")), delimiter="\t")
    return {Use(name, dtype) for row in rows for name in row["operators"].split() for dtype in row["dtypes"].split()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pytorch_npu", type=Path, help="a clone of Ascend/pytorch, with its branch ci-test")
    parser.add_argument("op_plugin", type=Path, help="a checkout of Ascend/op-plugin")
    parser.add_argument("wheel", type=Path, help="a wheel of torch_npu for the installed torch")
    parser.add_argument(
        "--traces", type=Path, help="a file that keeps the traces, which take minutes, for the next time"
    )
    options = parser.parse_args()
    on_card, kernels = registered(options.wheel), aclnn_kernels(options.op_plugin)
    Runs(options.pytorch_npu, ())  # so that a wrong clone fails before the tracing
    if options.traces and options.traces.exists():
        traces = pickle.loads(options.traces.read_bytes())
    else:
        traces = trace(on_card)
        if options.traces:
            write_whole(options.traces, pickle.dumps(traces))
    runs = Runs(options.pytorch_npu, traces.pairs)
    blame = Blame(runs, traces, kernels, on_card, set(host_fallbacks(on_card)), vouched_for())
    write_file(DATA / "tables/dtypes.tsv", tables.refusals(blame, kernels, release_of(options.wheel)))
    write_file(DATA / "observed.tsv", tables.observations(blame))
    print(f"{len(blame.confirmed)} refused and {len(blame.passed)} accepted pairs of an OpInfo and a dtype")
    print(f"{len(blame.refused)} refused and {len(blame.accepted)} accepted pairs of an overload and a dtype")
    for name, dtype in sorted(pair for pair in blame.confirmed if not blame.uses(pair) & blame.refused):
        print(f"put down to no kernel: {name} in {dtype}")


if __name__ == "__main__":
    main()
