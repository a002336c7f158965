"""Decides what a pair of traces shows. A difference is believed only if it repeats, and nothing else explains it."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from drynpu.consistency.checking.comparing import (
    RAISES,
    Key,
    Trace,
    compare,
    fact_at,
    is_of_result,
    is_private,
    is_same,
    normal,
    tensor_devices,
)
from drynpu.consistency.checking.limits import NARROWED, Limit, Limits, is_about_placement, is_narrowed

_NAMES_THE_DEVICE = re.compile(r"""["'](npu(:\d+)?|hccl|privateuse(1|one))["']|torch_npu""", re.IGNORECASE)
_ABOUT_DEVICES = re.compile(r"accelerator|privateuse|device_module|npu", re.IGNORECASE)


@dataclass
class Retrial:
    """The same call again, in new processes."""

    pairs: list[tuple[Trace, Trace]]  # on the CPU, and on the npu
    controls: list[Trace] = field(default_factory=list)  # on PyTorch's own other devices, meta and a fake cuda
    rehearsed: Trace | None = None  # on the CPU, after it had been made once already
    names_the_device: bool = False  # it is an argument, so the two calls are not quite the same call


@dataclass
class Finding:
    status: str  # matches, raises alike, differs, or set aside
    reason: str = ""
    limit: Limit | None = None
    ignored: set[Key] = field(default_factory=set)


class Judge:
    def __init__(self, api: str, limits: Limits, tolerance: float) -> None:
        self.api, self.limits, self.tolerance = api, limits, tolerance

    def unsteady(self, one: Trace, again: Trace) -> set[Key]:
        """What two runs on the CPU disagree on, such as times and uninitialised memory."""
        found = compare({**one, "moments": {}}, again, self.tolerance)
        return found.ignored | found.differences.keys()

    def decide(self, cpu: Trace, npu: Trace, retry: Callable[[], Retrial | None], ignored: set[Key]) -> Finding:
        if not cpu["snapshots"]:
            return Finding("set aside", f"its setup fails on the CPU: {cpu['raised']['message']}")
        if not npu["snapshots"]:
            return self._of_error(npu, cpu) or self._of_setup(npu, retry)
        found = compare(cpu, npu, self.tolerance, ignored)
        differences, ignored = found.differences, found.ignored
        if differences and found.unlike_inputs:
            key, said = next(iter(found.unlike_inputs.items()))
            limit = NARROWED if is_narrowed(fact_at(cpu, key), fact_at(npu, key)) else None
            return Finding("set aside", f"before the call, {said}", limit)
        if any(is_narrowed(fact_at(cpu, key), fact_at(npu, key)) for key in differences):
            return Finding("set aside", next(iter(differences.values())), NARROWED)
        if any(expression == RAISES for _, expression in differences) and (finding := self._of_error(npu, cpu)):
            return finding
        if differences:
            if not (retrial := retry()) or not retrial.pairs:
                return Finding("set aside", f"it could not be repeated: {next(iter(differences.values()))}")
            excuses = {key: self._excuse(key, cpu, npu, retrial, ignored) for key in differences}
            if standing := [said for key, said in differences.items() if not excuses[key]]:
                return Finding("differs", "; ".join(standing[:2]))
            for key, excuse in excuses.items():
                if key[1] in (RAISES, "result", "output") and (excuse != _UNSTEADY or key[1] == RAISES):
                    return Finding("set aside", f"{excuse}: {differences[key]}")
            ignored |= differences.keys()
        return Finding("raises alike" if cpu["raised"] else "matches", ignored=ignored)

    @staticmethod
    def _of_setup(npu: Trace, retry: Callable[[], Retrial | None]) -> Finding:
        """torch itself may call the API while it builds the arguments."""
        error = npu["raised"]
        retrial = retry() if error.get("in_api") else None
        if retrial and all(cpu["snapshots"] and (again["raised"] or {}).get("in_api") for cpu, again in retrial.pairs):
            return Finding("differs", f"where the setup calls it, on the npu alone it raises {error['message']}")
        return Finding("set aside", f"its setup fails: {error['message']}")

    def _of_error(self, npu: Trace, cpu: Trace) -> Finding | None:
        mine, theirs = cpu["raised"], npu["raised"]
        if theirs:
            facts = [fact for snapshot in cpu["snapshots"] for fact in snapshot["facts"].values()]
            dtypes = {fact["dtype"].removeprefix("torch.") for fact in facts if isinstance(fact, dict)}
            if not mine and (limit := self.limits.behind(theirs["message"], dtypes)):
                return Finding("set aside", theirs["message"], limit)
            if excuse := self.limits.excuse(theirs["message"]):
                return Finding("set aside", f"{excuse}: {theirs['message']}")
            if "npu" in tensor_devices(npu) and is_about_placement(theirs["message"]):
                return Finding("set aside", f"its tensors cannot all be on the device: {theirs['message']}")
        # Kernels word their refusals as they like, and may take more. torch's Python is the same for every device.
        if mine and (not mine["deliberate"] or re.search(r"cpu|cuda|device|accelerator|backend", mine["text"], re.I)):
            return Finding("set aside", f"the CPU refuses it: {mine['message']}")
        return None

    def _excuse(self, key: Key, cpu: Trace, npu: Trace, retrial: Retrial, ignored: set[Key]) -> str:
        for again, _ in retrial.pairs:
            if key in self.unsteady(cpu, again):
                return _UNSTEADY
        if not all(key in compare(*pair, self.tolerance, ignored).differences for pair in retrial.pairs):
            return "it did not repeat"
        mine, theirs = fact_at(cpu, key), fact_at(npu, key)
        if retrial.rehearsed and isinstance(mine, str) and isinstance(theirs, str):
            is_counted = re.sub(r"\d+", "", mine) == re.sub(r"\d+", "", theirs)
            # Importing the device may have moved a counter. One that the API returns is its own affair.
            if is_counted and key[1] != "result" and key in self.unsteady(cpu, retrial.rehearsed):
                return _UNSTEADY
        is_on_device = "npu" in tensor_devices(npu)
        controls = retrial.controls
        if any(self._agrees(control, npu, key) for control in controls):
            return "PyTorch gives the same on its other devices"
        is_a_factory = retrial.names_the_device and tensor_devices(cpu)
        if is_a_factory and key[1] == RAISES and npu["raised"] and is_about_placement(npu["raised"]["message"]):
            return "one of its arguments is for the CPU"  # a generator, or pin_memory
        is_identity = bool(re.search(r" is \w+$", key[1]))
        if (retrial.names_the_device and not isinstance(mine, dict)) or (is_identity and is_on_device):
            is_settled = len(controls) > 1 and key[1] != RAISES and self._agrees(controls[0], controls[1], key)
            if not is_settled and not any(self._agrees(control, cpu, key) for control in controls):
                return "it depends on the device in PyTorch itself"
        if _ABOUT_DEVICES.search(self.api) or (key[1] != RAISES and _NAMES_THE_DEVICE.search(_text_of(theirs))):
            return "it tells which devices there are"
        is_asked = any(snapshot.get("asked") for again, _ in retrial.pairs for snapshot in again["snapshots"])
        is_aside = is_private(key[1]) or not is_of_result(key[1])
        is_aside |= isinstance(mine, str) and not mine.strip("[](){}, ")  # the CPU has no device to tell of
        if is_asked and key[1] != RAISES and not isinstance(mine, dict) and (is_aside or not is_on_device):
            return "it depends on which devices there are"
        return ""

    def _agrees(self, control: Trace, npu: Trace, key: Key) -> bool:
        if key[1] == RAISES:
            errors = [control["raised"], npu["raised"]]
            if len(control["snapshots"]) != len(npu["snapshots"]) or not all(errors):
                return not any(errors)
            return normal(errors[0]["message"])[:60] == normal(errors[1]["message"])[:60]
        theirs, other = fact_at(npu, key), fact_at(control, key)
        if isinstance(theirs, dict):  # a control has no values
            return False
        is_reached = key[0] < min(len(control["snapshots"]), len(npu["snapshots"]))
        return is_reached and is_same(theirs, other, self.tolerance)


_UNSTEADY = "it differs from run to run"


def _text_of(fact: object) -> str:
    return fact if isinstance(fact, str) else ""


def left_on_the_host(npu: Trace, control: Trace | None = None) -> list[str]:
    """Results that are on the CPU although the inputs were not, and that are not there on the `control` device."""
    if "npu" not in tensor_devices(npu, 1):
        return []
    found = []
    for number, snapshot in enumerate(npu["snapshots"]):
        for expression, fact in snapshot["facts"].items():
            is_here = _device_of(fact) == "cpu" and is_of_result(expression) and not is_private(expression)
            if is_here and (control is None or _device_of(fact_at(control, (number, expression))) == "meta"):
                found.append(expression)
    return found


def _device_of(fact: object) -> str:
    named = re.fullmatch(r'torch\.device\("(\w+).*', _text_of(fact))
    return str(fact["device"]) if isinstance(fact, dict) else named[1] if named else ""
