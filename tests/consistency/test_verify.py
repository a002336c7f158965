import copy
import json
import re
import runpy
import shutil
import string
import subprocess
import sys
import unittest
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from drynpu.consistency.report.markdown import as_markdown
from drynpu.consistency.report.page import as_html
from drynpu.consistency.report.phrases import PHRASES
from drynpu.consistency.report.text import as_text
from helpers import python
from sweeps import WHOLE

METHODS = ["add_dependency", "all_paths", "close", "dependency_graph_string", "get_unique_id", "register_intern_hook"]
ON_THE_DEVICE = ["torch.utils.checkpoint.detach_variable", "torch.utils.checkpoint.SelectiveCheckpointContext"]
OFF_THE_DEVICE = [*(f"torch.package.PackageExporter.{name}" for name in METHODS), "torch.QUInt4x2Storage.dtype"]
UNCHECKED = "torch.nn.utils.rnn.PackedSequence.cuda"
HOSTILE = "<img src=x onerror=alert(1)> `a` | [b](c) \x1b[2J"
SUITE = f"""
    import torch
    from torch.utils.checkpoint import checkpoint
    def test_it(x):
        assert checkpoint(torch.sin, x, "{HOSTILE}").any()
    """


@pytest.fixture(scope="module")
def folder(write_files, tmp_path_factory):
    files = {"suite/test_it.py": SUITE, "emitted/test_QUInt4x2Storage_dtype.py": "# mine"}
    return write_files(tmp_path_factory.mktemp("verify"), files)


@pytest.fixture(scope="module")
def report(report_of, folder):
    apis = *(ON_THE_DEVICE + OFF_THE_DEVICE if WHOLE else ON_THE_DEVICE[:1] + OFF_THE_DEVICE[-2:]), UNCHECKED
    return report_of("verify", *apis, "--tests", folder / "suite", "--emit-test", folder / "emitted")


def headings(markdown, level):
    return re.findall(rf"^{level} (.*)", markdown, re.MULTILINE)


@pytest.mark.sweep
def test_apis_without_a_direct_test_need_one_and_no_change(report):
    for result in report["results"][:-1]:
        [run] = result["runs"]
        assert result["coverage"] in ("indirect", "none")
        assert (result["actions"], result["verdict"]) == (["add-test"], "consistent")
        assert (run["device"], run["simulated"], run["failed"], run["skipped"]) == ("npu", True, 0, 0)
        assert result["device_use"] == ("tensor" if result["api"] in ON_THE_DEVICE else "none")


def test_an_api_that_only_raises_is_unverified_and_says_what_was_tried(report):
    result = report["results"][-1]
    assert (result["verdict"], result["device_use"]) == ("unverified", "unknown")
    said = as_text(report).partition(UNCHECKED)[2]
    assert "invented calls" in said and "CUDA" in said and "--test-file FILE" in said


def test_variants_that_fail_alike_are_one_line(report):
    report = copy.deepcopy(report)
    tests = report["results"][0]["runs"][0]["tests"]
    failed = {**tests[0], "status": "failed", "place": "line 1: f()", "message": "no such layout"}
    tests += [{**failed, "test": f"test_{dtype}"} for dtype in ("half", "float", "long")]
    assert as_text(report).count("no such layout") == 1 and "in the same way: 2" in as_text(report)


def test_a_skeleton_says_why_and_fails_until_it_is_filled_in(report):
    emitted = report["results"][-1]["emitted_test"]
    assert emitted["skeleton"] and emitted["file"].endswith("nn/test_utils_rnn_PackedSequence_cuda.py")
    assert "invented calls works" in Path(emitted["file"]).read_text()
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(runpy.run_path(emitted["file"])["TestPackedSequenceCuda"]).run(
        result
    )
    assert (len(result.failures), result.errors) == (1, [])


def test_a_bundled_check_is_emitted_in_its_subjects_folder_and_nothing_is_overwritten(report, folder):
    assert (folder / "emitted/test_QUInt4x2Storage_dtype.py").read_text() == "# mine"
    assert report["results"][-2]["emitted_test"] is None
    files = [
        folder / "emitted/utils/test_utils_checkpoint_api.py",
        folder / "emitted/package/test_package_exporter_additional_api.py",
    ]
    assert [report["results"][n]["emitted_test"] for n in (0, -3)] == [
        {"file": str(file), "skeleton": False} for file in files
    ]


def test_the_sections_of_a_verdict_and_of_a_pull_request(report):
    assert headings(as_markdown(report, "zh"), "##") == [
        *("一、验证环境", "二、使用场景", "三、API 功能说明", "四、社区用例覆盖", "五、NPU 适配分析", "六、功能验证"),
        *("七、test 用例补齐", "八、资料 / API 补齐判定", "九、结论"),
    ]
    expected = ["【合入来源】", "【修改方案】", "【资料变更】", "【接口变更】", "【功能验证】", "【CheckList】"]
    assert headings(as_markdown(report, "zh", pull_request=True), "##") == expected
    assert len(headings(as_markdown(report), "##")) == 9
    assert as_markdown(report).isascii() and as_markdown(report, pull_request=True).isascii()


