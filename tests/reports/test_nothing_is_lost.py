"""A run that may have lost a finding is never clean, and a report on disk is this run's."""

import os
import signal
import sys
from pathlib import Path

import pytest

from helpers import DRYNPU, dry_run, python, run

LOSSES = {
    "emptied before": "import os, shutil; shutil.rmtree(os.environ['DRYNPU_FINDINGS_DIR']); note()",
    "emptied after": "import os; note(); os.system('rm -r $DRYNPU_FINDINGS_DIR/*')",
    "damaged": "import os; note(); os.system('sed -i s/rule/rile/ $DRYNPU_FINDINGS_DIR/*.jsonl')",
    "no room": "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (0, 0)); note()",
    "no descriptor": "import resource as r; r.setrlimit(r.RLIMIT_NOFILE, (3, 3)); note()",
    "no room in a fork": """
        import os, resource as r
        if not os.fork():
            r.setrlimit(r.RLIMIT_FSIZE, (4096, 4096)); note(); os._exit(0)
        os.wait()
    """,
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_lost_record_fails_the_run(project, loss):
    stderr = project.run(LOSSES[loss], status=1).stderr
    assert stderr.splitlines()[-1].startswith("drynpu: incomplete") and "no findings" not in stderr
    assert project.report()["incomplete"] and project.report()["exit_status"] == 1
    assert ("cannot record" in stderr) == (loss not in ("emptied after", "damaged"))


def test_a_refusal_that_cannot_be_recorded_is_raised(project):
    assert "ZeroDivisionError" in project.run(LOSSES["no room"] + "; refuse()", "--keep-going", status=1).stderr


def test_a_cleared_environment_loses_neither_the_findings_nor_the_machine():
    program = """
        import os
        os.environ.clear()
        import torch
        os.environ.clear()
        print(torch.ones(2, dtype=torch.float64, device="npu:1").expm1().device)
    """
    done = dry_run(program, "--keep-going", "--devices", 2, status=1)
    assert done.stdout == "npu:1\n" and "1 error, 0 notes; peak memory npu:1" in done.stderr


def test_a_child_that_is_given_only_the_path(project):
    project.write("child.py", "note()")
    project.run(
        "import os, sys; os.execle(sys.executable, sys.executable, 'child.py', {'PYTHONPATH': os.getenv('PYTHONPATH')})"
    )
    assert project.found("path", "line") == [("child.py", 2)]


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--keep-going"], 1)])
def test_a_launcher_inside_the_job_reports_to_both(project, flags, status):
    project.write("inner.py", "refuse()")
    inner = [*DRYNPU, "run", "--keep-going", "--report", "inner.json", "inner.py"]
    project.run(f"import subprocess; assert subprocess.call({inner}) == 1", *flags, status=status)
    assert (
        project.found("rule", "count") == project.found("rule", "count", name="inner.json") == [("float64-kernel", 1)]
    )


def test_each_session_of_a_process_has_its_own_findings_and_options(project):
    Path("test_it.py").write_text("import torch\ndef test(): torch.ones(2).double().npu().expm1()")
    program = """
        import pytest
        for name, flags in {"a": ["--drynpu-keep-going"], "b": ["--drynpu-keep-going"], "c": []}.items():
            assert pytest.main(["--drynpu", f"--drynpu-report={name}.json", *flags]) == 1
    """
    assert dry_run(program, "--report", "report.json").stdout.count("1 passed") == 2
    for name, kept_going in {"a.json": True, "b.json": True, "c.json": False}.items():
        assert project.found("count", "kept_going", name=name) == [(1, kept_going)] and project.report(name)["memory"]
    assert project.found("count") == [(3,)]


@pytest.mark.parametrize("end", ["os.abort()", pytest.param("os._exit(0)", marks=pytest.mark.slow)])
def test_pytest_reports_after_a_crash(project, end):
    os.mkdir("temporary")
    project.write("test_it.py", f"import os\ndef test(): note(); {end}")
    done = project.pytest("--drynpu-report=report.json", env={"TMPDIR": Path("temporary").resolve()}, status=None)
    assert project.found("rule", "line") == [("host-fallback", 3)] and project.report()["exit_status"] == 1
    assert "drynpu: incomplete, since the run crashed" in done.stderr and not os.listdir("temporary")


@pytest.mark.slow
def test_pytest_reports_a_refusal_in_a_conftest(project):
    project.write("conftest.py", "refuse()")
    project.pytest("--drynpu-report=report.json", status=4)
    assert project.found("path") == [("conftest.py",)] and project.report()["exit_status"] == 4


def test_the_last_runs_report_is_gone_from_the_start(project):
    project.run("pass", "--report", "page.html")
    project.run(
        "import shutil; shutil.copy('report.json', 'then.json'); shutil.copy('page.html', 'then.html')",
        "--report",
        "page.html",
    )
    assert project.report("then.json")["exit_status"] == 1 and "no findings" not in Path("then.html").read_text()
    assert project.report()["exit_status"] == 0
    project.run("pass", "--chip", "none", status=2)
    assert project.report()["exit_status"] == 1


def test_a_killed_launcher_still_reports(project):
    project.run("import os, time; note(); os.kill(os.getppid(), 9); time.sleep(60)", status=-signal.SIGKILL)
    assert project.found("rule") == [("host-fallback",)] and project.report()["incomplete"]


@pytest.mark.parametrize(
    "command",
    [
        ["cat", "data/config.json"],
        ["echo", "--config=data/config.json"],
        ["echo", "data"],
        ["sh", "-c", "cat <link"],
        ["--baseline", "link", "true"],
    ],
)
def test_a_report_never_replaces_an_input(project, command):
    project.write("data/config.json", "")
    Path("link").symlink_to("data/config.json")
    before = Path("link").read_text()
    done = run(*DRYNPU, "run", "--report", "data/config.json", *command, status=2)
    assert "would overwrite an input" in done.stderr and done.stdout == "" and Path("link").read_text() == before


def test_a_report_never_replaces_a_file_that_the_job_used_without_naming_it(project):
    assert "the job used" in project.run("open('report.json', 'w').write('[1]')", status=2).stderr
    assert project.report() == [1]
    if not os.statvfs(".").f_flag & os.ST_NOATIME:
        project.run("open('report.json').read()", status=2)
        assert project.report() == [1]
    project.run("pass")
    assert project.report()["findings"] == []


@pytest.mark.slow
def test_a_report_may_be_kept_in_a_folder_that_the_job_is_given(project):
    project.write("tests/test_it.py", "def test(): pass")
    for _ in range(2):
        project.pytest("tests", "--drynpu-report=tests/report.json")
    assert project.report("tests/report.json")["exit_status"] == 0


def test_one_bad_report_loses_no_other(project):
    os.mkdir("gone")
    done = project.run(
        "import os; os.rmdir('gone'); open('gone', 'w')", "--report=gone/r.html", "--report=r.html", status=2
    )
    assert "cannot write" in done.stderr and "no findings" in Path("r.html").read_text()
    Path("loop.json").symlink_to("loop.json")
    assert "Too many levels" in project.run("pass", "--report", "loop.json", status=2).stderr


def test_a_deleted_working_folder(project):
    os.mkdir("gone")
    program = (
        f"import os; os.rmdir('../gone'); os.execv({sys.executable!r}, {[*DRYNPU, 'run', '--report=r.json', 'true']})"
    )
    assert "cannot write the report" in python(program, cwd="gone", status=2).stderr


def test_secrets_are_masked_wherever_they_turn_up(project):
    project.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--hub-token')")
    project.write("test_it.py", "import pytest\n@pytest.mark.parametrize('x', ['made-up'])\ndef test(x): note()")
    flags = ["--hub-token=made-up", "--drynpu-report=report.json", "--drynpu-report=page.html"]
    output = project.pytest(*flags).stdout + Path("page.html").read_text() + Path("report.json").read_text()
    assert "made-up" not in output and project.found("tests") == [({"test_it.py::test[***]": 1},)]
    assert "--hub-token=***" in project.report()["command"]
