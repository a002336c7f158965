"""Holds the checks in the vendor's source against the record of which are modelled, and why the rest are not.

python tools/list_adapter_checks.py PYTORCH_CHECKOUT OP_PLUGIN_CHECKOUT [--all]

It prints each check that `adapter_checks.tsv` lacks, and each that the source has lost, and then exits with 1. Read a
new check where it stands, and add its digest to the record. The fused operators' own checks are left to their plans.
"""

import argparse
import hashlib
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

RECORD = Path(__file__).with_name("adapter_checks.tsv")
TORCH_MINOR = 13
ADAPTER_FILES = (
    *("aten/**/*.cpp", "aten/common/*.h", "framework/utils/OpPreparation.cpp", "npu/Stream.cpp", "npu/Event.cpp"),
    *("npu/Graph.cpp", "distributed/ProcessGroupHCCL.cpp", "distributed/HCCLUtils.cpp"),
    *(f"core/npu/NPU{part}.cpp" for part in ("AllocatorConfig", "CachingAllocator", "Event", "Graph", "Stream")),
    *("core/npu/NPUGraphsUtils.h", "core/npu/NPUStream.h", "core/NPUBridge.cpp"),
)
_TOKENS = re.compile(r'"(?:\\.|[^"\\])*"|\'(?:\\.|[^\'\\])\'|//[^\n]*|/\*.*?\*/|[()]', re.S)


class Check(NamedTuple):
    file: str
    digest: str  # of its text without spaces, so that a new layout changes nothing
    line: int
    text: str


def minor_of(tag: str) -> int:
    return 999 if "NEWEST" in tag else int(tag[3:]) if tag.startswith("V2") else -1


def as_built(path: Path) -> str:
    """The source without comments or the branches for other releases of torch, on the same lines."""
    text = path.read_text(encoding="utf-8", errors="replace")
    text = _TOKENS.sub(lambda found: "\n" * found[0].count("\n") if found[0][0] == "/" else found[0], text)
    lines: list[str] = []
    branches: list[bool | None] = []  # None for a condition that is about something else
    for line in text.splitlines():
        if re.match(r"\s*#\s*if", line):
            span = re.fullmatch(r"\s*#if VERSION_BETWEEN\((\w+), *(\w+)\)\s*", line)
            branches.append(span and minor_of(span[1]) <= TORCH_MINOR <= minor_of(span[2]))
        elif re.match(r"\s*#\s*else", line) and branches[-1] is not None:
            branches[-1] = not branches[-1]
        elif re.match(r"\s*#\s*endif", line):
            branches.pop()
        lines.append("" if False in branches else line)
    return "\n".join(lines)


def checks_in(path: Path) -> Iterator[Check]:
    source = as_built(path)
    for start in re.finditer(r"\b(TORCH_CHECK\w*|AT_ERROR)\s*(?=\()", source):
        depth = 0
        for token in _TOKENS.finditer(source, start.end()):
            depth += {"(": 1, ")": -1}.get(token[0], 0)
            if depth == 0:
                text = " ".join(source[start.start() : token.end()].split())
                digest = hashlib.sha256(re.sub(r'[\s"\\]', "", text).encode()).hexdigest()[:6]
                yield Check(path.name, digest, source.count("\n", 0, start.start()) + 1, text)
                break


def kernel_files(op_plugin: Path) -> Iterator[Path]:
    """Those that define one of torch's own operators."""
    functions = (op_plugin / "op_plugin/config/op_plugin_functions.yaml").read_text(encoding="utf-8")
    official = re.split(r"^(?:autograd|custom):", functions, flags=re.M)[0]
    names = set(re.findall(r"- func: (\w+)", official))
    for path in sorted((op_plugin / "op_plugin/ops/opapi").glob("*.cpp")):
        defined = re.findall(r"^(?:[\w:<][^\n(;=]*?)??\b(\w+)\s*\(", as_built(path), re.M)
        if any(name in names or re.sub(r"(_out)?(_symint)?$", "", name) in names for name in defined):
            yield path


def checks_of(pytorch: Path, op_plugin: Path) -> dict[tuple[str, str], Check]:
    paths = [path for pattern in ADAPTER_FILES for path in sorted((pytorch / "torch_npu/csrc").glob(pattern))]
    return {check[:2]: check for path in (*kernel_files(op_plugin), *paths) for check in checks_in(path)}


def read_record() -> dict[tuple[str, str], str]:
    """The verdict on each check: the rules that model it, or why none does."""
    rows = (line.split("\t") for line in RECORD.read_text(encoding="utf-8").splitlines() if not line.startswith("#"))
    return {(file, digest): verdict for file, verdict, digests in rows for digest in digests.split()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pytorch", type=Path)
    parser.add_argument("op_plugin", type=Path)
    parser.add_argument("--all", action="store_true", help="also print the checks that the record has")
    options = parser.parse_args()
    try:
        checks, record = checks_of(options.pytorch, options.op_plugin), read_record()
    except OSError as error:
        parser.error(str(error))
    for key, check in checks.items():
        if options.all or key not in record:
            print(f"{record.get(key, 'NEW')}\t{check.file}:{check.line}\t{check.digest}\t{check.text}")
    for file, digest in sorted(record.keys() - checks.keys()):
        print(f"GONE\t{file}\t{digest}\t{record[file, digest]}")
    counts = Counter(record.get(key, "NEW").partition(":")[0] for key in checks)
    print(f"{len(checks)} checks: " + ", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return checks.keys() != record.keys()


if __name__ == "__main__":
    sys.exit(main())
