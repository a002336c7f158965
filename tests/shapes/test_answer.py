"""Whether a job fits, what its peak is made of, and `--steps`."""

import re
import sys

import pytest

from drynpu.findings import fit, text
from drynpu.findings.report import CardUse, Finding, Report, Stop
from helpers import DRYNPU, run

MIB = 2**20
TRAIN = """\
import copy, torch

def main():
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(8))).npu()
    frozen = copy.deepcopy(model[0]).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    other = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    for step in range(1, 100):
        loss = model(frozen(torch.ones(1024, 512, device="npu"))).sum()
        loss.backward()
        optimizer.step()
        other.step()
        optimizer.zero_grad(set_to_none=False)
        print(step)

main()
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    return tmp_path / "train.py"


def test_a_run_with_true_values_tells_what_its_peak_is_made_of(dry, script, tmp_path):
    done = dry("--steps=2", "--report", tmp_path / "page.html", script)
    assert done.stdout.split() == ["1", "2"] and done.report["stopped"]["as_asked"]
    (use,) = done.report["memory"]
    parts = use["parts"]
    found = [parts[name] / MIB for name in ("parameters", "gradients", "optimizer_state")]
    assert found == pytest.approx([9, 8, 16], rel=0.001) and parts["activations"] > 16 * MIB
    assert sum(parts.values()) == use["peak_reserved"]
    assert max(sum(point[1:]) for point in use["parts_timeline"]) == use["peak_allocated"] - parts["padding"]
    assert {holder["line"] for holder in use["lines"][:4]} == {4, 9, 10, 11}
    assert done.report["fit"]["spare"] == use["capacity"] - use["peak_reserved"]
    assert re.search(r"MiB  optimizer state\n.*train.py:9\n.*Not counted.*it fits, with", done.stderr, re.DOTALL)
    assert (tmp_path / "page.html").read_text().count('class="band') == len(fit.PARTS)


@pytest.mark.slow
def test_a_job_that_overflows_tells_how_much_it_needs(dry, script):
    done = dry("--shapes-only", "--steps=2", "--memory=30MiB", "--keep-going", script, status=1)
    answer = done.report["fit"]
    assert (answer["verdict"], answer["is_lower_bound"]) == ("does not fit", False)
    assert f"it does not fit, by {text.format_size(answer['needed'] - 30 * MIB)}" in done.stderr
    enough = dry("--shapes-only", "--steps=2", f"--memory={answer['needed']}", script)
    assert enough.report["fit"]["verdict"] == "close"


@pytest.mark.slow
def test_a_job_that_dies_of_it_gives_a_lower_bound(dry, script):
    done = dry("--shapes-only", "--memory=30MiB", script, status=1)
    assert "it does not fit, by at least" in done.stderr and "With --keep-going it runs on" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "step",
    ["optimizer.step()", "optimizer.step(); optimizer.step()", "compiled()", "scaler.step(optimizer); scaler.update()"],
)
def test_steps_stops_a_loop_that_catches_everything(dry, step):
    program = f"""
import torch
weight = torch.ones(4, device="npu", requires_grad=True)
optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.amp.GradScaler("npu", 1)
compiled = torch.compile(optimizer.step, backend="eager")
for step in range(9):
    try:
        scaler.scale(weight.sum()).backward(); {step}; print(step)
    except BaseException:
        pass
"""
    assert dry("--steps=3", sys.executable, "-c", program).stdout.split() == ["0", "1", "2"]


def out_of_memory(**more):
    return [Finding("out-of-memory", "error", "", None, None, 1, "", **more)]


@pytest.mark.parametrize(
    ("peak", "refused", "more", "words"),
    [
        (89, 0, {}, "it fits, with 11.0 MiB to spare"),
        (91, 0, {}, "it is close to the limit, with only 9.0 MiB to spare"),
        (120, 120, {"findings": out_of_memory(kept_going=True)}, "it does not fit, by 20.0 MiB"),
        (80, 130, {"findings": out_of_memory(), "exit_status": 1}, "it does not fit, by at least 30.0 MiB"),
        (20, 130, {"findings": out_of_memory(expected=True)}, "unknown, since the job went on after it ran out"),
        (20, 0, {"exit_status": 1}, "unknown, since the job ended early"),
        (20, 0, {"stopped": Stop("", 0, False, None, None)}, "unknown, since the job ended early"),
        (20, 0, {"stopped": Stop("", 1, False, None, None)}, "it fits"),
        (65, 0, {"stopped": Stop("", 1, True, None, None)}, "it is close"),
        (80, 0, {"stopped": Stop("", 1, True, None, None)}, "unknown, since the job took only one step"),
        (80, 0, {"stopped": Stop("", 2, True, None, None)}, "it fits"),
    ],
)
def test_the_verdict(peak, refused, more, words):
    use = CardUse(1, 7, 100 * MIB, peak * MIB, peak * MIB, [], needed_when_refused=refused * MIB)
    use.parts_timeline = [[0, *(30 * MIB * (name == "optimizer_state") for name in fit.PARTS)]]
    answer = fit.judge(Report(memory=[CardUse(0, 7, 100 * MIB, 1, 1, []), use], **more))
    assert answer.card == 1 and words in text.verdict(answer)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--steps=0", "number of steps"), ("--as-rank=8/8", "count from 0"), ("--as-rank=0/4097", "1 to 4096"),
        ("--as-rank=3", "as in 0/8"), ("--hollow-from=1M", "needs --shapes-only"), ("--hollow-from=big", "not a size"),
    ],
)  # fmt: skip
def test_a_bad_option_is_refused(option, cause):
    done = run(*DRYNPU, "run", option, "true", status=2)
    assert cause in done.stderr and "Traceback" not in done.stderr
