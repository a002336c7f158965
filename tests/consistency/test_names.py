import pytest
from hypothesis import given
from hypothesis import strategies as st

from drynpu.consistency import names
from drynpu.errors import DrynpuError

LISTED = ["torch.add", "Tensor.add_", "torch.nn.Linear"]
LISTS = {
    "lines": "torch.add\nTensor.add_\n\ntorch.nn.Linear",
    "crlf and a title": "APIs for March (v2.7.1)\r\n\r\ntorch.add\r\nTensor.add_\r\ntorch.nn.Linear\r\ntorch.add\r\n",
    "bullets": "# 待验证\n- `torch.add()`\n* [x] Tensor.add\\_ (see torch.sub)\n• torch.nn.Linear：线性层",  # noqa: RUF001
    "numbered": "1. torch.add\n2) Tensor.add_  # not torch.mul\n3、torch.nn.Linear",
    "one line": "torch.add, Tensor.add_, torch.nn.Linear",
    "csv": 'id,API,note\n1,torch.add,"like torch.sub, but"\n2,"Tensor.add_",torch.mul\n,,\n3,torch.nn.Linear,',
    "semicolons": "sep=;\n序号;API名称;备注\n1;torch.add;好\n2;Tensor.add_;a, b, c, d\n3;torch.nn.Linear;",
    "tabs": "api\tcoverage\ntorch.add\tnone\nTensor.add_\tdirect\ntorch.nn.Linear\tnone",
    "table": "| API | ok |\n|--|--|\n|[torch.add](https://a.example/torch.x)|y|\n|Tensor.add\\_|y|\n|torch.nn.Linear|y|",
    "calls": "torch.add(input, other)\nTensor.add_(other, *, alpha=1)\ntorch.nn.Linear",
}


@pytest.mark.parametrize(
    "typed",
    ["Tensor.add", "torch.Tensor.add()", "`torch.Tensor.add`", " Torch.Tensor.add(x, f(y)), ", "Ｔensor．add"],  # noqa: RUF001
)
def test_ways_to_type_a_name(typed):
    assert names.full_name(typed) == "torch.Tensor.add"


@pytest.mark.parametrize("typed", ["", "torch..add", "a b", "<b>", "torch.add; x", "a." * 400 + "a"])
def test_what_is_no_name(typed):
    assert names.full_name(typed) is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gb18030"])
@pytest.mark.parametrize("form", LISTS)
def test_lists_as_people_keep_them(form, encoding, tmp_path):
    (tmp_path / "list").write_bytes(LISTS[form].encode(encoding))
    assert names.read_list(tmp_path / "list") == LISTED


def test_a_line_without_a_name_is_reported(tmp_path, capsys):
    (tmp_path / "list").write_text("torch.add\nsee the wiki\ntroch.sub")
    assert names.read_list(tmp_path / "list") == ["torch.add", "troch.sub"]
    assert "line 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "no API names"), (b"PK\3\4", "workbook"), (b"\0\1", "not text"), (b"a" * 2**22 + b"a", "larger than")],
    ids=["empty", "workbook", "binary", "huge"],
)
def test_bad_lists_name_the_cause(content, cause, tmp_path):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(DrynpuError, match=cause):
        names.read_list(tmp_path / "list")


@given(st.text('torch.ad_ ,;|\t\n\r"`()[]#-是'))
def test_any_list_gives_names_or_a_clear_error(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any-list"
    path.write_text(text, encoding="utf-8")
    try:
        assert all(names.full_name(name) for name in names.read_list(path))
    except DrynpuError as error:
        assert "no API names" in str(error)


def test_a_misspelt_name_gets_suggestions_and_the_others_still_run(report_of):
    typed = ["torch.utils.checkpoint.detach_varaible", "troch.add", "PackageExporter.close", "<b>", "`Tensor.add`"]
    misspelt, root, short, invalid, good = report_of("support", *typed, status=2)["results"]
    assert (misspelt["status"], misspelt["suggestions"][0]) == ("misspelt", "torch.utils.checkpoint.detach_variable")
    assert root["suggestions"][0] == "torch.add"
    assert "torch.package.PackageExporter.close" in short["suggestions"]
    assert invalid["status"] == "invalid"
    assert (good["api"], good["support"]) == ("`Tensor.add`", "supported")


def test_an_api_of_another_torch_still_gets_its_coverage(report_of, tmp_path):
    (tmp_path / "test_old.py").write_text("import torch\ndef test_it(): assert torch.onnx.LongGone().ready")
    [result] = report_of("audit", "torch.onnx.LongGone", "--tests", tmp_path)["results"]
    assert (result["status"], result["coverage"]) == ("absent", "direct")