@pytest.mark.parametrize("language", ["en", "zh"])
def test_every_form_says_whether_the_device_was_simulated(report, language):
    on_a_card = copy.deepcopy(report)
    on_a_card["environments"][0]["simulated"] = False
    for render in (as_text, as_html, as_markdown, lambda *given: as_markdown(*given, pull_request=True)):
        assert "SIMULATED" in render(report, language)
        assert "SIMULATED" not in render(on_a_card, language)
    assert "[x]" not in as_markdown(report, language, pull_request=True)


def test_a_suites_text_stays_text(report):
    assert "onerror" in report["results"][0]["evidence"][0]["source"]
    for page in (MarkdownIt().enable("table").render(as_markdown(report)), as_html(report)):
        assert "&lt;img src=x" in page and "<img" not in page and "<a " not in page
    assert "\x1b" not in as_text(report)


def test_both_languages_have_the_same_blanks():
    for key, pair in PHRASES.items():
        english, chinese = ({name for _, name, _, _ in string.Formatter().parse(text) if name} for text in pair)
        assert english - {"article", "note"} == chinese - {"clone"}, key


@pytest.fixture(scope="module")
def members(report_of, tmp_path_factory):
    other = tmp_path_factory.mktemp("other") / "python"
    other.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    other.chmod(0o755)
    pythons = "--python", sys.executable, "--python", other
    return report_of("verify", "torch.utils.checkpoint", "--members", *pythons)


@pytest.mark.slow
def test_members_and_the_matrix_without_a_suite(members):
    results = {result["api"].removeprefix("torch.utils.checkpoint."): result for result in members["results"]}
    assert {"checkpoint", "CheckpointPolicy", "DefaultDeviceType.get_device_type"} <= set(results)
    assert [run["verdict"] for run in results["checkpoint"]["runs"]] == ["consistent", "consistent"]
    assert (results["checkpoint"]["coverage"], results["checkpoint"]["actions"]) == ("unknown", [])
    assert re.search(r"checkpoint.checkpoint` (\| \d+ passed, 0 failed, 0 skipped ){2}\|", as_markdown(members))
    assert "git clone" in as_text(members) and "git clone" in as_markdown(members, "zh")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_sorts_and_filters_in_a_browser(members, tmp_path):
    script = """<script>
        const shown = () => [...document.querySelectorAll("tbody tr")].filter(row => row.offsetHeight)
            .map(row => row.querySelector("summary").textContent);
        const set = (control, value) => {
            control.value = value;
            control.dispatchEvent(new Event("input", {bubbles: true}));
        };
        const seen = {};
        document.querySelector("th button").click();
        seen.up = shown();
        document.querySelector("th button").click();
        seen.down = shown();
        set(document.getElementById("search"), "DEVICE_");
        seen.searched = shown();
        set(document.querySelector("[name=device_use]"), "tensor");
        seen.both = shown();
        document.body.textContent = JSON.stringify(seen);
        </script>"""
    (tmp_path / "page.html").write_text(as_html(members) + script, encoding="utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    browser = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    page = subprocess.run([*browser, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=120)
    seen = json.loads(re.search(r"<body>(\{.*\})", page.stdout)[1])
    assert sorted(seen["up"]) == sorted(result["api"] for result in members["results"])
    assert seen["down"] == seen["up"][::-1] and seen["up"][-1].endswith("set_device_states")
    assert len(seen["searched"]) == 4
    assert [name.rpartition(".")[2] for name in seen["both"]] == ["set_device_states", "get_device_states"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["verify"], "no API is named"),
        (["audit", "torch.add"], "needs a suite"),
        (["verify", "torch.add", "--trace"], "Give --tests"),
        (["verify", "torch.add", "--pull-request", "--format", "json"], "writes Markdown"),
        (["verify", "torch.add", "--emit-test", __file__], "is a file"),
        (["verify", "torch.add", "--test-file", "/no/such/test.py"], "not a Python file"),
        (["verify", "torch.add", "--tests", "/no/such/folder"], "does not exist"),
        (["support", "torch.add", "--docs", "/no/such/folder"], "does not exist"),
        (["support", "--from", "/no/such/file"], "cannot read"),
        (["support", "torch.add", "--output", f"{__file__}/report"], "cannot write"),
        (["check", "torch.add", "--chip", "950DT"], "cannot be simulated"),
    ],
)
def test_bad_input_names_the_cause(command, arguments, cause):
    assert cause in command(*arguments, status=2).stderr


def test_the_command_line_starts_without_the_heavy_parts():
    python("""
        import sys, drynpu.cli
        assert not {"torch", "rich", "jinja2", "sqlite3", "drynpu.consistency"} & set(sys.modules)
    """)
