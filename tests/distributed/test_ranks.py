"""Jobs of several ranks. Their checks are in ranks/."""

import json
import re
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_collectives(launcher, ranks):
    launcher.check(ranks, "collectives.py")


@pytest.mark.slow
def test_collectives_under_torch_compile(launcher):
    launcher.check(2, "collectives.py", "with_aot_eager")


@pytest.mark.slow
@pytest.mark.parametrize("program", ["collectives.py", "training.py"])
def test_under_inductor(launcher, program):
    launcher.check(2, program, "with_inductor")


@pytest.mark.slow
def test_reductions_give_the_same_bits_in_another_run(launcher):
    outputs = [launcher.check(4, "collectives.py", "check_bits_do_not_depend_on_timing") for _ in range(2)]
    first, second = (sorted(re.findall(r"digest \d \w+", output)) for output in outputs)
    assert len(first) == 4 and first == second


def test_faults_are_explained(launcher):
    """The program catches each error, and the run fails all the same."""
    output = launcher.finish(launcher.start(2, *launcher.torchrun("--nproc-per-node", 2, "faults.py")), succeeds=False)
    assert output.count("passed every check") == 2, output
    assert all(f"error [hccl-{rule}]" in output for rule in ("mismatch", "timeout", "unmatched")), output


def test_pending_calls_keep_their_memory_and_are_waited_for(launcher):
    launcher.check(2, "pending.py")


def test_a_failed_call_is_a_finding_at_its_line_and_fails_the_run(launcher):
    report = launcher.folder / "report.json"
    launcher.finish(launcher.start(2, "--report", report, "unwaited.py"), succeeds=False)
    findings = json.loads(report.read_text())["findings"]
    assert len({finding["line"] for finding in findings}) == 3
    for finding in findings:
        assert finding["rule"] in Path(finding["file"]).read_text().splitlines()[finding["line"] - 1]


def test_training_equals_one_process_and_its_checkpoint_loads_on_one(launcher):
    assert "No backend of type" not in launcher.check(2, "training.py")
    launcher.finish(launcher.start(1, "load_checkpoint.py"))


@pytest.mark.slow
def test_spawn_with_a_visible_card_for_each_process(launcher):
    assert launcher.finish(launcher.start(2, "one_card_each.py", "spawn", launcher.port)).count("trained") == 2


@pytest.mark.slow
def test_two_agents_stand_for_two_machines(launcher):
    agents = [launcher.torchrun("--nnodes", 2, "--node-rank", node, "one_card_each.py", "agent") for node in (0, 1)]
    for rank, job in enumerate([launcher.start(1, *agent) for agent in agents]):
        assert f"rank {rank} trained" in launcher.finish(job)


def test_a_rank_that_dies_ends_the_others_with_no_launcher_to_help(launcher):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(launcher.port), "WORLD_SIZE": "2"}
    jobs = [launcher.start(2, sys.executable, "dying.py", env={**env, "RANK": rank}) for rank in "01"]
    output, _ = (launcher.finish(job, succeeds=False) for job in jobs)
    assert jobs[0].returncode == 1
    assert "lost its connection to rank 1" in output and "rank 0: all_reduce(float32[2], op=SUM)" in output
