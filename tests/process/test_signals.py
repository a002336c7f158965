"""A signal arrives once, however it is sent."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from helpers import DRYNPU, PLAIN_ENVIRONMENT

# Lists the signals that it gets, up to a SIGUSR2, which the launcher passes on after any other.
JOB = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
if sys.argv[1] == "to_a_group_that_the_job_left":
    os.setpgrp()
print(flush=True)
while (number := signal.sigwait({int(sys.argv[2]), signal.SIGUSR2})) != signal.SIGUSR2:
    print(int(number), flush=True)
"""


def to_the_launcher(pid, number):
    os.kill(pid, number)


def to_the_group(pid, number):
    os.killpg(pid, number)


def to_a_group_that_the_job_left(pid, number):
    os.killpg(pid, number)


def as_timeout_does(pid, number):
    os.kill(pid, number)
    os.killpg(pid, number)


def to_each_process(pid, number):
    for process in (psutil.Process(pid), *psutil.Process(pid).children()):
        process.send_signal(number)


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (to_the_launcher, signal.SIGTERM),
        (to_the_group, signal.SIGINT),
        (to_the_group, signal.SIGABRT),
        (to_a_group_that_the_job_left, signal.SIGHUP),
        (as_timeout_does, signal.SIGINT),
        (to_each_process, signal.SIGUSR1),
    ],
)
def test_once(send, number):
    command = [*DRYNPU, "run", sys.executable, "-c", JOB, send.__name__, str(int(number))]
    with subprocess.Popen(command, env=PLAIN_ENVIRONMENT, stdout=subprocess.PIPE, start_new_session=True) as job:
        job.stdout.readline()
        while len(psutil.Process(job.pid).children()) < 2:
            os.sched_yield()
        is_direct = send not in (to_the_launcher, to_a_group_that_the_job_left)
        if is_direct:  # so that the job has taken the signal before a second could merge with it
            job.send_signal(signal.SIGSTOP)
        send(job.pid, number)
        assert int(job.stdout.readline()) == number
        job.send_signal(signal.SIGCONT)
        job.send_signal(signal.SIGUSR2)
        assert job.stdout.read() == b"" and job.wait(30) == 0
