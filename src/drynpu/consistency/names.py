"""API names as people type them, and as they keep them in lists."""

from __future__ import annotations

import csv
import re
import sys
import unicodedata
from pathlib import Path

from drynpu.errors import DrynpuError, say

MAX_LIST_SIZE = 4 * 2**20
MAX_NAMES = 10_000
_MAX_LENGTH, _MAX_LINE = 300, 4000

_NAME = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", re.ASCII)
_ROOTED = re.compile(r"(?<![\w./#])(?:[Tt]orch|TORCH|torch_npu|Tensor|nn|F)(?:\.[A-Za-z_]\w*)+", re.ASCII)
_BULLET = re.compile(r"^\s*(?:[-*+•·▪◦>]\s*|\(?\d+\s*[.)、]\s*|\[[ xX]\]\s*)*")
_HEADER = re.compile(r"(torch|pytorch)?[ _]?(apis?|接口)[ _]?(names?|名称?)?|names?|名称", re.IGNORECASE)
_ARGUMENTS = re.compile(r"\([^()]*\)")
_SHORT_FORMS = {"F": "torch.nn.functional", "torch": "torch", "Torch": "torch", "TORCH": "torch"}


def _bare(typed: str) -> str:
    text = unicodedata.normalize("NFKC", typed).replace("\\_", "_").replace("\u200b", "")
    text = _ARGUMENTS.sub("", _ARGUMENTS.sub("", text))
    return text.strip("`'\"“”‘’*,;:。 \t\r\n\ufeff").removesuffix(".")  # noqa: RUF001


def full_name(typed: str) -> str | None:
    """`torch.Tensor.add` for `Tensor.add` or `torch.Tensor.add()`. None if it is no name at all."""
    name = _bare(typed) if len(typed) < _MAX_LINE else ""
    if len(name) > _MAX_LENGTH or not _NAME.fullmatch(name):
        return None
    root, dot, rest = name.partition(".")
    return name if root == "torch_npu" else _SHORT_FORMS.get(root, f"torch.{root}") + dot + rest


def read_list(path: Path) -> list[str]:
    """The names in a file of lines, bullets, CSV or a Markdown table. `-` is the standard input."""
    names: list[str] = []
    column, separator = None, ""
    lines = [unicodedata.normalize("NFKC", line[:_MAX_LINE]) for line in _text(path).splitlines()]
    for number, line in enumerate(lines, 1):
        if line.lstrip().startswith(("#", "//")):
            continue
        line = re.sub(r"https?://[^\s,;|)]*", "", line.partition(" #")[0].replace("\\_", "_"))
        line = _ARGUMENTS.sub("", _ARGUMENTS.sub("", _BULLET.sub("", line)))
        mark = separator or max("\t|;,、", key=lambda mark: (mark in line and mark in "\t|", line.count(mark)))
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=mark), [])]
        titles = [position for position, cell in enumerate(cells) if _HEADER.fullmatch(cell)]
        if titles and not _ROOTED.search(line):
            column, separator = (titles[0], mark) if len(cells) > 1 else (None, "")
            continue
        if found := _names_in(cells[column : column + 1] if column is not None and len(cells) > 1 else cells):
            names += found
        elif names and re.search(r"[A-Za-z]", line):
            say(f"{path}, line {number}: no API name in {line.strip()[:60]!r}; skipped")
    if not names:
        raise DrynpuError(f"--from: no API names in {path}. List names such as torch.add, one on each line.")
    return list(dict.fromkeys(names))


def _names_in(cells: list[str]) -> list[str]:
    whole = [word for cell in cells if all(_ROOTED.fullmatch(_bare(w)) for w in cell.split()) for word in cell.split()]
    if whole:
        return [_bare(word) for word in whole]
    for cell in cells:
        text = cell.lstrip("`*[\"' ")
        if found := _ROOTED.match(text):  # a name, then a remark
            return [found[0]]
    for cell in map(_bare, cells):
        if "." in cell and _NAME.fullmatch(cell) and not cell.endswith((".py", ".md", ".txt", ".csv")):
            return [cell]
    return []


def _text(path: Path) -> str:
    try:
        with open(sys.stdin.fileno() if str(path) == "-" else path, "rb", closefd=str(path) != "-") as stream:
            raw = stream.read(MAX_LIST_SIZE + 1)
    except OSError as error:
        raise DrynpuError(f"--from: cannot read {path}: {error.strerror}.") from None
    if len(raw) > MAX_LIST_SIZE:
        raise DrynpuError(f"--from: {path} is larger than {MAX_LIST_SIZE // 2**20} MiB. Give a list of API names.")
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DrynpuError(f"--from: {path} is a workbook or an archive. Save the list as CSV or as text.")
    encodings = ["utf-16"] if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else ["utf-8-sig", "gb18030", "cp1252"]
    for encoding in encodings:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text
    raise DrynpuError(f"--from: {path} is not text in UTF-8, UTF-16 or GBK. Save it as UTF-8.")
