import pytest

from drynpu.ascend.support import TABLE_FILE, as_tsv, bundled_table, find_family
from drynpu.ascend.support_docs import read_docs
from drynpu.errors import DrynpuError

ROWS = """
|API名称|是否支持|限制与说明|
|--|--|--|
|[Tensor.neg\\_](https://docs.example/torch.Tensor.neg_.html)|是<br>暂不支持<term>Ascend 950DT</term>|支持fp16，fp32|
|torch.flip|否|-|
"""  # noqa: RUF001
ENGLISH_ROWS = """
|API Name|Supported|Restrictions and Notes|
|--|--|--|
|Tensor.neg_|Yes<br>Not supported on Ascend 950DT|Supports fp16, fp32|
|torch.flip|No|-|
"""
SECTIONS = """
### _`class`_ torch.Tensor
> <font size="3">neg\\_()</font>
**是否支持**：是，暂不支持<term>Ascend 950DT</term>
**限制与说明**： 支持fp16，fp32
### torch.flip
**是否支持**：否
"""  # noqa: RUF001
TICKS = """
### <code><i>class</i></code> torch.Tensor
> <font size="3">neg_()</font>
**原生文档**：[Tensor.neg\\_](https://docs.example/x.html)
**支持情况**：
| 硬件 | 是否支持 |
| ---- | :----: |
| <term>Atlas A2 训练系列产品</term> | &#10004; |
| <term>Atlas A3 训练系列产品</term> | ✔ |
| <term>Ascend 950DT</term> | &#10007; |
**限制与说明**：
- `self`仅支持fp16，fp32
### torch.flip
| <term>Atlas A2 训练系列产品</term> | ✘ |
| <term>Atlas A3 训练系列产品</term> | ✘ |
| <term>Ascend 950DT</term> | ✘ |
"""  # noqa: RUF001


@pytest.mark.parametrize("encoding", ["utf-8-sig", "gb18030"])
@pytest.mark.parametrize("page", [ROWS, ENGLISH_ROWS, SECTIONS, TICKS], ids=["rows", "english", "sections", "ticks"])
def test_each_layout_gives_the_same_facts(page, encoding, report_of, tmp_path):
    (tmp_path / "torch.md").write_bytes(page.replace("\n", "\r\n").encode(encoding))
    neg, flip, add = report_of("support", "Tensor.neg_", "torch.flip", "torch.add", "--docs", tmp_path)["results"]
    assert neg["support_by_chip"] == {"A2": "supported", "A3": "supported", "950DT": "unsupported"}
    assert (neg["dtypes"], neg["restricted"]) == (["float16", "float32"], False)
    assert (flip["support"], add["support"]) == ("unsupported", "unlisted")


@pytest.mark.parametrize(
    ("note", "a2", "a3"),
    [
        ("支持fp32<br><term>Atlas A3 训练系列产品</term>额外支持bf16", ["float32"], ["float32", "bfloat16"]),
        ("<term>Atlas A3 训练系列产品</term>:仅支持fp16<br>Atlas 训练系列产品:仅支持int8", None, ["float16"]),
        ("不支持fp64", None, None),
        ("支持fp32, fp64<br><term>Atlas A3 训练系列产品</term>:不支持fp64", ["float32", "float64"], ["float32"]),
        ("`indices`仅支持int64<br>`values`仅支持fp16", ["float16"], ["float16"]),
        ("input支持fp16<br>target支持int64", ["float16"], ["float16"]),
        ("mode为constant时, `input`仅支持fp32", None, None),
    ],
)
def test_dtype_notes(note, a2, a3, tmp_path):
    (tmp_path / "torch.md").write_text(f"|API名称|是否支持|限制与说明|\n|--|--|--|\n|torch.flip|是|{note}|", "utf-8")
    [listing] = read_docs(tmp_path).listings
    assert (listing.dtypes.get("A2"), listing.dtypes.get("A3")) == (a2, a3)
    assert "950DT" not in listing.supported


def test_the_release_of_this_torch_is_preferred_then_the_newest(write_files, tmp_path):
    write_files(tmp_path, {f"zh/pytorch_{release}/torch.md": ROWS for release in ("2-7-1", "2-9-0", "2-12-0")})
    assert read_docs(tmp_path, "2.9.1").source.endswith("pytorch_2-9-0")
    assert read_docs(tmp_path, "2.10.0").source.endswith("pytorch_2-9-0")
    assert read_docs(tmp_path, "3.0.0").source.endswith("pytorch_2-12-0")


def test_a_folder_without_support_pages_is_an_error(tmp_path):
    (tmp_path / "README.md").write_text("# torch.add\n| a | b |\n|--|--|\n| torch.add | 2 |")
    with pytest.raises(DrynpuError, match="support table"):
        read_docs(tmp_path)


def test_the_bundled_table_is_credited_facts_and_no_sentences():
    tables = [bundled_table(f"2.{minor}.0") for minor in range(7, 14)]
    for minor, table in enumerate(tables, 7):
        assert "Ascend/pytorch" in table.source and "CC BY 4.0" in table.source and f"_2-{minor}-" in table.source
        assert len(table.listings) > 3200
    assert as_tsv(tables) == TABLE_FILE.read_text(encoding="ascii")
    assert bundled_table("2.99.0").release == "2.13"


def test_each_release_has_its_own_answer():
    listed = [{one.api for one in bundled_table(version).listings} for version in ("2.7.1", "2.13.0")]
    assert ["torch.jit.ignore" in apis for apis in listed] == [True, False]


def test_dtypes_are_the_pages_chip_by_chip(report_of):
    apis = "Tensor.nansum", "Tensor.tanh", "torch.sparse_coo_tensor"
    nansum, tanh, sparse = (result["dtypes_by_chip"] for result in report_of("support", *apis)["results"])
    assert ("int32" in nansum["A2"], "int32" in nansum["950DT"], "float64" in tanh["950DT"]) == (True, False, False)
    assert "float32" in sparse["A2"]


def test_a_restriction_is_shown_with_the_answer(command, report_of, tmp_path):
    said = command("support", "Tensor.map_", "nn.GELU", "torch.logaddexp").stdout
    assert "on the CPU only" in said and "approximate may only be tanh" in said and "lacks the dtypes float64" in said
    assert [report_of("support", "Tensor.dist", "--chip", c)["results"][0]["restricted"] for c in ("A2", "950DT")] == [
        False,
        True,
    ]
    (tmp_path / "torch.md").write_text("|API|Supported|Notes|\n|--|--|--|\n|torch.flip|Yes|Odd sizes wait|")
    assert "Restriction: Odd sizes wait" in command("support", "torch.flip", "--docs", tmp_path).stdout


def test_an_api_is_found_under_its_other_names(report_of):
    results = report_of("support", "torch.nn.Parameter", "torch.package.package_exporter.PackageExporter.close")
    listed = [result["listed_as"] for result in results["results"]]
    assert listed == ["torch.nn.parameter.Parameter", "torch.package.PackageExporter.close"]


def test_the_chip_decides_the_answer(report_of):
    answers = [report_of("support", "torch.package.PackageExporter", "--chip", chip) for chip in ("910b3", "950DT")]
    assert [answer["results"][0]["support"] for answer in answers] == ["supported", "unsupported"]
    assert [find_family(chip) for chip in ("Atlas A2", "Ascend910B4-1", "a3")] == ["A2", "A2", "A3"]
    with pytest.raises(DrynpuError, match="unknown chip"):
        find_family("H100")
