"""From the verdicts on OpInfos to verdicts on kernels.

A test passes only if every kernel that it reaches takes its dtype, and fails if any one does not. So the passes clear
kernels, and a failure is put down to a kernel that is left.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache

from card_dtypes.runs import Pair, Runs
from card_dtypes.tracing import Traces, Use
from vendor_kernels import native_functions

Suspect = tuple[str, str]  # an operator's stem, and a dtype


def stem(overload: str) -> str:
    """Shared by an operator's overloads, and by its kernels for each rank: one OpInfo's failure cannot part them."""
    return re.sub(r"\dd", "", overload.partition(".")[0]).strip("_")


def is_in_place(overload: str) -> bool:
    return native_functions()[overload].func.name.name.inplace


@cache
def _by_signature() -> dict[object, list[str]]:
    groups = defaultdict(list)
    for overload, function in native_functions().items():
        groups[function.func.signature(strip_default=True)].append(overload)
    return groups


def forms(overload: str) -> list[str]:
    """Itself, and its functional, in-place and `out=` forms."""
    return _by_signature()[native_functions()[overload].func.signature(strip_default=True)]


class Blame:
    def __init__(
        self,
        runs: Runs,
        traces: Traces,
        kernels: dict[str, list[str]],
        on_card: set[str],
        on_host: set[str],
        vouched: set[Use],
    ) -> None:
        self._runs, self._traces, self._kernels, self._on_card, self._on_host = runs, traces, kernels, on_card, on_host
        self._unexplained: set[Pair] = set()
        self.pairs = runs.pairs
        self.passed = {pair for pair in runs.pairs if runs.passed(pair)}
        self.failed = {pair for pair in runs.pairs if runs.failed(pair)}
        self.accepted = self._with_forms(vouched.union(*map(self._proved_by, self.passed)))
        in_doubt = {pair for pair in self.failed if self._left(traces.pairs[pair].builder)}
        self.confirmed = {pair for pair in self.failed - in_doubt if runs.is_confirmed(pair)}
        # With every step cleared, the failure is that of the composite itself.
        self._unexplained = {
            pair
            for pair in self.confirmed
            if not self._left(self.uses(pair)) and pair[0].rpartition(".")[2] in native_functions().keys() - on_card
        }
        self.refused = self._with_forms(self._pin()) - self.accepted
        self.refused |= self._in_place_failures()

    def uses(self, pair: Pair) -> set[Use]:
        own = {Use(name, pair[1]) for name in [pair[0].rpartition(".")[2]] if pair in self._unexplained}
        return own.union(*self._traces.pairs[pair].samples)

    def _proved_by(self, pair: Pair) -> set[Use]:
        trace = self._traces.pairs[pair]
        own = {stem(use.overload) for use in self.uses(pair)}
        in_place = {use for use in trace.in_place if use.overload in self._on_card and stem(use.overload) in own}
        return self.uses(pair) | trace.builder | (in_place if self._runs.passed(pair, "inplace") else set())

    def _kernels_of(self, overload: str) -> set[str]:
        """A form that the card does not register goes where torch sends it."""
        delegate = native_functions()[overload].structured_delegate
        own = str(delegate) if delegate and overload not in self._on_card else overload
        return {kernel.replace("Inplace", "") for kernel in self._kernels[own]}

    def _with_forms(self, uses: Iterable[Use]) -> set[Use]:
        """And the forms for which the adapter calls the same kernel."""
        found = set(uses)
        for overload, dtype in list(found):
            same = (form for form in forms(overload) if self._kernels_of(form) & self._kernels_of(overload))
            found |= {Use(form, dtype) for form in same if form not in self._on_host}
        return found

    def _left(self, uses: set[Use]) -> set[Use]:
        """A fallback computes on the host, which takes every dtype that is tried."""
        return {use for use in uses - self.accepted if use.overload not in self._on_host}

    def _pin(self) -> set[Use]:
        # Nothing can be learnt of a kernel whose own OpInfo fails in every dtype.
        names = {name for name, _ in self._runs.pairs}
        opaque = {stem(name) for name in names if not self._runs.telling(name)} & {*map(stem, self._on_card)}
        open_pairs: dict[Pair, dict[Suspect, set[Use]]] = {}
        for pair in sorted(self.confirmed):
            suspects = defaultdict(set)
            for use in self._left(self.uses(pair)):
                suspects[stem(use.overload), use.dtype].add(use)
            open_pairs[pair] = {key: uses for key, uses in suspects.items() if key[0] not in opaque} or suspects
        pinned = {
            use for suspects in open_pairs.values() if len(suspects) == 1 for uses in suspects.values() for use in uses
        }
        while open_pairs := {
            pair: suspects for pair, suspects in open_pairs.items() if suspects and not pinned & self.uses(pair)
        }:
            choice = self._likeliest(open_pairs)
            pinned |= {use for suspects in open_pairs.values() for use in suspects.get(choice, ())}
        return pinned

    def _likeliest(self, open_pairs: dict[Pair, dict[Suspect, set[Use]]]) -> Suspect:
        """The kernel that a reason names, else the one that explains most failures, else the OpInfo's namesake."""
        named, explained, namesakes = Counter(), Counter(), Counter()
        for pair, suspects in open_pairs.items():
            for suspect, uses in suspects.items():
                named[suspect] += any(self._runs.kernels_named(pair) & {*self._kernels[use.overload]} for use in uses)
                explained[suspect] += 1
                namesakes[suspect] += any(word in suspect[0] for word in pair[0].split("."))
        return max(sorted(explained), key=lambda suspect: (named[suspect], explained[suspect], namesakes[suspect]))

    def _in_place_failures(self) -> set[Use]:
        """These tests show what the source does not, and stand in for others that fail in every dtype."""
        found = set()
        for pair in (pair for pair in self.pairs if self._runs.failed(pair, "inplace")):
            left = self._left(self._traces.pairs[pair].in_place)
            found |= {use for use in left if any(Use(form, use.dtype) in self.refused for form in forms(use.overload))}
            if len(left) == 1 and not self._runs.telling(pair[0]) and self._runs.is_confirmed(pair):
                found |= self._with_forms(left) - self.accepted
        return found

    def whole(self) -> set[str]:
        """The card's kernels that drynpu computes in steps, of which one would meet a row that the card does not."""
        failing = {use for pair in self.failed for use in self.uses(pair)} - self.accepted
        lacking = defaultdict(set)
        for overload, dtype in self.refused:
            lacking[overload].add(dtype)

        def misleads(use: Use, step: Use) -> bool:
            # A step that works in the call's dtype would do so in any other.
            met = lacking[step.overload] if step.dtype == use.dtype else {use.dtype} if step in self.refused else set()
            return step.overload in self._on_host or bool(
                {Use(use.overload, each) for each in met} - self.refused - failing
            )

        return {use.overload for use, steps in self._traces.steps.items() if any(misleads(use, step) for step in steps)}
