"""`drynpu rules OPERATOR`."""

import json

import pytest
from click.testing import CliRunner

from drynpu.ascend.rules import RULES
from drynpu.cli import main
from helpers import DRYNPU, run


def entries(name):
    done = CliRunner().invoke(main, ["rules", name, "--format", "json"], catch_exceptions=False)
    return json.loads(done.stdout)["entries"]


@pytest.mark.parametrize(
    ("typed", "name", "accepted", "refused"),
    [
        *(
            (typed, "aten::max.dim", "int64", "int32")
            for typed in ("torch.max", "aten::max.dim", "torch.ops.aten.max.dim", " `Tensor.max()`")
        ),
        ("torch.round", "aten::round.decimals", "float32", "int16"),
        ("Tensor.add_", "aten::add_.Tensor", "int8", "uint64"),
        ("Tensor.__matmul__", "aten::matmul", "float16", "float64"),
        *((typed, "torch.nn.functional.linear", "bfloat16", "int64") for typed in ("F.linear", "torch.nn.Linear")),
        ("nn.LayerNorm", "torch.nn.functional.layer_norm", "float32", "float64"),
        ("torch.linalg.svd", "torch.linalg.svd", "float32", "float64"),
        ("F.scaled_dot_product_attention", "torch.nn.functional.scaled_dot_product_attention", "float16", "float64"),
        *((typed, "npu::npu_rms_norm", "float16", "float64") for typed in ("npu_rms_norm", "torch_npu.npu_rms_norm")),
    ],
)
def test_it_takes_the_names_that_people_type(typed, name, accepted, refused):
    dtypes = next(entry["dtypes"] for entry in entries(typed) if name in entry["names"])
    assert (dtypes[accepted]["verdict"], dtypes[refused]["verdict"]) == ("accepted", "refused")
    assert dtypes[accepted]["evidence"] and dtypes[refused]["evidence"]


@pytest.mark.parametrize(
    ("typed", "rule"),
    [
        ("F.scaled_dot_product_attention", "sdpa-mask-dtype"),
        ("F.layer_norm", "mixed-dtypes"),
        ("torch.masked_fill", "mask-dtype"),
        ("torch.lgamma", "host-fallback"),
        ("torch.matmul", "documented-rank"),
        ("npu_mhc_pre", "other-chip"),
    ],
)
def test_it_lists_the_other_checks(typed, rule):
    assert rule in {check["rule"] for entry in entries(typed) for check in entry["checks"]}


def test_with_no_evidence_or_only_the_docs_a_dtype_is_unknown():
    assert entries("aten::sub.Tensor")[0]["dtypes"]["complex32"] == {
        "verdict": "unknown",
        "evidence": "",
        "rule": "",
        "argument": "",
    }
    assert entries("F.grid_sample")[0]["dtypes"]["int8"]["verdict"] == "unknown"
    noted = entries("aten::fill_.Scalar")[0]["dtypes"]["float8_e5m2"]
    assert (noted["verdict"], noted["rule"]) == ("unknown", "documented-dtype")


def test_a_collective_is_answered_by_hccls_rows():
    assert entries("torch.distributed.all_reduce")[0]["dtypes"]["float64"]["rule"] == "hccl-reduce-dtype"


@pytest.mark.parametrize("typed", ["torch.mxa", "max.dims", "", "(", "a" * 1000])
def test_an_unknown_name_is_an_error(typed):
    done = CliRunner().invoke(main, ["rules", typed], catch_exceptions=False)
    assert done.exit_code == 2 and not done.stdout


def test_the_text_has_a_line_for_each_dtype_and_needs_no_device():
    lines = [
        line.split()[:3] for line in run(*DRYNPU, "rules", "aten::max.dim", env={"CXX": "false"}).stdout.splitlines()
    ]
    assert ["int32", "refused", "[integer-kernel]"] in lines and ["uint16", "unknown"] in lines


def test_the_list_of_rules_as_json():
    listed = json.loads(CliRunner().invoke(main, ["rules", "--format", "json"]).stdout)["rules"]
    assert [rule["name"] for rule in listed] == list(RULES)
