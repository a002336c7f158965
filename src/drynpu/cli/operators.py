"""From an operator's name, as people type it, to what is known of it."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections import defaultdict
from functools import cache

import torch

from drynpu.ascend import observed
from drynpu.ascend.names import is_vendor_name
from drynpu.ascend.operators import SCHEMAS
from drynpu.ascend.profile import Profile
from drynpu.errors import DrynpuError
from drynpu.rules import lookup
from drynpu.rules.lookup import Check, Entry, Verdict

_MAX_LENGTH = 300
_OWNERS = re.compile(
    r"(torch_npu\.)?(torch\.)?(ops\.)?((aten|npu|atb)(::|\.)|(tensor|nn\.functional|nn\.modules\.\w+|nn|f|functional)\.)?"
)
_COLLECTIVES = re.compile(
    r"(?:distributed|dist)\.(?!\w*object)(\w*(?:reduce|gather|scatter|broadcast|all_to|send|recv)\w*)"
)
_OWN_CHECKS = "Ascend/op-plugin, the operator's own checks and page"


@cache
def _overloads() -> dict[str, list[str]]:
    """By operator."""
    found = defaultdict(list)
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        if name.startswith("aten::"):
            found[name.removeprefix("aten::").partition(".")[0]].append(name.removeprefix("aten::"))
    return dict(found)


def _fused(profile: Profile, name: str) -> list[Entry]:
    schemas = [each for each in SCHEMAS if each.namespace != "aten" and name in (each.name, each.overload)]
    if not schemas:  # one that drynpu lacks, or another chip's
        return lookup.entries(profile, [f"npu::{name}"])
    from drynpu.ops.dtype_probe import leading_dtypes
    from drynpu.ops.families import OPERATORS

    found = []
    for schema in schemas:
        full_name, verdicts = f"{schema.namespace}::{schema.overload}", {}
        if leading := leading_dtypes(schema.overload):
            argument, dtypes = leading
            verdicts = dict.fromkeys(lookup.DTYPES, Verdict("refused", _OWN_CHECKS, "fused-arguments", argument))
            verdicts |= dict.fromkeys(dtypes, Verdict("accepted", _OWN_CHECKS, "", argument))
        when = OPERATORS[schema.overload].limits
        checks = [Check("fused-arguments", "error", f"its limits are broken{when and ': '}{when}", _OWN_CHECKS)]
        verdicts = lookup.in_order(verdicts | lookup.by_rows(profile, [full_name]))
        found.append(Entry([full_name], verdicts, [*checks, *lookup.checks_of(profile, full_name)]))
    return found


def _collective(profile: Profile, name: str) -> list[Entry]:
    kind = "reduce_scatter" if "reduce_scatter" in name else "reduce" if "reduce" in name else "any"
    return [Entry([f"torch.distributed.{name}"], lookup.in_order(lookup.by_rows(profile, [f"hccl::{kind}"])))]


def _spellings(name: str, known: list[str]) -> list[str]:
    """Itself, and then what it may stand for: `LayerNorm`, `__matmul__`, `linalg.svd`."""

    def squeezed(text: str) -> str:
        return re.sub(r"[._]", "", text) + "_" * bool(re.search(r"[^_]_$", text))

    like = sorted(
        (each for each in known if squeezed(each.lower()) == squeezed(name)), key=lambda each: each.startswith("_")
    )
    return [name] * (name in known) + like


def look_up(profile: Profile, typed: str) -> list[Entry]:
    if len(typed) > _MAX_LENGTH:
        raise DrynpuError(f"an operator's name has at most {_MAX_LENGTH} characters.")
    text = re.sub(r"\(.*\)", "", unicodedata.normalize("NFKC", typed)).strip("`'\" \t\r\n").lower()
    name = _OWNERS.sub("", text, count=1)
    fused = {schema.name for schema in SCHEMAS if schema.namespace != "aten"}
    operator, _, overload = name.partition(".")
    if operator in fused or (operator.startswith(("npu_", "_npu_")) and is_vendor_name(f"torch_npu.{operator}")):
        return _fused(profile, operator)
    if (collective := _COLLECTIVES.fullmatch(name)) and hasattr(torch.distributed, collective[1]):
        return _collective(profile, collective[1])
    wanted = operator if overload == "default" else name
    if overload and (exact := [each for each in _overloads().get(operator, ()) if each.lower() == wanted]):
        return lookup.entries(profile, exact)
    # The OpInfo of a function comes before that of torch's operator of the same name, if that is how it was typed.
    apis = {api for opinfo in observed.of_opinfos() for api in (opinfo, _without_variant(opinfo))}
    is_functional = bool(re.match(r"(torch\.)?(nn|f|functional)\.", text))
    owners = ["nn.functional.", ""] if is_functional else ["", "nn.functional."]
    api = next((each for owner in owners for each in _spellings(owner + name, sorted(apis))), "")
    operators = _spellings(name, list(_overloads()))
    if not (api or operators):
        close = difflib.get_close_matches(name, [*_overloads(), *fused], n=1)
        hint = "".join(f" Did you mean {match}?" for match in close)
        raise DrynpuError(
            f"unknown operator {typed!r}.{hint} Give a name such as torch.max, F.linear or aten::max.dim."
        )
    return lookup.entries(profile, _overloads()[operators[0]] if operators else [], api)


def _without_variant(opinfo: str) -> str:
    api = opinfo.rpartition(".")[0]
    return (
        opinfo
        if api in ("", "nn.functional", "linalg", "fft", "special", "masked", "signal.windows", "sparse")
        else api
    )
