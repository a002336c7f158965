"""Keeps the tokens and passwords on a command line out of what we write."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator

MASK = "***"
_SHORTEST_ELSEWHERE = 6  # a shorter secret is masked where it was given; elsewhere it would match by chance

_SECRET_NAME = re.compile(
    r"(token|secret|passw(or)?d|passphrase|credential|(api|access|secret|private)_?key|authorization|cookie)"
    r"(_?(id|value|str|string|b64|base64|\d+))?$"
    r"|(secret|password|credential|cookie|api_?key|(api|auth|access|hub|hf)_?token)s$"
    r"|(^|_)(key|pass|pwd?|pat|auth|bearer|jwt|sig|signature|dsn|ak|sk)$"
)
_HARMLESS_NAME = re.compile(
    r"(^|_)(bos|eos|pad|unk|sep|cls|mask|start|end|stop|image|per|max|num|new)_token(_id)?$"
    r"|(^|_)(text|label|sort|input|output|prompt|image|metric|cache)_key$|(^|_)(forward|backward)_pass$"
)
_OPTION = re.compile(r"--?[\w.-]+")
# A name and what joins it to its value: `--name `, `name=`, `name: ` and `"name": `.
_NAMED = re.compile(r"(?<![\w.-])(?:(--?[\w.-]+)\s+(?![\s=]|--)|([\w.-]+)\\?[\"']?\s*(?:=|:(?!:))\s*)")
_VALUE = re.compile(r"""\\?"([^"]*?)\\?"|'([^']*)'|(?:(?i:bearer|basic|token)\s+)?([^\s"'&]+)""")
_SHAPES = (
    re.compile(r"://[^\s/:]*:(?!\d+/)(\S{1,2000})@"),  # a password in an address
    re.compile(r"://([^\s/:@]{16,})[:@](?!\d*(?:/|\s|$))"),  # a token in place of the user
    re.compile(r"(?:^|\s)(?:-u|--user|--proxy-user)[\s=][\"']?[^\s:]+:([^\s\"']+)"),
    re.compile(r"\b(?i:bearer)\s+([\w.~+/=-]{8,})"),
    re.compile(
        r"(?<![A-Za-z0-9])(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|(?:sk|glpat|xox[abps])-"
        r"[\w-]{20,}|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{35}|eyJ[\w-]{10,2000}\.[\w-]{10,}\.[\w-]+)"
    ),
)


class Secrets:
    """Those of one command: known by an option's name, by their shape, or as the value of a variable."""

    def __init__(self, arguments: Iterable[str] = ()) -> None:
        arguments = list(arguments)
        spans = [list(_spans_in_argument(*pair)) for pair in zip(["", *arguments], arguments, strict=False)]
        values = {text[start:end] for text, found in zip(arguments, spans, strict=True) for start, end in found}
        values |= {
            value
            for name, value in os.environ.items()
            if _is_secret(name) and len(value) >= 2 * _SHORTEST_ELSEWHERE and not os.path.exists(value)
        }
        self._values = [value for value in values if len(value) >= _SHORTEST_ELSEWHERE]
        self.arguments = [self._masked(text, found) for text, found in zip(arguments, spans, strict=True)]

    def mask(self, text: str) -> str:
        """For text that may quote an argument, such as a test's name or an error."""
        return self._masked(text, [match.span(1) for shape in _SHAPES for match in shape.finditer(text)])

    def _masked(self, text: str, spans: list[tuple[int, int]]) -> str:
        known = [
            match.span() for value in self._values if value in text for match in re.finditer(re.escape(value), text)
        ]
        parts: list[str] = []
        done = 0
        for start, end in sorted([*spans, *known]):
            if start > done or not parts:
                parts += [text[done:start], MASK]
            done = max(done, end)
        return "".join([*parts, text[done:]])


def mask_secrets(arguments: Iterable[str]) -> list[str]:
    return Secrets(arguments).arguments


def _is_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words) and words != "pwd"


def _spans_in_argument(previous: str, text: str) -> Iterator[tuple[int, int]]:
    if text and _OPTION.fullmatch(previous) and _is_secret(previous) and not text.startswith("--"):
        yield 0, len(text)
    elif previous in ("-u", "--user", "--proxy-user") and re.fullmatch(r"[\w.@-]+:.+", text):
        yield text.index(":") + 1, len(text)
    # An argument may hold a whole command, an address with a query, a header or JSON.
    for named in _NAMED.finditer(text):
        if _is_secret(named[1] or named[2]) and (value := _VALUE.match(text, named.end())):
            yield value.span(value.lastindex or 0)
            if named.start() == 0 and (text.startswith("-") or " " not in text or ":" in named[0]):
                yield named.end(), len(text)
    for shape in _SHAPES:
        yield from (match.span(1) for match in shape.finditer(text))
