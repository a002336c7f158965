"""One rank's part in a group: it orders the calls, has the ranks agree on each, and explains what goes wrong."""

from __future__ import annotations

import json
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from drynpu.device.hccl import calls, collectives, link
from drynpu.device.hccl.calls import Call
from drynpu.device.hccl.collectives import Plan
from drynpu.device.hccl.lane import Lane
from drynpu.device.hccl.link import Link, LinkError
from drynpu.device.hccl.options import is_deterministic
from drynpu.device.hccl.refusals import refuse
from drynpu.device.hccl.rendezvous import Meeting, machine_id
from drynpu.device.hccl.request import Request
from drynpu.device.runtime.devices import current_device, set_device
from drynpu.device.runtime.lifecycle import physical_id

Done = Callable[[str | None], None]  # takes the error, if there is one
_POINT_TO_POINT = ("send", "recv")
# Forms that end in the same HCCL call, so that ranks may mix them.
_SAME_ON_THE_CARD = {
    "all_reduce_coalesced": "all_reduce",
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "all_to_all_single": "all_to_all",
}
_HANG_UP_SECONDS = 2


@dataclass
class _Job:
    request: Request
    plan: Plan
    card: int
    timeout: timedelta
    deterministic: bool


class Communicator:
    """`rank` counts within the group; `ranks` has each member's global rank, which is what messages give."""

    def __init__(self, store: dist.Store, rank: int, ranks: Sequence[int], connect_timeout: timedelta) -> None:
        self.rank, self.ranks = rank, list(ranks)
        self.card: int | None = None  # of the latest call
        self._store, self._connect_timeout = store, connect_timeout
        self._machine = machine_id()
        # Collectives share a lane. Each direction to each peer has its own, so that an isend holds up nothing else.
        self._lanes: dict[tuple[str, int], Lane] = defaultdict(Lane)
        self._sent_to_self: queue.SimpleQueue[tuple[Call, torch.Tensor]] = queue.SimpleQueue()
        self._failure: str | None = None
        self.connect()

    def connect(self) -> None:
        self._meeting = Meeting(self._store, self.rank, self.ranks)
        self._gloo: Any = self._meeting.connect(self._connect_timeout)
        self._failure = None

    def start(self, request: Request, timeout: timedelta, blocking: bool, card: int | None, done: Done) -> None:
        """Raises what HCCL refuses at the call. Whatever goes wrong later is given to `done`."""
        plan = collectives.plan(request)
        if tensors := request.tensors:
            card = tensors[0].device.index
        elif card is None:
            card = current_device() if self.card is None else self.card
        self.card = card
        jobs = [_Job(request, plan, card, timeout, is_deterministic())]
        caller = threading.get_ident()

        def run() -> None:
            if threading.get_ident() != caller:
                set_device(card)  # a future's callbacks run on this thread
            # Popped, so that the tensors are let go before anyone is told.
            done(self._attempt(jobs.pop()))

        lane = (request.name, request.peer) if request.name in _POINT_TO_POINT else ("collectives", 0)
        self._lanes[lane].submit(run, blocking)

    def close(self, patience: float | None) -> None:
        """Lets pending calls end, for `patience` seconds or else until their timeouts. A recv is not waited for."""
        lanes = dict(self._lanes)
        deadline = time.monotonic() + (patience or 0)
        for (name, _), lane in lanes.items():
            if name != "recv":
                lane.drain(None if patience is None else max(0, deadline - time.monotonic()))
        self._failure = "The group was shut down."
        if self._gloo and not all(lane.drain(0.05) for lane in lanes.values()):
            link.hang_up(self._gloo)
        for lane in lanes.values():
            lane.drain(_HANG_UP_SECONDS)
            lane.close()
        self._lanes.clear()
        self._gloo = None

    def _attempt(self, job: _Job) -> str | None:
        try:
            if self._failure:
                return f"hccl: {job.request} cannot run, because its group has failed or ended. {self._failure}"
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode(False):
                self._carry_out(job)
        except LinkError as error:
            explanation = self._explain(error, job)
            self._failure = self._failure or explanation
            return explanation
        except Exception as error:  # it belongs to whoever waits for the call
            return str(error)
        return None

    def _carry_out(self, job: _Job) -> None:
        request, plan = job.request, job.plan
        tag, peers = link.COLLECTIVES, [rank for rank in range(request.size) if rank != self.rank]
        if request.name in _POINT_TO_POINT:
            if request.peer == self.rank:
                return self._pass_to_self(job)
            is_upward = (request.name == "send") == (self.rank < request.peer)
            tag, peers = link.TO_HIGHER_RANK if is_upward else link.TO_LOWER_RANK, [request.peer]
        channel = Link(self._gloo, self.rank, request.size, tag, time.monotonic() + job.timeout.total_seconds())
        own = self._call(job)
        answers = channel.swap(json.dumps(own).encode(), peers)
        theirs = {peer: Call(*json.loads(answer)) for peer, answer in zip(peers, answers, strict=True)}
        everyone = dict(sorted({self.rank: own, **theirs}.items()))
        if shared := calls.find_shared_card(everyone):
            first, second = (self.ranks[rank] for rank in shared)
            refuse("hccl-shared-card", own.text, first=first, second=second, card=everyone[shared[0]].card)
        if subject := calls.find_disagreement(everyone, self.ranks):
            self._raise_disagreement(subject, {rank: call.text for rank, call in everyone.items()})
        channel.in_rank_order = any(call.deterministic for call in everyone.values())
        return plan.run(channel) if plan.run else channel.exchange(plan.sends, plan.receives)

    def _call(self, job: _Job) -> Call:
        request, plan = job.request, job.plan
        terms = plan.terms
        if request.name not in _POINT_TO_POINT:
            name = _SAME_ON_THE_CARD.get(request.name, request.name)
            terms = {"collective": name, "root": request.peer, "reduce op": request.op, **terms}
        sends, expects = ([calls.amount(parcel) for parcel in parcels] for parcels in (plan.sends, plan.receives))
        return Call(
            str(request), self._machine, physical_id(job.card), job.deterministic, terms, plan.shapes, sends, expects
        )

    def _pass_to_self(self, job: _Job) -> None:
        """gloo has no connection from a rank to itself."""
        own = self._call(job)
        if job.request.name == "send":
            self._sent_to_self.put((own, job.plan.sends[self.rank][0].clone()))
            return
        try:
            sent, data = self._sent_to_self.get(timeout=job.timeout.total_seconds())
        except queue.Empty:
            raise RuntimeError(f"hccl: {job.request} timed out: this rank sent itself nothing.") from None
        if sent.terms != own.terms:
            self._raise_disagreement("the message", {self.rank: f"{sent.text}, then {own.text}"})
        job.plan.receives[self.rank][0].copy_(data)

    def _raise_disagreement(self, subject: str, texts: Mapping[int, str]) -> None:
        raise RuntimeError(
            f"hccl: the ranks' calls do not match, which on a card hangs or corrupts data. They disagree on {subject}."
            + self._list(texts)
        )

    def _explain(self, error: LinkError, job: _Job) -> str:
        if self._failure:
            return f"hccl: {job.request} did not finish. {self._failure}"
        notes = self._meeting.compare_notes(str(job.request))
        who = "another rank" if error.peer is None else f"rank {self.ranks[error.peer]}"
        if error.timed_out:
            what = f"timed out after {job.timeout.total_seconds():g} s, waiting for {who}"
        else:
            what = f"lost its connection to {who}, which has died, exited or given up waiting"
        texts = {rank: notes.get(rank, "gone, or in no call of this group") for rank in range(len(self.ranks))}
        return f"hccl: rank {self.ranks[self.rank]} {what}.{self._list(texts)}\ngloo said: {error}"

    def _list(self, texts: Mapping[int, str]) -> str:
        return "".join(f"\n  rank {self.ranks[rank]}: {text}" for rank, text in texts.items())
