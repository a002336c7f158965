import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from helpers import DRYNPU, PLAIN_ENVIRONMENT

PROGRAMS = Path(__file__).parent / "ranks"
ENVIRONMENT = {**PLAIN_ENVIRONMENT, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
if sys.platform == "linux":
    ENVIRONMENT["GLOO_SOCKET_IFNAME"] = "lo"  # for the groups that are plain gloo


class Launcher:
    """Starts jobs on loopback under `drynpu run`, and knows every process that came of them."""

    def __init__(self, folder):
        self.folder = folder
        self.jobs = []
        with socket.create_server(("127.0.0.1", 0)) as server:
            self.port = server.getsockname()[1]

    def start(self, devices, *command, env=None):
        log = self.folder / f"job{len(self.jobs)}.log"
        words = [*DRYNPU, "run", "--devices", devices, *command]
        environment = {
            **ENVIRONMENT,
            "HF_HOME": str(self.folder / "hub"),
            "TEST_FOLDER": str(self.folder),
            **(env or {}),
        }
        with log.open("w") as output:
            job = subprocess.Popen(list(map(str, words)), env=environment, cwd=PROGRAMS, stdout=output, stderr=output)
        job.log = log
        self.jobs.append(job)
        return job

    def finish(self, job, succeeds=True):
        with suppress(subprocess.TimeoutExpired):
            job.wait(280)
        output = job.log.read_text()
        assert job.returncode is not None and (job.returncode == 0) == succeeds, f"{job.returncode}\n{output}"
        return output

    def torchrun(self, *arguments):
        return ["torchrun", "--master-addr", "127.0.0.1", "--master-port", self.port, *arguments]

    def check(self, ranks, program, *arguments, env=None):
        """Runs a program of checks under torchrun; see ranks/harness.py."""
        command = self.torchrun("--nproc-per-node", ranks, program, *arguments)
        output = self.finish(self.start(ranks, *command, env=env))
        assert output.count("passed every check") == ranks, output
        return output

    def survivors(self):
        """The live descendants of this test's jobs, orphans included."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.pid != os.getpid() and process.environ().get("TEST_FOLDER") == str(self.folder):
                    found.append(process)
        return found


@pytest.fixture
def launcher(tmp_path):
    from drynpu.hccl.bridge import backend_library  # imports torch, which has to wait for activation

    backend_library().ensure_built()  # or the first job's timeouts would have to cover the build
    launcher = Launcher(tmp_path)
    yield launcher
    _, left = psutil.wait_procs(launcher.survivors(), timeout=5)
    for process in left:
        process.kill()
    assert not left
