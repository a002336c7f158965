import json
import re
import signal
import subprocess
import sys
import textwrap

import pytest

from drynpu.ascend.rules import RULES
from helpers import DRYNPU, PLAIN_ENVIRONMENT, run

FAULTY = """\
import torch
wide = torch.ones(2, dtype=torch.float64).npu()
for _ in range(3):
    print(wide.repeat_interleave(2).tolist())
print((torch.ones(2).npu() + torch.ones(2)).tolist())
leaf = torch.ones(2).npu().requires_grad_()
leaf.lgamma().sum().backward()
print(torch.ones(2**24, device="npu").sum().item())
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def dry_run(program, *flags, name="job.py", **options):
    with open(name, "w") as file:
        file.write(textwrap.dedent(program))
    return run(*DRYNPU, "run", "--report", "report.json", *flags, name, **options)


def report():
    with open("report.json") as file:
        return json.load(file)


def found():
    return [(item["rule"], item["severity"], item["line"], item["count"]) for item in report()["findings"]]


def test_keep_going_finds_everything_in_one_run(tmp_path):
    done = dry_run(FAULTY, "--keep-going", "--memory", "32M", status=1)
    assert done.stdout == "[1.0, 1.0, 1.0, 1.0]\n" * 3 + "[2.0, 2.0]\n16777216.0\n"
    assert found() == [
        ("float64-kernel", "error", 4, 3),
        ("device-mismatch", "error", 5, 1),
        ("out-of-memory", "error", 8, 1),
        ("host-fallback", "note", 7, 1),  # lgamma
        ("host-fallback", "note", 7, 1),  # digamma, in backward
    ]
    assert report()["version"] == 1 and report()["findings"][0]["file"] == str(tmp_path / "job.py")
    assert "job.py:4\n  error [float64-kernel] repeat_interleave has no kernel for DT_DOUBLE (3 times)" in done.stderr
    peak = "peak memory npu:0 68.0 MiB of 32.0 MiB; it does not fit, by 36.0 MiB"
    assert f"\ndrynpu: 3 errors, 2 notes; {peak}; ran " in done.stderr


def test_a_caught_refusal_leaves_the_status_alone_and_an_allowed_rule_is_silent():
    program = """
        import contextlib, torch
        with contextlib.suppress(RuntimeError):
            torch.ones(2).npu() + torch.ones(2)
        print(torch.ones(2).npu().double().expm1().dtype)
    """
    assert dry_run(program, "--allow", "FLOAT64_downcast,float64-kernel").stdout == "torch.float64\n"
    assert found() == [("device-mismatch", "error", 4, 1)]


def test_a_clean_run_gets_one_line():
    program = "import torch; scaler = torch.npu.amp.GradScaler(); print(scaler.scale(torch.rand(2).npu()))"
    done = dry_run(program, env={"TORCH_NPU_WARNING_DISABLE": 1})
    assert re.fullmatch(
        r"drynpu: no findings; peak memory npu:0 2.0 MiB of 60.96 GiB; ran \d+ operator calls\n", done.stderr
    )


def test_a_tensor_may_outlive_drynpus_modules_at_exit():
    assert "peak memory npu:0" in dry_run("import sys, torch; sys.kept = torch.ones(2).npu()", status=0).stderr


def test_children_are_merged_and_a_crash_loses_nothing():
    program = """\
        import os, subprocess, sys, torch
        for _ in range(20_000):
            torch.ones(1, device="npu").lgamma()
        if len(sys.argv) == 1:
            subprocess.run([sys.executable, __file__, "child"], env={**os.environ, "RANK": "1"})
        os.kill(os.getpid(), 9)
    """
    dry_run(program, status=-9)
    assert found() == [("host-fallback", "note", 3, 40_000)] and report()["findings"][0]["ranks"] == [1]
    assert [use["peak_allocated"] for use in report()["memory"]] == [1024, 1024]


def test_an_interrupt_in_a_loop_of_findings_stops_the_job_and_is_reported():
    program = "import torch; x = torch.ones(1).npu(); print(x.i0(), flush=True)\nwhile True: x.i0()"
    command = [*DRYNPU, "run", "--report", "report.json", sys.executable, "-c", program]
    options = {"stdout": subprocess.PIPE, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, env=PLAIN_ENVIRONMENT, **options) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
    assert found()[0] == ("host-fallback", "note", 1, 1)


def test_compiled_code_meets_rules_from_the_disk_cache_too(tmp_path):
    program = """\
        import torch
        from torch._dynamo.utils import counters
        function = torch.compile(lambda x: x.expm1())
        print(function(torch.zeros(2).double().npu()).tolist(), counters["aot_autograd"]["autograd_cache_hit"])
    """
    env = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache"}
    for hits in (0, 1):
        assert dry_run(program, "--keep-going", env=env, status=1).stdout == f"[0.0, 0.0] {hits}\n"
        assert found() == [("float64-kernel", "error", 3, 1), ("inductor-needs-triton", "note", 4, 1)]


def test_names_stay_text_in_the_page_and_in_annotations(tmp_path):
    done = dry_run(FAULTY, "--report", "page.html", "--format", "github", name="<b>a,%.py", status=1)
    assert "::error file=<b>a%2C%25.py,line=4,title=drynpu float64-kernel::repeat_interleave" in done.stderr
    page = (tmp_path / "page.html").read_text()
    assert "&lt;b&gt;a,%.py:4" in page and "<b>" not in page and "<svg" in page and "http" not in page


@pytest.mark.parametrize(
    ("flags", "saying"),
    [
        (["--report", "absent/r.json"], "cannot write the report"),
        (["--report", "r.txt"], ".json or .html"),
        (["--format", "xml"], "unknown format"),
        (["--allow", "float64-kernal"], "Did you mean float64-kernel?"),
    ],
)
def test_bad_options_are_refused_before_the_job_starts(flags, saying):
    done = dry_run("print('started')", *flags, status=2)
    assert done.stdout == "" and saying in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("workers", ["0", "2"])
def test_pytest_shows_findings_per_test(workers, tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest, torch\n@pytest.mark.parametrize('n', [1, 2])\ndef test(n): torch.ones(n).double().npu().expm1()"
    )
    flags = ["--drynpu", "--drynpu-keep-going", "--drynpu-report=report.json", "-n", workers]
    output = run(sys.executable, "-m", "pytest", *flags, status=1).stdout
    assert "2 passed" in output and "test_it.py::test[2], at test_it.py:3\n  error [float64-kernel]" in output
    assert report()["findings"][0]["tests"] == {"test_it.py::test[1]": 1, "test_it.py::test[2]": 1}


def test_rules_are_listed_with_their_basis():
    listing = run(*DRYNPU, "rules").stdout
    assert all(rule.name in listing and rule.evidence in listing for rule in RULES.values())
