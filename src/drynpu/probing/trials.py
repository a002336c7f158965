"""One call in one dtype, on whichever npu is present."""

from __future__ import annotations

from collections.abc import Set
from typing import Any

import torch
from torch import Tensor

from drynpu.probing import calls
from drynpu.recording import catalogue, outcomes
from drynpu.recording.catalogue import TRANSPOSED, TRIED, Trial
from drynpu.recording.outcomes import Outcome


def _synchronize() -> None:
    torch.npu.synchronize()  # type: ignore[attr-defined]


def canary() -> str | None:
    """Why the device no longer computes, if it does not."""
    try:
        x = torch.empty(2, device="npu").copy_(torch.tensor([1.0, 2.0]))
        return None if (x + x).cpu().tolist() == [2, 4] else "it adds wrongly"
    except Exception as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__


def _described(results: Any, dtype: torch.dtype) -> list[dict[str, Any]]:
    if isinstance(results, list | tuple):
        return [each for result in results for each in _described(result, dtype)]
    if not isinstance(results, Tensor) or results.layout != torch.strided:
        return []
    name = TRIED if results.dtype == dtype else calls.name_of(results.dtype)
    return [{"dtype": name, "strides": list(results.stride()), "contiguous": results.is_contiguous()}]


def make(trial: Trial) -> Outcome:
    """Empty if this torch lacks the overload or the dtype."""
    entry, op = catalogue.entries()[trial.operator], calls.overload_named(trial.operator)
    call, is_transposed = entry.calls[trial.call], trial.dtype == TRANSPOSED
    dtype = getattr(torch, entry.control if is_transposed else trial.dtype, None)
    if op is None or dtype is None or not call.keys() <= {argument.name for argument in op._schema.arguments}:
        return {}
    try:
        arguments = calls.on_card(call, calls.on_host(op, call, dtype), is_transposed)
        _synchronize()
    except Exception as error:
        # Placing an input is itself a call of `copy_`.
        return outcomes.of_error(error) | ({} if trial.operator == "copy_" else {"outcome": outcomes.UNPLACED})
    try:
        results = op(**arguments)
    except Exception as error:
        return outcomes.of_error(error)
    try:
        _synchronize()
    except Exception as error:
        return outcomes.of_error(error) | {"late": True}
    return {"outcome": outcomes.RAN, "results": _described(results, dtype)}


def went_to_host(operator: str, noticed: Set[str]) -> bool:
    """Where the card has no kernel of its own, torch may turn to the `out=` form, and the notice then names that."""
    op = calls.overload_named(operator)
    if operator in noticed or calls.has_kernel(op, "PrivateUse1"):
        return operator in noticed
    return any(form.name().removeprefix("aten::") in noticed for form in calls.forms_of(op) if calls.outs_of(form))
