"""Each OpInfo and dtype's verdict, from the failures that the vendor recorded when it ran torch's suite on cards."""

import json
import re
import subprocess
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch

from drynpu.ascend.support import bundled_table

Pair = tuple[str, str]  # an OpInfo's name, and a dtype

# Objects of Ascend/pytorch. The first three are on its branch ci-test, under .github/config.
FAILURES = "8e0f2ddc83d24bb6b33a9df914a65e8abc51b708"  # skip_list.json: all that failed in the run of 25 July 2026
REASONS = "a841f2f094ffbb67995125d19bb3a01da6663654"  # disabled_testcases.json: those of August, each with a reason
SKIPPED = "39632055d19a69126db211e160f8e3734468bf9f"  # running_skiped_testcases.json, of August too
DISABLED = "9e73e708a:test/unsupported_test_cases/.pytorch-disabled-tests.json"
EVIDENCE = "Ascend/pytorch, its run on A3 cards of 2026-07-25"

# They call every OpInfo in every dtype, and compare no values.
_TESTS = ("test_meta_{}", "test_dispatch_meta_{}", "test_dispatch_symbolic_meta_{}")
_CONTROLS = ("float32", "int64", "int32", "float64")


def _read(checkout: Path, blob: str) -> dict:
    done = subprocess.run(["git", "-C", checkout, "cat-file", "blob", blob], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{checkout} lacks {blob}. Give a clone of Ascend/pytorch with its branch ci-test fetched.")
    return json.loads(done.stdout)


def _skipped_by_torch() -> set[str]:
    from torch.testing._internal.common_methods_invocations import op_db

    def is_skipped(info: Any) -> bool:
        decorators = info.get_decorators("TestMeta", "test_meta_outplace", "privateuse1", torch.float32, {})
        return any(getattr(each, "__name__", "") in ("onlyCPU", "onlyCUDA", "slowTest") for each in decorators)

    return {info.full_name for info in op_db if is_skipped(info)}


class Runs:
    def __init__(self, checkout: Path, pairs: Collection[Pair]) -> None:
        self._names = {name.replace(".", "_"): name for name, _ in pairs}
        self._failed: dict[Pair, set[str]] = defaultdict(set)
        self._reasons: dict[Pair, set[str]] = defaultdict(set)
        for node in _read(checkout, FAILURES)["skip_nodeids"]:
            for test, pair in self._parse(node) if node.startswith("test/test_meta.py") else ():
                self._failed[pair].add(test)
        for node, entry in _read(checkout, REASONS).items():
            for _, pair in self._parse(node):
                self._reasons[pair].add(entry["reason"])
        # A pass is inferred from absence. So leave out an OpInfo that no list knows, or that torch skips.
        skipped = (pair for node in _read(checkout, SKIPPED) for _, pair in self._parse(node))
        known = {name for name, _ in (*self._failed, *self._reasons, *skipped)}
        ran = known - _skipped_by_torch() if known else known
        self.pairs = {pair for pair in pairs if pair[0] in ran}
        self._disabled = {pair for node in _read(checkout, DISABLED) for _, pair in self._parse(node)}
        self._documented = {
            each.api: each.dtypes.get("A3") or each.dtypes.get("A2") for each in bundled_table().listings
        }

    def _parse(self, node: str) -> Iterator[tuple[str, Pair]]:
        """A test's name is followed by the OpInfo's, with nothing to part them, so the longest that is known counts."""
        if found := re.search(r"(test_[\w-]+)_npu(?:_([a-z0-9]+))?(?: |$)", node):
            words = re.sub(r"_executor_aten$", "", found[1]).split("_")
            for cut in range(2, len(words)):
                if name := self._names.get("_".join(words[cut:])):
                    yield "_".join(words[:cut]), (name, found[2])
                    return

    def _failures(self, pair: Pair, form: str) -> set[str]:
        return self._failed[pair] & {test.format(form) for test in _TESTS}

    def telling(self, name: str, form: str = "outplace") -> set[str]:
        """The tests that a control dtype passed. The others fail for some other cause than a dtype."""
        control = next(((name, dtype) for dtype in _CONTROLS if (name, dtype) in self.pairs), None)
        return {test.format(form) for test in _TESTS} - self._failures(control, form) if control else set()

    def passed(self, pair: Pair, form: str = "outplace") -> bool:
        failures, telling = self._failures(pair, form), self.telling(pair[0], form)
        return not (failures & telling if telling else failures)

    def failed(self, pair: Pair, form: str = "outplace") -> bool:
        telling = self.telling(pair[0], form)
        return bool(telling) and telling <= self._failures(pair, form)

    def is_confirmed(self, pair: Pair) -> bool:
        """Whether a second source says that the dtype was the cause."""
        name, dtype = pair
        phrases = [
            "acl not supported",
            *["DT_COMPLEX"] * ("complex" in dtype),
            *["DT_DOUBLE"] * (dtype in ("float64", "complex128")),
        ]
        if any(phrase in reason for reason in self._reasons[pair] for phrase in phrases):
            return True
        listed = self._listed(name)
        return dtype not in listed if listed else pair in self._disabled

    def _listed(self, name: str) -> list[str]:
        """The dtypes on the vendor's page. An OpInfo's name may end with that of a variant."""
        apis = (f"{owner}.{api}" for api in (name, name.rpartition(".")[0]) for owner in ("torch", "torch.Tensor"))
        return next(filter(None, map(self._documented.get, apis)), [])

    def kernels_named(self, pair: Pair) -> set[str]:
        return {kernel for reason in self._reasons[pair] for kernel in re.findall(r"aclnn\w+", reason)}
