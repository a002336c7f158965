"""Compares the overlay with the vendor's published signatures, and with the names that projects use.

python tools/check_surface.py PYTORCH_CHECKOUT [USAGE_TSV]

Exits with 1 if a signature differs, if fewer than 150 of the names under torch_npu.npu work, or if fewer than 95% of
the names that two or more projects use exist.
"""

import ast
import csv
import importlib
import inspect
import json
import re
from collections import defaultdict
from pathlib import Path

import click

import drynpu

ROOT = Path(__file__).parents[1]
SIGNATURES = ROOT / "tests/device/signatures.json"
PREFIXES = ("torch_npu.npu.", "torch_npu.multiprocessing.")
LEAST_WORKING, LEAST_USED_PERCENT = 150, 95
# What the rows of a usage table mean that are not dotted names.
USES = {
    'device:"npu"': lambda torch: torch.ones(1, device="npu").is_npu,
    'backend:"hccl"': lambda torch: torch.distributed.is_backend_available("hccl"),
    "import torch_npu": lambda torch: importlib.import_module("torch_npu"),
    "Tensor/Module.npu()": lambda torch: torch.nn.Linear(1, 1).npu()(torch.ones(1).npu()).is_npu,
    "Tensor.is_npu": lambda torch: not torch.ones(1).is_npu,
}


def find(name):
    """Raises AttributeError or ImportError for a name that is not there."""
    first, *rest = name.split(".")
    found = importlib.import_module(first)
    for index, part in enumerate(rest):
        # torch.npu.mstx is a class, which hides the module of that name.
        if (inspect.ismodule(found) and not hasattr(found, part)) or rest[index : index + 2] == [part, part]:
            found = importlib.import_module(f"{found.__name__}.{part}")
        else:
            found = getattr(found, part)
    return found


def without_annotations(signature):
    """Names, order, kinds and defaults, as text."""
    # A default such as <function f> is not Python.
    quoted = re.sub(r"<([\w.]+ [\w.]+)( at 0x\w+)?>", r"'<\1>'", signature)
    arguments = ast.parse(f"def f{quoted}: pass").body[0].args
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"({ast.unparse(arguments)})"


def signature_of(found):
    signature = inspect.signature(found)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return without_annotations(str(inspect.Signature(parameters)))


def refuses(found):
    """Whether it is one of the stand-ins for what needs hardware."""
    return getattr(found, "__module__", None) in ("drynpu.npu.hardware", "drynpu.missing")


def compare(expected):
    """The names by outcome: working, refusing, missing or different."""
    outcomes = defaultdict(list)
    for name, signature in expected.items():
        try:
            found = find(name)
        except (AttributeError, ImportError):
            outcomes["missing"].append(name)
            continue
        if (ours := signature_of(found)) != signature:
            outcomes["different"].append(f"{name}: ours is {ours}, the vendor's is {signature}")
        else:
            outcomes["refusing" if refuses(found) else "working"].append(name)
    return outcomes


def outcome_of_use(symbol):
    import torch

    if symbol.startswith("env:"):
        manual = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
        return "documented variables" if re.search(rf"`{symbol[4:]}\b", manual) else "missing"
    try:
        if symbol in USES:
            return "working" if USES[symbol](torch) else "missing"
        return "refusing" if refuses(find(symbol)) else "working"
    except (AttributeError, ImportError):
        return "missing"


def show(title, outcomes):
    counts = ", ".join(f"{len(names)} {outcome}" for outcome, names in sorted(outcomes.items()) if names)
    click.echo(f"{title}: {sum(map(len, outcomes.values()))} in all; {counts}")
    for outcome in ("different", "missing"):
        for name in sorted(outcomes[outcome]):
            click.echo(f"    {outcome}: {name}")


@click.command(help=__doc__)
@click.argument("checkout", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("usage", required=False, type=click.File(encoding="utf-8"))
@click.option("--write", is_flag=True, help="Also rewrite the signatures that the tests hold.")
def main(checkout, usage, write):
    try:
        schema = json.loads((checkout / "test/torch_npu_schema.json").read_bytes())
    except (OSError, ValueError) as error:
        raise click.ClickException(f"{checkout} is not a checkout of Ascend/pytorch: {error}") from None
    rows = list(csv.DictReader(usage, delimiter="\t")) if usage else []
    if usage and not (rows and all(row.get("symbol") and (row.get("projects") or "").isdecimal() for row in rows)):
        raise click.ClickException(f"{usage.name} needs the tab-separated columns symbol and projects")
    expected = {name: without_annotations(schema[name]["signature"]) for name in schema if name.startswith(PREFIXES)}
    if write:
        SIGNATURES.write_text(json.dumps(expected, indent=0, sort_keys=True) + "\n", encoding="utf-8")
    drynpu.activate()
    met = True
    for prefix, least in zip(PREFIXES, (LEAST_WORKING, 0), strict=True):
        outcomes = compare({name: signature for name, signature in expected.items() if name.startswith(prefix)})
        show(f"The schema's names under {prefix[:-1]}", outcomes)
        met &= not outcomes["different"] and len(outcomes["working"]) >= least
    if symbols := [row["symbol"] for row in rows if int(row["projects"]) >= 2]:
        outcomes = defaultdict(list)
        for symbol in symbols:
            outcomes[outcome_of_use(symbol)].append(symbol)
        percent = 100 * (1 - len(outcomes["missing"]) / len(symbols))
        show(f"Names that two or more projects use ({percent:.1f}% exist)", outcomes)
        met &= percent >= LEAST_USED_PERCENT
    raise SystemExit(0 if met else 1)


if __name__ == "__main__":
    main()
