"""Reads the vendor's support pages, in the three layouts that they have had.

1. One table, a row for each API: name, 是 or 否, notes. There is an English copy of this one.
2. A section for each API, with a line that says 是 or 否.
3. A section for each API, with a table of ✔ and ✘ for each product family.
"""

from __future__ import annotations

import html
import re
from collections.abc import Iterator
from pathlib import Path

from drynpu.ascend.support import FAMILIES, Listing, SupportTable, nearest_release
from drynpu.ascend.support_notes import named_families, read_notes
from drynpu.errors import DrynpuError

MAX_PAGE_SIZE = 16 * 2**20
_MAX_LINE = 4000

_LINK = re.compile(r"\[([^\]]*)\]\(([^)]*)\)")
_FIELD = re.compile(r"\*\*(原生文档|是否支持|支持情况|限制与说明|NPU ?形式名称)\*\*:?(.*)")
_HEADING = re.compile(r"(?:#{1,6} |> *<font[^>]*>)(.*)")
_NAME = re.compile(r"[A-Za-z_]\w*(?:\.\w+)+", re.ASCII)
_YES, _NO = ("是", "✔", "✓", "√", "yes"), ("否", "✘", "✗", "×", "no")  # noqa: RUF001
_PUNCTUATION = str.maketrans("，：；", ",:;")  # noqa: RUF001


def read_docs(folder: Path, torch_version: str = "") -> SupportTable:
    """`folder` holds the pages of one release, or lies above those of several; torch's is then preferred."""
    if not folder.exists():
        raise DrynpuError(f"--docs: {folder} does not exist. Give docs/zh/api/native_api of Ascend/pytorch.")
    release = _release_folder(folder, torch_version) if folder.is_dir() else folder
    pages = sorted(release.rglob("*.md")) if release.is_dir() else [release]
    if release != folder:
        pages += sorted(release.parent.glob("private_apis.md"))
    texts = {page: _read(page) for page in pages if page.is_file()}
    # Pages from before the 950DT say nothing about it.
    families = FAMILIES if any("950DT" in text for text in texts.values()) else FAMILIES[:2]
    listings: dict[str, Listing] = {}
    for page, text in texts.items():
        for listing, notes in _listings(text, page.name, families):
            if listing.api and listing.supported and listing.api not in listings:
                read_notes(listing, notes)
                listings[listing.api] = listing
    if not listings:
        raise DrynpuError(
            f"--docs: none of the {len(texts)} Markdown pages in {folder} is a support table. "
            "Give docs/zh/api/native_api of Ascend/pytorch, or one of its pytorch_* folders."
        )
    return SupportTable(str(release), list(listings.values()), _release_of(release))


def _release_of(folder: Path) -> str:
    return ".".join(re.findall(r"\d+", folder.name)[:2]) if folder.name.startswith("pytorch_") else ""


def _release_folder(folder: Path, torch_version: str) -> Path:
    found = sorted((path for path in folder.rglob("pytorch_[0-9]*-*") if path.is_dir()), key=lambda p: "zh" in p.parts)
    by_release = {_release_of(path): path for path in found}
    return by_release[nearest_release(by_release, torch_version)] if found else folder


def _read(page: Path) -> str:
    try:
        if page.stat().st_size > MAX_PAGE_SIZE:
            raise DrynpuError(f"--docs: {page} is larger than {MAX_PAGE_SIZE // 2**20} MiB, so it is no support page.")
        raw = page.read_bytes()
    except OSError as error:
        raise DrynpuError(f"--docs: cannot read {page}: {error.strerror}.") from None
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("gb18030", "replace")
    return html.unescape(text).replace("\\_", "_").translate(_PUNCTUATION)


def _listings(text: str, page: str, families: tuple[str, ...]) -> Iterator[tuple[Listing, list[str]]]:
    section, owner = Listing("", page), ""
    header: list[str] = []
    notes: list[str] = []
    in_notes = in_code = False
    for line in (line[:_MAX_LINE].strip() for line in text.splitlines()):
        in_code ^= line.startswith("```")
        if in_code or not line or line.startswith("```"):
            continue
        if heading := _HEADING.match(line):
            yield section, notes
            title = re.sub(r"<[^<>]*>|\(\)", " ", heading[1]).split()
            name = title[-1] if title else ""
            owner = _api_name(name) if line.startswith("#") else owner
            section = Listing(owner if line.startswith("#") else owner and f"{owner}.{name}", page)
            in_notes, notes = False, []
        elif field := _FIELD.match(line):
            in_notes = field[1] == "限制与说明"
            if field[1] == "原生文档":
                section.api = _api_name(field[2]) or section.api
            elif in_notes:
                notes.append(field[2])
            elif field[1].startswith("NPU"):
                section.npu_name = _api_name(field[2])
            else:
                _answer(section, field[2], families)
        elif line.startswith("|"):
            cells = [cell.strip() for cell in line.strip("|").split("|")]
            if len(cells) < 2 or cells[0].startswith(("-", ":")):
                continue
            if (name := _api_name(cells[0])) and not in_notes:
                yield _row(Listing(name, page), dict(zip(header[1:], cells[1:], strict=False)), families)
            elif (named := named_families(cells[0])) and (answer := _yes_or_no(cells[1])) is not None:
                section.supported.update(dict.fromkeys(named, answer))
            elif re.search("是否支持|supported", line, re.IGNORECASE):
                header = cells
        elif in_notes and not line.startswith(("<div", "</div")):
            notes.append(line)
    yield section, notes


def _row(listing: Listing, cells: dict[str, str], families: tuple[str, ...]) -> tuple[Listing, list[str]]:
    notes = []
    for title, cell in cells.items():
        if re.search("是否支持|supported", title, re.IGNORECASE):
            _answer(listing, cell, families)
        elif "NPU" in title:
            listing.npu_name = _api_name(cell)
        else:
            notes += re.split(r"<br ?/?>", cell)
    return listing, notes


def _api_name(text: str) -> str:
    link = _LINK.search(text)
    found = _NAME.match((link[1] if link else text).replace("\\", "").strip(" `*"))
    name = found[0] if found else ""
    if name.startswith("Tensor."):
        return f"torch.{name}"
    if link and not name.startswith("torch"):  # the address has the full name
        addressed = re.findall(r"[/#](torch\.[\w.]+)", link[2])
        return str(addressed[-1].removesuffix(".html")) if addressed else name
    return name


def _yes_or_no(text: str) -> bool | None:
    text = text.strip(" *").lower()
    return True if text.startswith(_YES) else False if text.startswith(_NO) else None


def _answer(listing: Listing, text: str, families: tuple[str, ...]) -> None:
    """是 or 否, which may be followed by the families that are exceptions, or the only ones."""
    if (answer := _yes_or_no(text)) is None:
        return
    named = named_families(text)
    is_exception = bool(re.search(r"不支持|not\b|unsupported", text, re.IGNORECASE))
    for family in families:
        listing.supported[family] = answer and (not named or (family in named) != is_exception)
