"""What needs no device: the file, the names, the card's errors, and which differences are replayed."""

import json
import os

import pytest
from click.testing import CliRunner

from drynpu import DrynpuError
from drynpu.ascend.profile import Profile
from drynpu.cli import main
from drynpu.recording import catalogue, differences, file, outcomes
from drynpu.recording.catalogue import Trial
from drynpu.recording.file import Recording
from helpers import DRYNPU, run

MACHINE = {"chip": "Ascend910B4", "driver": "25.2.0", "cann": "8.3.RC1", "torch": "2.7.1+cpu", "torch_npu": "2.7.1"}
RAN = {"outcome": "ran", "results": [{"dtype": "T", "strides": [2, 1], "contiguous": True}]}
REFUSED = {"outcome": "refused", "error": "RuntimeError", "code": 161002, "kernel": "aclnnCos"}
GOOD = Recording(False, MACHINE, {Trial("cos", 0, "float32"): RAN, Trial("cos", 0, "int8"): REFUSED})


def changed(old, new):
    assert old in GOOD.text()
    return GOOD.text().replace(old, new).encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_however_it_was_saved(encoding):
    assert file.parse(GOOD.text().replace("\n", "\r\n").encode(encoding), "a.json") == GOOD


BAD = {
    "empty": (b"", "is damaged"),
    "cut": (GOOD.text().encode()[:-30], "is damaged"),
    "binary": (bytes(range(128, 256)), "is damaged"),
    "nested": (b"[" * 100_000, "is damaged"),
    "a list": (b"[]", "is no recording"),
    "a report": (b'{"version": 1, "simulated": true, "findings": []}', "is no recording"),
    "newer": (changed('"version": 1', '"version": 2'), "of version 2, and this drynpu reads version 1. Upgrade"),
    "no version": (changed('"version": 1', '"version": true'), "version is missing or wrong"),
    "no origin": (changed('"simulated": false,', ""), "simulated is missing or wrong"),
    "an escape": (changed("Ascend910B4", "\\u001b[2J"), "machine.chip is"),
    "an outcome": (changed('"refused"', '"perhaps"'), "calls[0].outcomes[1].outcome is"),
    "a field": (changed("aclnnCos", "{0.__class__}"), "calls[0].outcomes[1].kernel is"),
    "a code": (changed("161002", '"161002"'), "code is"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_with_its_fault(name, tmp_path):
    (tmp_path / "a.json").write_bytes(BAD[name][0])
    with pytest.raises(DrynpuError) as refusal:
        file.read(tmp_path / "a.json")
    assert BAD[name][1] in str(refusal.value) and "a.json" in str(refusal.value)


def test_what_is_no_small_plain_file_is_refused_unread(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "large").open("wb") as large:
        large.truncate(2**36)
    for name, cause in {"pipe": "not a plain file", "large": "more than 32 MiB", "missing": "No such file"}.items():
        with pytest.raises(DrynpuError, match=cause):
            file.read(tmp_path / name)


@pytest.mark.parametrize("name", ["cut", "newer"])
def test_the_commands_exit_with_2_on_a_bad_file(name, tmp_path):
    (tmp_path / "a.json").write_bytes(BAD[name][0])
    for command in (["record", "--compare", "a.json"], ["run", "--recording", "a.json", "touch", "ran"]):
        said = run(*DRYNPU, *command, cwd=tmp_path, status=2).stderr
        assert BAD[name][1] in said and len(said.splitlines()) == 1 and not (tmp_path / "ran").exists()


def test_a_call_of_another_release_is_counted_and_not_guessed_at():
    found = file.parse(changed('"self":"T[2]"', '"self":"T[7]"'), "a.json")
    assert (found.outcomes, found.unknown_calls) == ({}, 1)


def test_a_dry_runs_refusals_give_it_away():
    assert file.parse(changed('"code"', '"rule":"float64-kernel","code"'), "a.json").simulated


def test_a_report_does_not_replace_the_recording(tmp_path):
    (tmp_path / "a.json").write_text(GOOD.text())
    done = run(*DRYNPU, "run", "--recording", "a.json", "--report", "a.json", "true", cwd=tmp_path, status=2)
    assert "would overwrite an input" in done.stderr and (tmp_path / "a.json").read_text() == GOOD.text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "give either -o FILE"),
        ("-o new.json --compare card.json", "give either -o FILE"),
        ("-o new.json cos", "operators after --only"),
        ("-o new.json --only cos exmp1", "Did you mean expm1?"),
        ("-o new.json --only ,", "needs an operator's name"),
        ("-o .", "it is a folder"),
        ("-o /dev/null", "it is no plain file"),
        ("-o diary", "diary.journal is in the way"),
        ("-o card.json", "holds a card's answers"),  # since the tests are under a dry run
        ("-o notes.txt", "is no recording that this drynpu reads"),
        ("-o notes.txt/new.json", "cannot write notes.txt"),
        ("-o card.json --only sin", "holds a card's answers"),
        ("--compare card.json --only sin", "holds no call to compare"),
        ("--compare card.json --timeout 5", "--timeout is for recording"),
    ],
)
def test_bad_arguments_lose_nothing(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    files = {"card.json": GOOD.text(), "notes.txt": "mine", "diary.journal": "mine too\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    done = CliRunner().invoke(main, ["record", *arguments.split()])
    assert done.exit_code == 2 and cause in done.output
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize(
    ("typed", "chosen"),
    [
        ("expm1", "expm1 expm1.out expm1_"),
        ("torch.Tensor.expm1_", "expm1_"),
        ("aten::max.dim", "max.dim"),
        ("torch.ops.aten.COS.default\uff0c mm.out", "cos mm.out"),
        ("softmax.int", "_softmax softmax.int"),
        ("torch_npu.npu_swiglu", "npu::npu_swiglu"),
        ("torch.linalg.cross", "linalg_cross linalg_cross.out"),
    ],
)
def test_names_are_read_as_people_type_them(typed, chosen):
    assert catalogue.select([typed]) == chosen.split()


def test_a_file_can_tell_an_operators_calls_apart():
    for operator, entry in catalogue.entries().items():
        assert len({json.dumps(catalogue.signature(call)) for call in entry.calls}) == len(entry.calls), operator


def test_every_row_about_a_dtype_has_a_call():
    from drynpu import core

    limited = {name for name, rows in core.profile().rows.items() if any(row.dtypes for row in rows)}
    assert {name for name in limited if "::" not in name} - catalogue.entries().keys() <= {"*"}


# In the forms of Ascend/pytorch's and Ascend/op-plugin's macros.
_WHERE = "\n[ERROR] 2026-01-01-00:00:00 (PID:7, Device:0, RankID:-1) "
ERRORS = {
    "kernel": (
        "cos:/home/me/CosKernelNpuOpApi.cpp:30 NPU function error: call aclnnCos failed, error code is 161002"
        f"{_WHERE}ERR00100 PTA call acl api failed.\nEZ1001: [PID: 7] self not implemented for DT_INT8, should be in "
        "dtype support list [DT_FLOAT,DT_FLOAT16,].",
        {**REFUSED, "adapter": "ERR00100", "takes": ["DT_FLOAT", "DT_FLOAT16"]},
    ),
    "adapter": (
        f"svd_npu only supported Float{_WHERE}ERR01002 OPS invalid type",
        {"outcome": "refused", "error": "RuntimeError", "adapter": "ERR01002"},
    ),
    "inner": (
        "NPU function error: call aclnnCos failed, error code is 561103",
        {"outcome": "failed", "error": "RuntimeError", "kernel": "aclnnCos", "code": 561103},
    ),
    "memory": ("NPU out of memory. Tried to allocate 2.00 MiB", {"outcome": "failed", "error": "RuntimeError"}),
}


@pytest.mark.parametrize("name", ERRORS)
def test_only_codes_and_names_are_taken_from_an_error(name):
    assert outcomes.of_error(RuntimeError(ERRORS[name][0])) == ERRORS[name][1]


def why_not(card, ours=None, operator="cos"):
    """`card` gives each dtype's outcomes, call by call. Ours run, unless they are given."""

    def recording(answers):
        pairs = ((dtype, *pair) for dtype, calls in answers.items() for pair in enumerate(calls))
        return Recording(False, MACHINE, {Trial(operator, index, dtype): outcome for dtype, index, outcome in pairs})

    running = {dtype: [RAN] * len(calls) for dtype, calls in card.items()}
    found = differences.between(recording(card), recording(running | (ours or {})), Profile())
    return {each.dtype: each.row.effect if each.row else each.why_not for each in found if not each.is_latent}


def test_a_refusal_is_replayed_only_if_its_dtype_is_to_blame():
    failed, check = {"outcome": "failed"}, {"outcome": "refused", "adapter": "ERR01002"}
    assert why_not({"float32": [RAN], "int8": [REFUSED], "bool": [check], "int16": [failed], "int32": [RAN]}) == {
        "int8": "recorded-kernel",
        "bool": "recorded-check",
        "int16": "it is no parameter error",
    }
    assert why_not({"float32": [REFUSED], "int8": [REFUSED]})["int8"] == "its control failed too"
    assert why_not({"float32": [failed], "int8": [REFUSED], "bool": [RAN]})["int8"] == "its control failed too"
    assert why_not({"float32": [REFUSED], "float16": [RAN]}) == {"float32": "recorded-kernel"}
    assert why_not({"float32": [RAN, RAN], "int8": [RAN, REFUSED]}, operator="sort.stable") == {
        "int8": "it depends on another argument"
    }


def test_what_the_host_cannot_follow_is_still_listed():
    as_float = {"outcome": "ran", "results": [{**RAN["results"][0], "dtype": "float32"}]}
    assert why_not({"uint16": [RAN], "float16": [as_float]}, {"uint16": [{"outcome": "refused"}]}) == {
        "uint16": "the host cannot compute it",
        "float16": "results are torch's",
    }
