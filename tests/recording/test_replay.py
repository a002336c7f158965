"""A dry run with other rows stands in for the card."""

import getpass
import json
import socket
import sys

import pytest

from helpers import ROOT, dry_run, python, run
from recorded_cards import compared, record

ADDED = [
    {"operators": "mm", "argument": "self", "dtypes": "bfloat16", "effect": "half-kernel", "accepted": "DT_FLOAT"},
    {"operators": "mul.Tensor", "dtypes": "int16", "effect": "integer-kernel", "unpromoted": True},
    {"operators": "npu::npu_swiglu", "argument": "self", "dtypes": "float16", "effect": "half-kernel"},
    {"operators": "erf", "effect": "host-fallback"},
    # The card has a kernel of its own for this composite, so that its step's limit is not its limit.
    {"operators": "softmax.int", "effect": "whole"},
    {"operators": "_softmax", "argument": "self", "dtypes": "float16", "effect": "half-kernel"},
]
REMOVED = [["expm1", "float64-kernel"], ["lgamma", "host-fallback"], ["neg", "layout"]]
ONLY = "aten::expm1 torch.matmul mul.Tensor npu_swiglu erf lgamma neg softmax.int sort.stable"
CALLS = """
import torch, torch_npu

def x(dtype):
    return torch.ones(2, 2, dtype=getattr(torch, dtype)).npu()

CALLS = {
    "ran": [
        lambda f: f(torch.expm1)(x("float64")),
        lambda f: f(torch.softmax)(x("float16"), 0),
        lambda f: f(torch.sort)(x("float64"), stable=True),
        # Not tried: these are promoted.
        lambda f: f(torch.mul)(x("int16"), x("float32")),
        lambda f: f(lambda y: y * 0.5)(x("int16")),
    ],
    "recorded-kernel": [
        lambda f: f(torch.mm)(x("bfloat16"), x("bfloat16")),
        lambda f: f(torch.nn.functional.linear)(x("bfloat16"), x("bfloat16")),
        lambda f: f(lambda y: y * 2)(x("int16")),
        lambda f: f(torch_npu.npu_swiglu)(x("float16")),
        lambda f: f(torch._softmax)(x("float16"), 0, False),
    ],
    # Where the card agrees, or was not asked, our rules stand.
    "float64-kernel": [lambda f: f(torch.expm1_)(x("float64")), lambda f: f(torch.repeat_interleave)(x("float64"), 2)],
    "complex-kernel": [lambda f: f(torch.expm1)(x("complex64"))],
}

def check(form=lambda function: function):
    for expected, calls in CALLS.items():
        for index, call in enumerate(calls):
            try:
                result = call(form)
                assert (result[0] if isinstance(result, tuple) else result).device.type == "npu"
                found = "ran"
            except RuntimeError as error:
                found = str(error).rpartition("[")[2].removesuffix("]")
            assert found == expected, (expected, index, found)
"""


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    """Without the adapter's checks of dtypes either, which are predicates here."""
    path = tmp_path_factory.mktemp("recordings") / "my card.json"
    return record(path, ONLY, ADDED, REMOVED, flags=["--allow", "adapter-dtype", "--chip", "910B4"])


def test_the_file_says_where_it_is_from_and_holds_nothing_of_the_user(card):
    text = card.read_text()
    content = json.loads(text)
    assert (content["version"], content["simulated"], content["machine"]["chip"]) == (1, True, "Ascend910B4")
    assert {"driver", "cann", "torch", "torch_npu", "jit_compile", "level"} <= content["machine"].keys()
    assert not any(f'"{word}"' in text for word in (getpass.getuser(), socket.gethostname())) and "/" not in text
    (product,) = (call for call in content["calls"] if call["operator"] == "mm")
    assert product["arguments"] == {"self": "T[2]", "mat2": "T[2]"}
    refusal = next(outcome for outcome in product["outcomes"] if "bfloat16" in outcome["dtypes"])
    assert [refusal[key] for key in ("error", "code", "kernel")] == ["RuntimeError", 161002, "aclnnMm"]
    assert refusal["takes"] == ["DT_FLOAT"]
    assert list(card.parent.iterdir()) == [card]


def test_the_comparison_shows_exactly_the_changed_rows(card):
    """So not matmul, which fails only since mm does."""
    assert compared(card) == [
        ("_softmax", "float16", "refused (aclnnSoftmax, 161002)", "yes"),
        ("erf", "all", "ran on the host", "yes"),
        ("expm1", "float64", "ran", "yes"),
        ("lgamma", "all", "ran on the card", "yes"),
        ("mm", "bfloat16", "refused (aclnnMm, 161002)", "yes"),
        ("mul.Tensor", "int16", "refused (aclnnMul, 161002)", "yes"),
        ("neg", "transposed", "gave strided", "yes"),
        ("npu::npu_swiglu", "float16", "refused (aclnnNpuSwiglu, 161002)", "yes"),
        ("softmax.int", "float16", "ran", "yes"),
        ("sort.stable", "float64", "ran", "yes"),
    ]


def test_a_run_follows_the_recording_and_names_it(card, tmp_path):
    program = f"""{CALLS}
check()
x("float32").erf(), x("float32").lgamma()
assert not x("float32").t().neg().is_contiguous()
"""
    reports = ["--report", tmp_path / "run.json", "--report", tmp_path / "run.html"]
    said = dry_run(program, "--recording", card, *reports).stderr
    named = "with the recording my card.json (simulated, not from a card)"
    assert said.splitlines()[-1].endswith(named) and named in (tmp_path / "run.html").read_text()
    assert "erf has no NPU kernel" in said and "lgamma" not in said
    used = json.loads((tmp_path / "run.json").read_text())["recording"]
    assert (used["name"], used["simulated"], used["machine"]["chip"]) == ("my card.json", True, "Ascend910B4")


def test_pytest_takes_it(card, tmp_path):
    (tmp_path / "test_calls.py").write_text(f"{CALLS}\ndef test_them(): check()")
    done = run(sys.executable, "-m", "pytest", "--drynpu", f"--drynpu-recording={card}", cwd=tmp_path)
    assert "1 passed" in done.stdout and "with the recording my card.json (simulated" in done.stdout


@pytest.mark.slow
def test_activate_takes_it(card):
    start = "import drynpu, os, pathlib; drynpu.activate(recording=pathlib.Path('my card.json')); os.chdir('/')"
    change = "try: drynpu.activate(recording='other.json')\nexcept drynpu.DrynpuError as error: print(error)"
    assert "Choose the recording before" in python(f"{start}\n{CALLS}\ncheck()\n{change}", cwd=card.parent).stdout


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_follows_it(card, backend):
    dry_run(f"{CALLS}\ncheck(torch.compile(backend={backend!r}))", "--recording", card, cwd=ROOT)


@pytest.mark.slow
def test_the_default_dry_run_shows_no_difference(tmp_path):
    assert compared(record(tmp_path / "whole.json")) == []
