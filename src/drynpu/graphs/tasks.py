"""Marking parts of a capture: groups of steps that can be replaced later, and the card's super kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from drynpu.state.capture import bad_argument, capture, misuse

if TYPE_CHECKING:
    from drynpu.graphs.steps import TaskGroup


def graph_task_group_begin(stream: torch.Stream) -> None:
    _next_task_group("graph_task_group_begin")


def graph_task_group_end(stream: torch.Stream) -> TaskGroup:
    """The handle for `graph_task_update_begin`."""
    return _next_task_group("graph_task_group_end")


def _next_task_group(caller: str) -> TaskGroup:
    from drynpu.graphs.steps import TaskGroup

    if capture.recorder is None or capture.updated:
        misuse(f"{caller} can only be called during a capture.")
    groups: list[TaskGroup] = capture.recorder.recording.groups
    groups.append(TaskGroup())
    return groups[-2]


def graph_task_update_begin(stream: torch.Stream, handle: TaskGroup) -> None:
    """The calls up to `graph_task_update_end` do not run: they take the place of the group's."""
    if not hasattr(handle, "steps"):
        raise TypeError(f"handle must come from graph_task_group_end, but is {handle!r}")
    from drynpu.graphs.recorder import Recorder

    capture.start(Recorder())
    capture.updated = handle


def graph_task_update_end(stream: torch.Stream) -> None:
    recorder, group = capture.recorder, capture.updated
    if recorder is None or group is None:
        misuse("graph_task_update_end() called before graph_task_update_begin().")
    capture.stop()
    group.steps = recorder.recording.steps


def super_kernel_scope_begin(scope_name: str | None = None) -> None:
    """Marks work for `super_kernel_optimize`, which changes no value."""
    _check_scope_name(scope_name)


def super_kernel_scope_end(scope_name: str | None = None) -> None:
    _check_scope_name(scope_name)


def _check_scope_name(name: str | None) -> None:
    if name is not None and not name.strip():
        bad_argument("scope_name should be None or a non-empty string.")
