"""Reads one note of a support page: the dtypes that it lists, and what kind of restriction it is."""

from __future__ import annotations

import re

from drynpu.ascend.support import FAMILIES, Listing, Restriction

_DTYPE = r"(?:bf16|bfloat16|fp(?:16|32|64)|float(?:16|32|64)|double|u?int(?:8|16|32|64)|bool|complex(?:32|64|128))"
_DTYPES = rf"\s*({_DTYPE}(?:\s*(?:[,、和]|, and|and)\s*{_DTYPE})*)"
_LISTED = re.compile(rf"(?:(?<![不再])支持(?:输出)?|(?<!not )(?<!\w)supports?(?: only)?){_DTYPES}", re.IGNORECASE)
_EXTRA = re.compile(rf"(?:额外支持|additionally supports?){_DTYPES}", re.IGNORECASE)
_EXCLUDED = re.compile(
    rf"(?:暂?不支持|(?:does )?not supports?){_DTYPES}\s*(?:数据类型|类型|data types?)?", re.IGNORECASE
)
_CONDITION = re.compile(r"时|场景|情况|\bwhen\b|\bif\b", re.IGNORECASE)
_CHIP = r"(?:Atlas|Ascend) ?(?:A\d|950\w*)? ?(?:(?:训练|推理)系列产品|(?:training|inference) (?:series )?products)?"
_CHIPS = re.compile(rf"(?:针对|For )?({_CHIP}(?:[、/]{_CHIP})*)[:,]? *", re.IGNORECASE)
_INDICES = re.compile(r"\b(index|indices)\b", re.ASCII)
_TERM = re.compile(r"\[-?\d[\d, -]*\]|\d[\d,]*\d|[\w.=^*-]*\w(?:\(\w*\))?", re.ASCII)
_NO_TERMS = frozenset(["npu", "cpu", "gpu", "cuda", "pytorch", "torchnpu", "api", "tensor", "shape"])
_MAX_TERMS = 12
_TORCH_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64", "double": "float64"}
_VALUES = r"[ -~、和或]+"
# The first that matches names the kind.
_KINDS = {
    "cpu-only": r"仅CPU支持|only (supported )?(on|by) (the )?CPU|CPU only",
    "cpu-fallback": r"回退至CPU|falls? back to (the )?CPU",
    "inference-only": r"仅支持推理|only inference",
    "only": rf"^(当前|属性)?\w+(参数|的值目前在NPU上)?仅?支持(设置为)?{_VALUES}$",
    "unsupported": rf"^暂?不支持{_VALUES}(参数|场景)?$",
    "precision": r"精度|误差|不一致|precision|accuracy",
    "speed": r"性能|performance",
    "setting": r"(通过|手动|需)设置|需设置|use_compatible_impl|环境变量",
    "range": r"范围|非负|取值",
    "shape": r"维|shape|广播|标量|元素个数|dimension",
}


def named_families(text: str) -> list[str]:
    return [family for family in FAMILIES if re.search(rf"(?<![A-Za-z\d]){family}(?![A-Za-z\d])", text)]


def read_notes(listing: Listing, notes: list[str]) -> None:
    """Gives the listing its dtypes, chip by chip, and its restrictions."""
    plain = [re.sub(r"</?term>|\]\([^()]*\)|[`“”\"]", "", note).strip(" -•") for note in notes]
    lists = [note for note in plain if _LISTED.search(note)]
    # An index has dtypes of its own, which are not the API's.
    is_beside_the_data = not all(_INDICES.search(note) for note in lists)
    excluded: dict[str, list[str]] = {family: [] for family in FAMILIES}
    for text in filter(None, plain):
        chips = _CHIPS.match(text)
        families = tuple(named_families(chips[1])) if chips else FAMILIES
        rest = text[chips.end() :] if chips else text
        if not families:  # it is about an older product
            continue
        found = _EXTRA.search(rest) or _LISTED.search(rest)
        lead = rest[: found.start()] if found else ""
        if found and not _CONDITION.search(lead) and not (is_beside_the_data and _INDICES.search(lead)):
            open_to_it = [one for one in families if chips or found.re is _EXTRA or one not in listing.dtypes]
            for family in filter(listing.supported.get, open_to_it):
                before = listing.dtypes.get(family, []) if found.re is _EXTRA else []
                listing.dtypes[family] = list(dict.fromkeys(before + _dtypes(found[1])))
            rest = rest[found.end() :] if open_to_it else rest
        if not (rest := re.sub(r",?例如:$", "", rest).strip(" .。;,")):
            continue
        if lacking := _EXCLUDED.fullmatch(rest):
            kind, terms = "no-dtypes", _dtypes(lacking[1])
            for family in families:
                excluded[family] += terms
        else:
            kind = next((kind for kind, sign in _KINDS.items() if re.search(sign, rest, re.ASCII | re.I)), "other")
            terms = [] if kind.endswith(("-only", "-fallback")) else _terms(rest)
        restriction = Restriction(kind, tuple(terms), families, text)
        if restriction not in listing.restrictions:
            listing.restrictions.append(restriction)
    for family, dtypes in listing.dtypes.items():
        dtypes[:] = [dtype for dtype in dtypes if dtype not in excluded[family]]


def _terms(text: str) -> list[str]:
    """The names and figures, without those of an example."""
    text = re.sub(_CHIP, " ", text.partition(",例如")[0])
    text = re.sub(r"(?:<sup>|\^\{)(\w+)(?:</sup>|\})", r"^\1", re.sub(r"(?<=\d)万", "0000", text))
    words = _TERM.findall(re.sub(r"(?<=[a-z]\d\d),", ", ", text))
    terms = [_TORCH_DTYPES.get(word, word.replace(" ", "")) for word in words if word.lower() not in _NO_TERMS]
    return list(dict.fromkeys(terms))[:_MAX_TERMS]


def _dtypes(text: str) -> list[str]:
    return [_TORCH_DTYPES.get(name, name) for name in re.findall(_DTYPE, text.lower())]
