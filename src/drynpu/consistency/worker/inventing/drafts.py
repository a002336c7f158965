"""A call in the making: a choice for each slot, and the snippet that it stands for."""

from __future__ import annotations

import builtins
import contextlib
import inspect
import keyword
import re
from dataclasses import dataclass, replace
from typing import Any

import torch

from drynpu.consistency.worker.fixtures import FIXTURES
from drynpu.consistency.worker.inventing import writing
from drynpu.consistency.worker.inventing.signatures import Parameter, Signature
from drynpu.consistency.worker.subject import Subject

RECEIVER, BEFORE = "<receiver>", "<before>"  # slots, besides the parameters
_TAKEN = frozenset([*FIXTURES, *writing.MODULES, *keyword.kwlist, "self", "result", "output", "entered", "device_type"])
_PLAIN = re.compile(r"""[\w.]+|[-\d\s.,()\[\]{}]+|b?"[^"]*\"""").fullmatch
_SETTINGS = ["torch.is_grad_enabled()", "torch.is_inference_mode_enabled()", "torch.get_default_dtype()"]
_SETTINGS += ["torch.is_autocast_enabled(device_type)", "torch.is_anomaly_enabled()", "torch.initial_seed()"]


@dataclass(frozen=True)
class Draft:
    signature: tuple[Parameter, ...]
    choices: tuple[tuple[str, str], ...]  # an optional parameter that is left out has none
    origin: str = "its signature"
    is_unbound: bool = False  # the receiver's class overrides the API, so the call names the API's class
    use: str = ""  # what a table calls the result with

    def choosing(self, slot: str, source: str | None) -> Draft:
        chosen = {**dict(self.choices), slot: source}
        return replace(self, choices=tuple(sorted((name, text) for name, text in chosen.items() if text)))

    def arguments(self, names: dict[str, str] | None = None) -> str:
        chosen, parts, in_order = {**dict(self.choices), **(names or {})}, [], True
        has_star = any(one.form == "star" and one.name in chosen for one in self.signature)
        for one in self.signature:
            if one.name not in chosen:
                in_order = False
            elif one.form == "star":
                parts += [chosen[one.name]] * in_order
            elif one.form == "position" or (one.form == "either" and in_order and (one.is_required or has_star)):
                parts.append(chosen[one.name])
            else:
                parts.append(f"{one.name}={chosen[one.name]}")
                in_order = False
        return ", ".join(parts)


def from_recorded(sources: dict[str, Any], signatures: list[Signature], has_receiver: bool) -> Draft:
    """An argument that has no source is left for the search to fill."""
    args, kwargs = list(sources["args"]), sources["kwargs"]
    chosen = {RECEIVER: args.pop(0)} if has_receiver and args else {}
    known = next((one for one in signatures if len([p for p in one if p.form != "keyword"]) >= len(args)), [])
    listed = [one for one in known if one.form in ("either", "position")][: len(args)]
    listed += [Parameter(f"argument{n}") for n in range(len(listed), len(args))]
    chosen |= dict(zip([one.name for one in listed], args, strict=True)) | kwargs
    # It was recorded on the CPU, and its tensors are now made on the device.
    chosen |= {name: "device_type" for name, text in chosen.items() if text == '"cpu"' and "device" in name}
    signature = [replace(one, form="position", is_required=True) for one in listed]
    by_name = {one.name: one for one in known}
    signature += [replace(by_name.get(name, Parameter(name)), form="keyword") for name in kwargs]
    if "device" not in chosen and any(one.name == "device" for overload in signatures for one in overload):
        signature.append(Parameter("device", is_required=False, form="keyword"))  # a factory has no tensor to move
    forward = sources.get("forward")
    given = [*forward["args"], *(v and f"{k}={v}" for k, v in forward["kwargs"].items())] if forward else [""]
    choices = tuple(sorted((name, text) for name, text in chosen.items() if text))
    return Draft(tuple(signature), choices, sources["origin"], use=", ".join(given) if all(given) else "")


def _variable(name: str) -> str:
    name = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", name).lower().strip("_")
    return f"the_{name}" if name in _TAKEN or (hasattr(builtins, name) and name != "input") else name


def getters(subject: Subject) -> list[str]:
    """The neighbours that read what the API, by its name, sets."""
    core = re.sub(r"^_*(set|enable|disable|use|allow|reset|clear|add|register)_|_(enabled|mode)$", "", subject.member)
    found = []
    for name in dir(subject.parent) if core != subject.member else ():
        if re.fullmatch(rf"_*((get|is|are|has)_)?(allow_)?{core}(_enabled|_allowed)?", name) and name != subject.member:
            found.append(name)
    return found[:3]


def written(draft: Draft, subject: Subject, after: tuple[str, ...] = ()) -> dict[str, Any]:
    """`after` holds the steps that follow the call."""
    chosen, setup, names = dict(draft.choices), [], {}
    holder = subject.name.rpartition(".")[0]
    for slot, source in chosen.items():
        if slot != BEFORE and ((slot == RECEIVER and source not in FIXTURES) or not _PLAIN(source)):
            names[slot] = _variable(subject.owner.__name__ if slot == RECEIVER else slot)
            names[slot] += "_" * (list(names.values()).count(names[slot]) - 1)
            setup.append(f"{names[slot]} = {source}")
    receiver = names.pop(RECEIVER, chosen.get(RECEIVER, ""))
    arguments = draft.arguments(names)
    if BEFORE in chosen:
        setup.append(f"{receiver or holder}.{chosen[BEFORE]}")
    if draft.is_unbound and subject.kind == "method":
        call = f"{subject.name}({', '.join(filter(None, [receiver, arguments]))})"
    else:
        call = f"{receiver}.{subject.member}" if receiver else subject.name
        call += f"({arguments})" if subject.kind in ("function", "method", "class") else ""
    if subject.kind == "constant" and inspect.isclass(subject.target):
        call = f"{{name: member.value for name, member in {call}.__members__.items()}}"
    readers = [f"{receiver or holder}.{name}" for name in getters(subject)]
    if readers and not receiver and subject.member.lstrip("_").startswith("set_") and len(chosen) == 1:
        with contextlib.suppress(Exception):
            eval(f"{readers[0]}()", {"torch": torch})
            setup.append(f"self.addCleanup({subject.name}, {readers[0]}())")
    probes = [reader + suffix for reader in readers for suffix in ("()", "")][:: 1 if receiver else 2] + _SETTINGS
    options = [one.name for one in draft.signature if one.name in chosen and not one.is_required]
    made = writing.snippet(setup, [f"result = {call}", *after], probes)
    return {**made, "origin": draft.origin, "options": options}
