"""Which API each name is, and whether this torch has it."""

from __future__ import annotations

import sys
from typing import Any

from drynpu.consistency.audit.library import Library
from drynpu.consistency.environments import Environment
from drynpu.consistency.names import MAX_NAMES, full_name
from drynpu.consistency.results import Result
from drynpu.consistency.support import SupportIndex
from drynpu.consistency.workers import Worker
from drynpu.errors import DrynpuError

_SECONDS = 120
Descriptions = dict[str, dict[str, Any]]


def results_for(names: list[str]) -> list[Result]:
    if len(names) > MAX_NAMES:
        raise DrynpuError(f"{len(names):,} APIs are too many for one run. Give at most {MAX_NAMES:,}.")
    return [Result(typed, full_name(typed) or "") for typed in names]


def _describe(worker: Worker, results: list[Result], members: bool = False) -> Descriptions:
    names = list(dict.fromkeys(result.name for result in results if result.name))
    described = {}
    for event in worker.ask("describe", _SECONDS, names=names, members=members):
        if event.pop("event") == "died":
            raise DrynpuError(f"{worker.python} could not look up the names: {event['message']}")
        described[event.pop("name")] = event
    return described


def with_members(results: list[Result], environment: Environment) -> list[Result]:
    with environment.worker() as worker:
        described = _describe(worker, results, members=True)
    listed = [described.get(one.name, {}).get("members") or [one.api] for one in results]
    return results_for(list(dict.fromkeys(name for names in listed for name in names)))


def describe_on(worker: Worker, results: list[Result], library: Library) -> Descriptions:
    described = _describe(worker, results)
    for name, description in described.items():
        # An attribute that __init__ sets is in the source, and not on the class.
        if not description["exists"] and library.is_instance_attribute(name):
            described[name] = {"exists": True, "kind": "attribute"}
    return described


def describe_from_source(results: list[Result], library: Library) -> Descriptions:
    """torch is imported only for the names that its source does not define."""
    described: Descriptions = {result.name: {"exists": True} for result in results}
    if doubtful := [result for result in results if result.name and not library.defines(result.name)]:
        environment = Environment(sys.executable)
        is_the_devices = any("npu" in result.name.replace("_", ".").split(".") for result in doubtful)
        with (environment.with_device() if is_the_devices else environment).worker() as worker:
            described |= _describe(worker, doubtful)
    return described


def identify(results: list[Result], descriptions: list[Descriptions], support: SupportIndex) -> None:
    """By the first environment that has the API."""
    for result in (result for result in results if result.name):
        answers = [described[result.name] for described in descriptions]
        result.about = next((answer for answer in answers if answer["exists"]), {})
        result.exists = bool(result.about)
        if not result.exists:
            result.is_known_elsewhere = bool(support.find(result.name))
            close = [*answers[0]["suggestions"], *support.names_like(result.name)]
            result.suggestions = [name for name in dict.fromkeys(close) if name != result.name][:3]
