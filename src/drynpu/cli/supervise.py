"""Runs a job as a child, so that something is left to report when it crashes, and otherwise stays out of its way.

The job shares our process group, and so the terminal. A signal to the whole group reaches it directly, and one to us
alone has to be passed on. The two look the same from here, so a witness in the group says whether it got one too.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from typing import NoReturn

from drynpu.errors import DrynpuError

_LEFT_ALONE = ("KILL", "STOP", "TSTP", "TTIN", "TTOU", "CONT", "SEGV", "BUS", "FPE", "ILL", "PIPE", "XFSZ")
_AWAITED = signal.valid_signals() - {signal.Signals[f"SIG{name}"] for name in _LEFT_ALONE}
_SAME_SENDING_SECONDS = 0.05  # `timeout` and batch systems signal the processes one after another
_PR_SET_PDEATHSIG = 1

# It starts with our signals blocked. Asked for one, it takes it and answers with the senders, where they are known.
_WITNESS = """
import signal, sys
for line in sys.stdin:
    senders = []
    while int(line) in signal.sigpending():
        take = getattr(signal, "sigwaitinfo", signal.sigwait)
        senders.append(getattr(take({int(line)}), "si_pid", 0))
    print(*senders, flush=True)
"""


def supervise(command: list[str]) -> int:
    """The job's exit status, negative for a signal. Signals stay blocked, so that the report is not cut short."""
    signal.signal(signal.SIGCHLD, lambda *_: None)  # an ignored signal could not be waited for
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)

    def prepare_child() -> None:
        if sys.platform == "linux":  # SIGKILL cannot be forwarded
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        job = subprocess.Popen(command, close_fds=False, preexec_fn=prepare_child)
    except OSError as error:
        raise DrynpuError(f"cannot start {command[0]}: {error.strerror}. Check its first line, the #!.") from None
    # With the job's words on its command line, so that `pkill -f` picks both or neither.
    asking = [sys.executable, "-I", "-S", "-c", _WITNESS, *command]
    pipe = subprocess.PIPE
    with subprocess.Popen(asking, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, bufsize=0) as witness:
        while job.poll() is None:
            number, sender = _take(_AWAITED)
            if number != signal.SIGCHLD:
                _pass_on(number, [sender], job, witness)
        witness.kill()
    return job.returncode


def _pass_on(number: int, senders: list[int], job: subprocess.Popen[bytes], witness: subprocess.Popen[bytes]) -> None:
    time.sleep(_SAME_SENDING_SECONDS)
    if number in signal.sigpending():
        senders.append(_take({number})[1])
    assert witness.stdin and witness.stdout
    with contextlib.suppress(OSError):  # with no witness, twice is better than never
        witness.stdin.write(b"%d\n" % number)
        to_the_group = set(map(int, witness.stdout.readline().split()))
        if os.getpgid(job.pid) == os.getpgrp():
            senders = [sender for sender in senders if sender not in to_the_group]
    for _ in senders:
        job.send_signal(number)


def _take(numbers: Iterable[int]) -> tuple[int, int]:
    """The next of these signals, and its sender."""
    if sys.platform == "linux":
        info = signal.sigwaitinfo(numbers)
        return info.si_signo, info.si_pid
    return signal.sigwait(numbers), 0


def exit_as(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the job's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
    sys.exit(status if status >= 0 else 128 - status)
