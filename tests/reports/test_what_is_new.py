"""--fail-on, --baseline, and what a CI runner is told."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from helpers import DRYNPU, run

OLD_REPORT = Path(__file__).with_name("written_by_0.1.0.json")


@pytest.mark.parametrize(
    ("flags", "env", "status"),
    [
        (["--fail-on", "float64-kernel", "--fail-on", "error"], {}, 0),
        (["--fail-on", "Host_Fallback"], {}, 1),
        (["--fail-on", "note"], {}, 1),
        ([], {"DRYNPU_FAIL_ON": "copy-rank, host-fallback"}, 1),
        (["--fail-on", "host-falback"], {}, 2),
    ],
)
def test_fail_on(project, flags, env, status):
    stderr = project.run("note()", *flags, env=env, status=status).stderr
    assert ("because of host-fallback" in stderr) == (status == 1)
    assert "Did you mean" in stderr if status == 2 else project.report()["exit_status"] == status


def test_a_finding_can_fail_a_run_that_passes(project):
    project.run(
        "from dataclasses import replace; record.add(replace(RULES['copy-rank'], fails_run=True), '', str)",
        "--keep-going",
        status=1,
    )
    assert project.found("fails", "expected") == [(True, False)] and not project.report()["kept_going"]


@pytest.mark.parametrize("in_git", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_baseline_survives_moved_lines_and_another_checkout(project, in_git):
    for folder in ("a/.git", "b/.git") if in_git else ():
        os.makedirs(folder)
    project.write("a/job.py", "note()\nrefuse()\nnote()  # to be fixed\nimport one.util")
    project.write("a/one/util.py", "note()")
    run(*DRYNPU, "run", "--keep-going", "--report", "base.json", "a/job.py", status=1)
    project.write("b/job.py", "import one.util\nif True:\n    refuse()\n    note()\r\n")
    project.write("b/one/util.py", "\n\n# moved\nnote()")
    again = [*DRYNPU, "run", "--fail-on=note", "--baseline=../base.json", "--report=../report.json", "job.py"]
    assert run(*again, cwd="b").stderr == (
        "the baseline's [host-fallback] at job.py:4 no longer occurs\n"
        "drynpu: no new findings, 3 accepted by the baseline; the npu was not used\n"
    )
    project.write("b/two/util.py", "note()")
    project.write("b/job.py", "import one.util, two.util\nnote()  # new")
    assert "0 errors, 2 notes, 1 accepted" in run(*again, cwd="b", status=1).stderr
    assert project.found("path", "accepted") == [("job.py", False), ("one/util.py", True), ("two/util.py", False)]


def test_an_accepted_refusal_that_the_program_caught_is_still_raised(project):
    program = "try: refuse()\nexcept ZeroDivisionError: print('caught')"
    project.run(program, "--report", "base.json")
    assert project.run(program, "--baseline", "base.json", "--fail-on", "note").stdout == "caught\n"


@pytest.mark.slow
def test_a_baseline_holds_for_a_launcher_inside_the_job(project):
    project.write("test_it.py", "def test(): refuse()")
    project.pytest("--drynpu-keep-going", "--drynpu-report=base.json", status=1)
    project.pytest("--drynpu-keep-going", "--drynpu-baseline=base.json")
    run(*DRYNPU, "run", "--keep-going", "--baseline", "base.json", "-m", "pytest", "--drynpu")


def test_a_report_of_the_first_release_is_a_baseline_and_has_only_gained_fields(project):
    stderr = project.run("refuse()\nnote()", "--baseline", OLD_REPORT, "--fail-on", "note").stderr
    assert stderr == "drynpu: no new findings, 2 accepted by the baseline; the npu was not used\n"
    old, new = json.loads(OLD_REPORT.read_text()), project.report()
    for before, after in [(old, new), (old["findings"][0], new["findings"][0])]:
        assert all(type(after[name]) is type(value) for name, value in before.items())


@pytest.mark.parametrize(
    "content",
    [b"", b'{"version": 1, "findings": [{"ru', b"[]", b'{"version": 2, "findings": []}', b"\xff\x00\xfe", b"[" * 10**5]
    + [b'{"version": 1, "findings": %s}' % findings for findings in (b"null", b"[1]", b'[{"rule": "x"}]')],
    ids=lambda content: str(content[-20:]),
)
def test_a_damaged_baseline(content, tmp_path):
    from drynpu import DrynpuError
    from drynpu.findings.baseline import Baseline

    (tmp_path / "base.json").write_bytes(content)
    with pytest.raises(DrynpuError, match="base.json is damaged"):
        Baseline(tmp_path / "base.json", [])


@pytest.mark.slow
def test_a_baseline_that_is_missing_or_saved_by_windows(project):
    done = project.run("print('started')", "--baseline", "base.json", status=2)
    assert done.stdout == "" and "cannot read the baseline base.json" in done.stderr
    for encoding in ("utf-8-sig", "utf-16"):
        Path("base.json").write_text(OLD_REPORT.read_text(), encoding=encoding, newline="\r\n")
        project.run("refuse()", "--baseline", "base.json")


def test_a_finding_in_a_library_has_both_places(project):
    project.write("site-packages/library.py", "def work():\n    note()")
    done = project.run("import library\nlibrary.work()", env={"PYTHONPATH": Path("site-packages").resolve()})
    assert done.stderr.startswith("job.py:3, in site-packages/library.py:3\n")
    assert project.found("line", "library_file", "library_line") == [
        (3, os.path.abspath("site-packages/library.py"), 3)
    ]


def test_the_runners_log_has_every_place_and_its_summary_keeps_text_as_text(project):
    name = "<img src=x>|[a](b)*_c_*`d`@e ##[error]\n::f.py"
    project.write(name, "print('half a line', end='', file=__import__('sys').stderr)\n" + "refuse()\n" * 12)
    Path("summary.md").write_text("earlier")
    env = {"GITHUB_STEP_SUMMARY": "summary.md"}
    lines = run(*DRYNPU, "run", "--keep-going", "--format=github", name, env=env, status=1).stderr.splitlines()
    assert [line.rpartition(":")[2] for line in lines if line.startswith("::")] == list(map(str, range(3, 15)))
    tokens = MarkdownIt("commonmark").enable("table").parse(Path("summary.md").read_text())
    parts = [child for token in tokens for child in token.children or ()]
    assert {part.type for part in parts} == {"text"} and parts[0].content == "earlier"
    assert sum(part.content.startswith("<img src=x>|[a](b)*_c_*`d`@e") for part in parts) == 12


@pytest.mark.parametrize(
    "entry",
    [["-m", "pytest", "--drynpu", "--drynpu-format=github"], [*DRYNPU[1:], "run", "--format=github", "-m", "pytest"]],
)
def test_only_a_refusal_that_nobody_expected_is_an_error(project, entry):
    suite = """
        import pytest
        def test_expects(): pytest.raises(ZeroDivisionError, lambda: refuse())
        def test_does_not(): refuse()
        def test_notes(): note()
    """
    project.write("test_it.py", suite)
    done = run(sys.executable, *entry, status=1)
    marks = [line.split(",title")[0] for line in (done.stdout + done.stderr).splitlines() if line.startswith("::")]
    assert marks == [
        f"::{level} file=test_it.py,line={line}" for level, line in [("error", 4), ("warning", 5), ("notice", 3)]
    ]


def test_pytest_shows_notices_and_spells_hints_its_own_way(project):
    project.write("site/torch_npu/__init__.py", "")
    project.write("test_it.py", "def test():\n" + "    note()\n" * 31)
    done = project.pytest("--drynpu-fail-on=note", "--no-summary", env={"PYTHONPATH": "site"}, status=1)
    assert "shadowing the vendor's" in done.stderr and "1 more, which --drynpu-report lists" in done.stdout
    shutil.rmtree("site")
    assert "Write it again with --drynpu-report" in project.pytest("--drynpu-baseline=test_it.py", status=4).stderr
