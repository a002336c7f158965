import signal
import subprocess
import sys

import pytest

from helpers import DRYNPU, PLAIN_ENVIRONMENT, dry_run, run

DESCRIBE = """
import torch
print(torch.npu.get_device_name(), torch.npu.device_count(), torch.npu.mem_get_info()[1], torch.ones(1).npu().device)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "echo.py").write_text("import sys; print(sys.argv[1:], sys.stdin.read()); sys.exit(7)")


@pytest.mark.parametrize("target", [["echo.py"], ["-m", "echo"], [sys.executable, "echo.py"]])
def test_arguments_streams_and_status_belong_to_the_target(target):
    arguments = ["--devices", "x", "-m", "--help", "--", "a b", ""]
    assert run(*DRYNPU, "run", *target, *arguments, input="piped", status=7).stdout == f"{arguments} piped\n"


def test_options_and_variables_reach_grandchildren():
    program = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {DESCRIBE!r}], check=True)"
    done = dry_run(program, "--chip", "910b4", "--memory", "8 gb", env={"DRYNPU_DEVICES": 3})
    assert done.stdout == f"Ascend910B4 3 {2**33} npu:0\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_signals_reach_the_target(number):
    program = f"import signal as s, time; s.signal({number}, s.SIG_DFL); print(flush=True); time.sleep(60)"
    command = [*DRYNPU, "run", sys.executable, "-c", program]
    with subprocess.Popen(command, env=PLAIN_ENVIRONMENT, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == -number


def assert_refused(*arguments, saying, **options):
    done = run(*DRYNPU, *arguments, status=2, **options)
    assert saying in done.stderr and "Traceback" not in done.stderr
    assert done.stdout == "" and len(done.stderr.splitlines()) <= 3


@pytest.mark.parametrize(
    ("arguments", "saying"),
    [
        ([], "nothing to run"),
        (["absent.py"], "script not found: 'absent.py'"),
        (["absent-command"], "command not found"),
        (["."], "is a folder"),
        (["--chip", "H100", "echo.py"], "unknown chip 'H100'"),
        (["--memory", "-3", "echo.py"], "not a memory size"),
        (["--devices", "0", "echo.py"], "not a number of devices"),
    ],
)
def test_bad_input(arguments, saying):
    assert_refused("run", *arguments, saying=saying)


@pytest.mark.parametrize("env", [{"PATH": "", "CXX": ""}, {"CXX": "no-such-compiler"}])
def test_no_compiler(env):
    env = {**env, "DRYNPU_CACHE_DIR": "cache"}
    assert_refused("run", "echo.py", saying="no C++ compiler", env=env)
    assert "apt install g++" in run(*DRYNPU, "doctor", env=env, status=1).stdout


def test_a_torch_that_is_too_old(tmp_path):
    (tmp_path / "old/torch").mkdir(parents=True)
    (tmp_path / "old/torch/__init__.py").write_text("__version__ = '2.7.0+cpu'")
    assert_refused("run", "echo.py", saying="torch 2.7.0+cpu is too old", env={"PYTHONPATH": "old"})


def test_doctor_on_a_fit_machine():
    report = run(*DRYNPU, "doctor").stdout
    assert "npu:0 computes" in report and PLAIN_ENVIRONMENT["DRYNPU_CACHE_DIR"] in report
