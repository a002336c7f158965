"""One rank's part in a group: it orders the calls, has the ranks agree on each, and explains what goes wrong."""

from __future__ import annotations

import contextlib
import json
import math
import queue
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from drynpu.findings.locate import Place, places
from drynpu.guard import stopping
from drynpu.hccl import calls, collectives, link
from drynpu.hccl.calls import Call
from drynpu.hccl.collectives import Transfer
from drynpu.hccl.held_memory import HeldMemory
from drynpu.hccl.lane import Lane
from drynpu.hccl.link import Link, LinkError
from drynpu.hccl.options import is_deterministic
from drynpu.hccl.refusals import record, refuse
from drynpu.hccl.rendezvous import Meeting, machine_id
from drynpu.hccl.request import Request
from drynpu.state import ipc
from drynpu.state.devices import current_device, set_device
from drynpu.state.lifecycle import physical_id

Done = Callable[[str | None, bool], None]  # takes the error, if there is one, and whether it is news
LaneKey = tuple[str, int]
# Forms that end in the same HCCL call, so that ranks may mix them.
_SAME_ON_THE_CARD = {
    "all_reduce_coalesced": "all_reduce",
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "all_to_all_single": "all_to_all",
}
_COUNTERPART = {"send": "recv", "recv": "send"}
_UNMATCHED = "hccl: {} had not been matched when its group ended, which on a card hangs."
_POLL_SECONDS = 0.1
_HANG_UP_SECONDS = 2


class _Mismatch(Exception):
    pass


