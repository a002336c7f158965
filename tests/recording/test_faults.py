"""A card whose calls fail late, spoil it, crash or hang; and a command that is stopped."""

import json
import signal
import subprocess
import time
from functools import partial

import psutil
import pytest

from drynpu.recording import file
from drynpu.recording.catalogue import DTYPES, Trial
from helpers import DRYNPU, PLAIN_ENVIRONMENT, run
from recorded_cards import RECORD, STAND_IN, compared

FAULTY = {**STAND_IN, "CARD_FAULTS": 1}


def stop_in_the_hang(command, journal, number):
    environment = {**PLAIN_ENVIRONMENT, **{name: str(value) for name, value in FAULTY.items()}}
    # A shell's background job ignores SIGINT, and its children inherit that.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        before = journal.stat().st_size if journal.exists() else 0
        while not (journal.exists() and journal.read_text()[before:].endswith('["tanh", 0, "int16"]}\n')):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        said = process.communicate()[1]
    assert not psutil.wait_procs(family, timeout=60)[1]
    return process.returncode, said


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    path = tmp_path_factory.mktemp("recordings") / "faulty.json"
    journal = path.with_name("faulty.json.journal")
    command = [*RECORD, "-o", str(path), "--only", "cos.default,log.default", "sin.default", "tanh.default"]
    status, said = stop_in_the_hang(command, journal, signal.SIGINT)
    assert status == 130 and "The same command goes on" in said and not path.exists()
    # A mark that only lasts if the call is not made again; and a line that was torn.
    journal.write_text(journal.read_text().replace("aclnnCos", "aclnnFromBefore") + '{"end": ["ta')
    assert "going on from" in run(*command, "--timeout", 8, env=FAULTY).stderr
    assert not journal.exists()
    return path


def test_each_fault_costs_one_call(faulty):
    outcomes = file.read(faulty).outcomes
    late = {"error": "RuntimeError", "late": True}
    assert {trial.operator: outcome for trial, outcome in outcomes.items() if trial.dtype == "int16"} == {
        "cos": {"outcome": "refused", "kernel": "aclnnFromBefore", "code": 161002, **late},
        "log": {"outcome": "failed", "code": 507035, "poisoned": True, **late},
        "sin": {"outcome": "crashed"},
        "tanh": {"outcome": "hung"},
    }
    for operator in ("cos", "log", "sin", "tanh"):
        assert all(Trial(operator, 0, dtype) in outcomes for dtype in DTYPES)
        assert outcomes[Trial(operator, 0, "int32")]["outcome"] == "ran"
    assert "/" not in faulty.read_text()


@pytest.mark.slow
def test_only_the_parameter_error_is_replayed(faulty):
    found = {operator: replayed for operator, dtypes, _, replayed in compared(faulty) if dtypes == "int16"}
    assert found == {"cos": "yes", **dict.fromkeys(("log", "sin", "tanh"), "no: it is no parameter error")}


@pytest.mark.slow
def test_a_call_that_ends_the_command_twice_is_passed_over(tmp_path):
    command = [*RECORD, "-o", str(tmp_path / "a.json"), "--only", "tanh.default"]
    for _ in range(2):
        stop_in_the_hang(command, tmp_path / "a.json.journal", signal.SIGTERM)
    run(*command, env=FAULTY)
    assert file.read(tmp_path / "a.json").outcomes[Trial("tanh", 0, "int16")] == {"outcome": "crashed"}


@pytest.mark.slow
def test_a_dry_run_does_not_finish_a_cards_journal(tmp_path):
    journal = tmp_path / "a.json.journal"
    journal.write_text(json.dumps({"identity": {"simulated": False, "machine": {"chip": "Ascend910B3"}}}) + "\n")
    assert "is from another device" in run(*RECORD, "-o", tmp_path / "a.json", "--only", "cos", status=2).stderr
    assert list(tmp_path.iterdir()) == [journal]


@pytest.mark.slow
def test_the_simulated_machine_alone_is_no_npu(tmp_path):
    """npu-smi and the toolkit's files are still there, when a job drops the path that has the device."""
    done = run(*DRYNPU, "run", "env", "-u", "PYTHONPATH", *DRYNPU, "record", "-o", tmp_path / "a.json", status=2)
    assert "found no npu to record" in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())
