"""vllm-ascend's own unit tests for one A2 card, under its own conftest.py."""

import json
import re
from collections import Counter
from xml.etree import ElementTree

CAUSES = {
    "need a model's config from the hub": "Invalid repository ID",
    "launch a Triton kernel": "'function' object is not subscriptable",
    "call a kernel of vllm-ascend's own": "'_C_ascend' object has no attribute",
    "use an operator that drynpu lacks": "npu_gather_pa_kv_cache|npu_kronecker_quant",
}


def outcome(case):
    if case.find("skipped") is not None:
        return "skip themselves"
    for failure in (*case.iter("failure"), *case.iter("error")):
        message = failure.get("message")
        return next((cause for cause, sign in CAUSES.items() if re.search(sign, message)), message)
    return "pass"


def test_the_unit_tests_that_need_a_card(framework):
    source = framework.commands.parent / "source"
    results, report = framework.folder / "results.xml", framework.folder / "report.json"
    options = ["--drynpu", "--drynpu-report", report, "--junitxml", results, "--tb=line"]
    folders = sorted(source.glob("tests/ut/**/a2"))
    done = framework.on_cpu("python", "-m", "pytest", *options, *folders, cwd=source, status=1)
    outcomes = Counter(map(outcome, ElementTree.parse(results).iter("testcase")))
    print("\nvllm-ascend:", *(f"{count} {what}" for what, count in outcomes.most_common()), sep="\n  ")
    assert set(outcomes) <= {"pass", "skip themselves", *CAUSES} and outcomes["pass"] >= 435
    # If its conftest.py had found no card, it would have put mocks in place of these operators.
    assert "npu_quant_matmul" in done.stdout.rpartition("\ndrynpu: ")[2]
    findings = json.loads(report.read_text())["findings"]
    assert not [finding for finding in findings if finding["severity"] == "error"]