@dataclass
class Job:
    request: Request
    text: str  # taken at the call, as the program may change its tensors afterwards
    place: Place
    transfer: Transfer
    memory: HeldMemory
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
        self._lanes: dict[LaneKey, Lane] = defaultdict(Lane)
        self.connect()

    def connect(self) -> None:
        self._meeting = Meeting(self._store, self.rank, self.ranks)
        self._gloo: Any = self._meeting.connect(self._connect_timeout)
        self._sent_to_self: queue.SimpleQueue[tuple[Job, torch.Tensor] | None] = queue.SimpleQueue()
        self._failure: str | None = None
        self._is_ending = self._is_aborted = False
        self._issued: Counter[LaneKey] = Counter()
        self._ended: Counter[LaneKey] = Counter()

    def prepare(self, request: Request, timeout: timedelta, card: int | None) -> Job:
        """Raises what HCCL refuses at the call."""
        with ipc.sending:
            transfer, memory = collectives.transfer_for(request), HeldMemory(request)
        if tensors := request.tensors:
            card = tensors[0].device.index
        elif card is None:
            card = current_device() if self.card is None else self.card
        self.card = card
        return Job(request, str(request), places()[0], transfer, memory, card, timeout, is_deterministic())

    def start(self, job: Job, blocking: bool, done: Done) -> None:
        """Whatever goes wrong from here on is given to `done`."""
        lane = (job.request.name, job.request.peer) if job.request.is_message else ("collectives", 0)
        jobs, card, caller = [job], job.card, threading.get_ident()

        def run() -> None:
            if threading.get_ident() != caller:
                set_device(card)  # a future's callbacks run on this thread
            outcome: tuple[str | None, bool] = "hccl: the call was interrupted.", False
            try:
                outcome = self._attempt(jobs.pop())  # popped, so that the tensors are let go before anyone is told
            finally:
                self._ended[lane] += 1
                done(*outcome)

        self._issued[lane] += 1
        self._lanes[lane].submit(run, blocking)

    def close(self, patience: float = math.inf) -> None:
        """Lets pending calls end, for up to `patience` seconds. Those that are left have failed."""
        deadline = time.monotonic() + patience
        while not self._drain(_POLL_SECONDS) and time.monotonic() < deadline and self._can_all_be_matched():
            pass
        self._is_ending = True
        if not self._drain(0):
            link.hang_up(self._gloo)
        if not (self._sent_to_self.empty() or self._is_aborted) and (sent := self._sent_to_self.get()):
            record("hccl-unmatched", _UNMATCHED.format(sent[0].text), sent[0].place)
        self._sent_to_self.put(None)
        self._drain(_HANG_UP_SECONDS)
        self._failure = self._failure or "The group was shut down."
        while self._lanes:
            self._lanes.popitem()[1].close()
        self._gloo = None

    def abort(self) -> None:
        """Drops pending calls, as the program asked, so that is no finding."""
        self._is_aborted = True
        self.close(0)

    def is_busy(self) -> bool:
        return not self._drain(0)

    def _drain(self, seconds: float) -> bool:
        return all(lane.drain(seconds) for lane in list(self._lanes.values()))

    def _can_all_be_matched(self) -> bool:
        """Not if a message waits for a rank that is closing too, and has made fewer calls. An idle one hangs up."""
        issued = self._issued.copy()
        waiting = [lane for lane, count in issued.items() if lane[0] in _COUNTERPART and count > self._ended[lane]]
        counts = {f"{name} {peer}": count for (name, peer), count in issued.items()}
        theirs = self._meeting.compare_last_calls(counts, {peer for _, peer in waiting})
        return all(
            peer not in theirs or self._ended[name, peer] < theirs[peer].get(f"{_COUNTERPART[name]} {self.rank}", 0)
            for name, peer in waiting
        )

    def _attempt(self, job: Job) -> tuple[str | None, bool]:
        if self._failure:
            return f"hccl: {job.text} cannot run, because its group has failed or ended. {self._failure}", False
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode(False):
                self._carry_out(job)
                job.memory.deliver()
        except LinkError as error:
            if self._is_aborted:
                return f"hccl: {job.text} did not finish. The group was shut down.", False
            stopping.follow_the_others()
            rule, self._failure = self._explain(error, job)
            return record(rule, self._failure, job.place)
        except _Mismatch as error:
            return record("hccl-mismatch", str(error), job.place)
        except Exception as error:  # it belongs to whoever waits for the call
            return str(error), True
        return None, False

    def _carry_out(self, job: Job) -> None:
        request, transfer = job.request, job.transfer
        tag, peers = link.COLLECTIVES, [rank for rank in range(request.size) if rank != self.rank]
        if request.is_message:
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
            card = everyone[shared[0]].card
            refuse("hccl-shared-card", job.text, place=job.place, first=first, second=second, card=card)
        if subject := calls.find_disagreement(everyone, self.ranks):
            self._raise_disagreement(subject, {rank: call.text for rank, call in everyone.items()})
        channel.in_rank_order = any(call.deterministic for call in everyone.values())
        return transfer.run(channel) if transfer.run else channel.exchange(transfer.sends, transfer.receives)

    def _call(self, job: Job) -> Call:
        request, transfer = job.request, job.transfer
        terms = transfer.terms
        if not request.is_message:
            name = _SAME_ON_THE_CARD.get(request.name, request.name)
            terms = {"collective": name, "root": request.peer, "reduce op": request.op, **terms}
        sends, expects = (
            [calls.amount(parcel) for parcel in parcels] for parcels in (transfer.sends, transfer.receives)
        )
        return Call(
            job.text, self._machine, physical_id(job.card), job.deterministic, terms, transfer.shapes, sends, expects
        )

    def _pass_to_self(self, job: Job) -> None:
        """gloo has no connection from a rank to itself."""
        if job.request.name == "send":
            self._sent_to_self.put((job, job.transfer.sends[self.rank][0].clone()))
            return
        sent = None
        with contextlib.suppress(queue.Empty):
            sent = self._sent_to_self.get(timeout=job.timeout.total_seconds())
        if not sent:
            raise _Mismatch(f"hccl: {job.text} was not matched: this rank sent itself nothing.")
        if sent[0].transfer.terms != job.transfer.terms:
            self._raise_disagreement("the message", {self.rank: f"{sent[0].text}, then {job.text}"})
        job.transfer.receives[self.rank][0].copy_(sent[1])

    def _raise_disagreement(self, subject: str, texts: Mapping[int, str]) -> None:
        raise _Mismatch(
            f"hccl: the ranks' calls do not match, which on a card hangs or corrupts data. They disagree on {subject}."
            + self._list(texts)
        )

    def _explain(self, error: LinkError, job: Job) -> tuple[str, str]:
        """The rule, and the error's text."""
        if self._is_ending:
            return "hccl-unmatched", _UNMATCHED.format(job.text)
        notes = self._meeting.compare_notes(job.text)
        who = "another rank" if error.peer is None else f"rank {self.ranks[error.peer]}"
        if error.timed_out:
            rule, what = "hccl-timeout", f"timed out after {job.timeout.total_seconds():g} s, waiting for {who}"
        else:
            rule, what = "hccl-lost-rank", f"lost its connection to {who}, which has died, exited or given up waiting"
        texts = {rank: notes.get(rank, "gone, or in no call of this group") for rank in range(len(self.ranks))}
        return rule, f"hccl: rank {self.ranks[self.rank]} {what}.{self._list(texts)}\ngloo said: {error}"

    def _list(self, texts: Mapping[int, str]) -> str:
        return "".join(f"\n  rank {self.ranks[rank]}: {text}" for rank, text in texts.items())
