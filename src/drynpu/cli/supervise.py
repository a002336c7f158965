"""Runs a job as a child, so that something is left to report when it crashes, and otherwise stays out of its way."""

from __future__ import annotations

import ctypes
import os
import resource
import signal
import subprocess
import sys
from typing import NoReturn

from drynpu.errors import DrynpuError

_FORWARDED = {
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
}
_FROM_TERMINAL = {signal.SIGINT, signal.SIGQUIT}
_PR_SET_PDEATHSIG = 1


def supervise(command: list[str]) -> int:
    """The job's exit status, negative for a signal. Signals stay blocked, so that the report is not cut short."""
    awaited = {*_FORWARDED, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, lambda *_: None)  # an ignored signal could not be waited for
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def prepare_child() -> None:
        if sys.platform == "linux":  # SIGKILL cannot be forwarded
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        job = subprocess.Popen(command, close_fds=False, preexec_fn=prepare_child)
    except OSError as error:
        raise DrynpuError(f"cannot start {command[0]}: {error.strerror}. Check its first line, the #!.") from None
    while job.poll() is None:
        number, from_terminal = _next_signal(awaited)
        if number != signal.SIGCHLD and not from_terminal:  # a terminal sends its own to the job too
            job.send_signal(number)
    return job.returncode


def _next_signal(awaited: set[signal.Signals]) -> tuple[int, bool]:
    if sys.platform == "linux":
        info = signal.sigwaitinfo(awaited)
        # Above zero, the code says that the kernel sent it.
        return info.si_signo, info.si_signo in _FROM_TERMINAL and info.si_code > 0
    number = signal.sigwait(awaited)
    return number, number in _FROM_TERMINAL and os.isatty(0)


def exit_as(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the job's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
    sys.exit(status if status >= 0 else 128 - status)
