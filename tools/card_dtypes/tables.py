"""The text of the two tables."""

from collections import defaultdict
from collections.abc import Iterable

from card_dtypes.blame import Blame, forms
from card_dtypes.runs import EVIDENCE, Pair
from card_dtypes.tracing import DTYPES, Use, data_arguments
from vendor_kernels import native_functions

from drynpu.ascend.chips import DATA
from drynpu.ascend.profile import ANY, Layer

_RULES = {"bool": "bool", "float64": "float64", "float16": "half", "bfloat16": "half"}
_RULES |= dict.fromkeys(("complex64", "complex128"), "complex")


def _by_name(pairs: Iterable[Use | Pair]) -> dict[str, list[str]]:
    dtypes = defaultdict(list)
    for name, dtype in sorted(pairs, key=lambda pair: (pair[0], DTYPES.index(pair[1]))):
        dtypes[name].append(dtype)
    return dtypes


def _text(comment: str, rows: Iterable[Iterable[str]]) -> str:
    lines = [f"# {line}" for line in f"{comment}\nWritten by tools/derive_dtypes.py.".splitlines()]
    return "\n".join([*lines, *map("\t".join, rows)]) + "\n"


def _can_be_promoted(overload: str, argument: str) -> bool:
    names = [each.name for each in native_functions()[overload].func.schema_order_arguments()]
    return argument == ANY or (argument != "dtype" and "dtype" in names)


def refusals(blame: Blame, kernels: dict[str, list[str]], release: str) -> str:
    groups = defaultdict(list)
    by_hand = Layer.read(DATA / "tables/limits.tsv").rows  # a report shows more of the card's error
    reported = {Use(row.operator, dtype) for row in by_hand for dtype in row.dtypes if row.argument in (ANY, "self")}
    for overload, dtypes in _by_name(blame.refused - reported).items():
        by_rule = defaultdict(list)
        for dtype in dtypes:
            by_rule[_RULES.get(dtype, "integer") + "-kernel"].append(dtype)
        family = native_functions()[overload].func.name.name.base
        kernel = next((kernels[form][0] for form in (overload, *forms(overload)) if len(kernels[form]) == 1), "")
        for argument in data_arguments(overload):
            unpromoted = "yes" * _can_be_promoted(overload, argument)
            for rule, its_dtypes in by_rule.items():
                groups[family, argument, " ".join(its_dtypes), rule, kernel, "yes", unpromoted].append(overload)
    rows = [(" ".join(overloads), *cells, EVIDENCE) for (_, *cells), overloads in sorted(groups.items())]
    rows += [(name, "", "", "whole", "", "", "", f"the resolved list of {release}") for name in sorted(blame.whole())]
    header = "operators", "argument", "dtypes", "effect", "kernel", "forward_only", "unpromoted", "evidence"
    comment = "Dtypes that a kernel lacks, from runs on cards; then the kernels whose steps here would meet such a row."
    return _text(comment, [header, *rows])


def observations(blame: Blame) -> str:
    accepted, refused = _by_name(blame.accepted), _by_name(blame.refused)
    rows = [
        (f"aten::{name}", " ".join(accepted[name]), " ".join(refused[name]), "", "", "")
        for name in sorted({*accepted, *refused})
    ]
    others = blame.pairs - blame.passed - blame.confirmed
    implied = {pair for pair in others if blame.uses(pair) & blame.refused}
    columns = [_by_name(pairs) for pairs in (blame.passed, blame.confirmed, implied, others - implied)]
    for name, dtypes in _by_name(blame.pairs).items():
        reached = sorted({use.overload for dtype in dtypes for use in blame.uses((name, dtype))})
        rows.append((name, *(" ".join(column[name]) for column in columns), " ".join(reached)))
    comment = (
        f"{EVIDENCE}, by overload and then by OpInfo. `drynpu rules` shows it, and no run reads it.\n"
        "refused: a second source confirms the failure. implied: it reaches a kernel that refuses. unclear: neither."
    )
    return _text(comment, [("name", "accepted", "refused", "implied", "unclear", "reaches"), *rows])
