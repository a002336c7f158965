import os
import textwrap

import pytest

from drynpu.consistency.audit import index, reading
from drynpu.consistency.audit.coverage import Suite
from drynpu.errors import DrynpuError

HEADER = """
import io
import unittest
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.package import PackageExporter
"""
EXPORTER = "torch.package.PackageExporter"

# The API, its coverage, and the body of a test or a whole file.
CASES = {
    "in the assertion": ("torch.flip", "direct", "self.assertEqual(torch.flip(x, [0]), y)"),
    "through a variable": ("torch.flip", "direct", "a = torch.flip(x, [0]); b = a[0].item(); assert b == 1"),
    "module alias": ("torch.nn.functional.gelu", "direct", "torch.testing.assert_close(F.gelu(x), y)"),
    "renamed import": ("torch.flip", "direct", "from torch import flip as mirror; assert mirror(x, [0]).all()"),
    "local alias": ("torch.flip", "direct", "f = torch.flip; assert torch.equal(f(x, [0]), y)"),
    "re-export": ("torch.nn.modules.linear.Linear", "direct", "assert nn.Linear(1, 2)(x).shape == (2,)"),
    "expected to raise": ("torch.flip", "direct", "with self.assertRaises(IndexError): torch.flip(x, [9])"),
    "pytest.raises": ("torch.flip", "direct", "with pytest.raises(IndexError): torch.flip(x, [9])"),
    "called by assertRaises": ("torch.flip", "direct", "self.assertRaises(IndexError, torch.flip, x, [9])"),
    "guarded failure": ("torch.flip", "direct", "if torch.flip(x, [0])[0] != 1: self.fail()"),
    "no assertion": ("torch.flip", "indirect", "torch.flip(x, [0])"),
    "on the way": ("torch.flip", "indirect", "a = torch.flip(x, [0]); self.assertEqual(torch.cumsum(a, 0), y)"),
    "overwritten": ("torch.flip", "indirect", "a = torch.flip(x, [0]); a = 3; assert a == 3"),
    "builds an input": ("torch.randn", "indirect", "a = torch.randn(3); self.assertEqual(a.cumsum(0), a)"),
    "builds the expectation": ("torch.ones", "indirect", "self.assertEqual(torch.exp(x), torch.ones(3))"),
    "a factory as the subject": ("torch.ones", "direct", "self.assertEqual(torch.ones(2).tolist(), [1, 1])"),
    "only in text": ("torch.fliplr", "none", "assert 'torch.fliplr(x)'  # torch.fliplr"),
    "another library's": ("torch.fliplr", "none", "import numpy; assert numpy.fliplr(x).all()"),
    "a shadowing local": ("torch.fliplr", "none", "fliplr = lambda a: a; assert fliplr(1)"),
    "tensor method": ("torch.Tensor.cumsum", "direct", "a = torch.ones(2) + 1; assert a.cumsum(0)[1] == 4"),
    "in place": ("torch.Tensor.add_", "direct", "a = torch.ones(1); a.add_(1); assert a.item() == 2"),
    "changes its argument": ("torch.nn.init.eye_", "direct", "a = torch.empty(1, 1); nn.init.eye_(a); assert a == 1"),
    "operator": ("torch.Tensor.__matmul__", "direct", "a = torch.ones(2); assert a @ a == 2"),
    "property": ("torch.Tensor.mT", "direct", "assert torch.ones(1, 2).mT.shape == (2, 1)"),
    "method": (f"{EXPORTER}.get_unique_id", "direct", "e = PackageExporter(x); assert e.get_unique_id() == '0'"),
    "with-as": (f"{EXPORTER}.all_paths", "direct", "with PackageExporter(x) as e: assert e.all_paths(1, 2)"),
    "inherited": ("torch.nn.Module.state_dict", "direct", "assert len(nn.Linear(1, 1).state_dict()) == 2"),
    "a sibling's inherited": ("torch.nn.Bilinear.state_dict", "none", "assert len(nn.Linear(1, 1).state_dict()) == 2"),
    "a sibling's property": ("torch.QUInt4x2Storage.dtype", "none", "assert torch.FloatStorage.dtype == torch.float32"),
    "return type": ("torch.fx.Graph.lint", "direct", "assert torch.fx.symbolic_trace(x).graph.lint() is None"),
    "decoy in torch": (
        f"{EXPORTER}.all_paths",
        "none",
        "from torch.package._digraph import DiGraph; g = DiGraph(); assert g.all_paths(1, 2)",
    ),
    "decoy of unknown class": (f"{EXPORTER}.all_paths", "none", "assert x.all_paths(1, 2)"),
    "decoy in Python": (f"{EXPORTER}.close", "none", "f = io.BytesIO(); f.close(); assert f.closed"),
    "callback": (
        f"{EXPORTER}.register_mock_hook",
        "direct",
        "seen = []; PackageExporter(x).register_mock_hook(lambda e, m: seen.append(m)); assert seen == []",
    ),
    "looped names": ("torch.sinh", "direct", "for name in ['cosh', 'sinh']: assert getattr(torch, name)(x) > 0"),
    "built names": ("torch.Tensor.sin_", "direct", "for n in ['sin']: assert getattr(torch.ones(1), f'{n}_')() > 0"),
    "looped functions": ("torch.sinh", "direct", "for f in (torch.cosh, torch.sinh): assert f(x) > 0"),
    "another torch's": ("torch.gone.away", "direct", "assert torch.gone.away(1) == 2"),
    "called by torch": (
        "torch.utils.checkpoint.detach_variable",
        "indirect",
        "from torch.utils.checkpoint import checkpoint; assert checkpoint(F.gelu, x) > 0",
    ),
    "called on exit": (f"{EXPORTER}.close", "indirect", "with PackageExporter(x) as e: assert e.get_unique_id()"),
    "decoy in the suite": (
        f"{EXPORTER}.get_unique_id",
        "none",
        """
        class Counter:
            def get_unique_id(self): return "0"
        def test_get_unique_id():
            assert Counter().get_unique_id() == "0"
        """,
    ),
    "setUp": (
        f"{EXPORTER}.all_paths",
        "direct",
        """
        class Base(unittest.TestCase):
            def setUp(self): self.subject = PackageExporter(io.BytesIO())
        class TestIt(Base):
            def test_it(self): self.assertIn("a", self.subject.all_paths("a", "b"))
        """,
    ),
    "fixture": (
        f"{EXPORTER}.all_paths",
        "direct",
        """
        @pytest.fixture
        def subject():
            yield PackageExporter(io.BytesIO())
        def test_it(subject): assert subject.all_paths("a", "b")
        """,
    ),
    "helper that asserts": (
        "torch.flip",
        "direct",
        """
        def run(x): assert torch.flip(x, [0]).any()
        def test_it(): run(torch.ones(1))
        """,
    ),
    "helper that returns": (
        "torch.flip",
        "direct",
        """
        def mirror(x): return torch.flip(x, [0])
        def test_it(): assert mirror(torch.ones(1)).any()
        """,
    ),
    "helper given the function": (
        "torch.flip",
        "direct",
        """
        def same(a, b): assert a == b
        def run(function): same(function(1), 1)
        def test_it(): run(torch.flip)
        """,
    ),
    "helper given an instance": (
        f"{EXPORTER}.all_paths",
        "direct",
        """
        def run(subject): assert subject.all_paths("a", "b")
        def test_it(): run(PackageExporter(io.BytesIO()))
        """,
    ),
    "helper that ignores it": (
        "torch.flip",
        "indirect",
        """
        def check(function): assert True
        def test_it(): check(torch.flip)
        """,
    ),
    "helper that no test calls": (
        "torch.fliplr",
        "none",
        """
        def run(x): assert torch.fliplr(x).any()
        def test_it(): assert True
        """,
    ),
    "parametrised": (
        "torch.special.i1",
        "direct",
        """
        NAMES = ["i0", "i1"]
        @pytest.mark.parametrize("name", NAMES)
        def test_it(name): assert getattr(torch.special, name)(torch.ones(1)) > 0
        """,
    ),
    "parametrised in rows": (
        "torch.sinh",
        "direct",
        """
        @pytest.mark.parametrize("f, y", [(torch.cosh, 1), (torch.sinh, 0)])
        def test_it(f, y): assert f(torch.zeros(1)) == y
        """,
    ),
    "OpInfo": (
        "torch.special.i0e",
        "direct",
        """
        from torch.testing._internal.common_methods_invocations import unary_ufuncs
        class TestIt:
            @ops(unary_ufuncs)
            def test_it(self, op): self.assertEqual(op(1), 1)
        """,
    ),
    "OpInfo of another kind": (
        "torch.kron",
        "none",
        """
        from torch.testing._internal.common_methods_invocations import unary_ufuncs
        class TestIt:
            @ops(unary_ufuncs)
            def test_it(self, op): self.assertEqual(op(1), 1)
        """,
    ),
    "the suite's own OpInfo": (
        "torch.kron",
        "direct",
        """
        table = [OpInfo("kron")]
        @ops(table)
        def test_it(op): assert op(1) == 1
        """,
    ),
    "ModuleInfo": (
        "torch.nn.Bilinear",
        "direct",
        """
        from torch.testing._internal.common_modules import module_db
        class TestIt:
            @modules(module_db)
            def test_it(self, module_info): self.assertTrue(module_info.module_cls())
        """,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_coverage(case, library, tmp_path):
    api, expected, code = CASES[case]
    body = textwrap.dedent(code) if "\n" in code else f"class TestIt:\n  def test_it(self, x, y):\n    {code}\n"
    (tmp_path / "test_it.py").write_text(HEADER + body)
    assert Suite(tmp_path, library).coverage(api).level == expected


def test_evidence_crosses_files_and_quotes_the_assertion(report_of, write_files, tmp_path):
    files = {
        "conftest.py": "import pytest, torch\n@pytest.fixture\ndef layer(): return torch.nn.Linear(1, 1)",
        "common.py": "from torch import flip as mirror\ndef is_mirrored(x):\n    assert mirror(x, [0]).any()",
        "deep/test_a.py": """\
            from common import *
            def test_one():
                is_mirrored(1)
            def test_two(layer):
                text = layer.extra_repr()
                assert "bias" in text
            """,
    }
    report = report_of("audit", "torch.flip", "nn.Linear.extra_repr", "--tests", write_files(tmp_path, files))
    flip, extra_repr = (result["evidence"][0] for result in report["results"])
    assert (flip["file"], flip["line"], flip["test"]) == ("deep/test_a.py", 3, "test_one")
    assert (flip["assertion_file"], flip["assertion"]) == ("common.py", "assert mirror(x, [0]).any()")
    assert (extra_repr["line"], extra_repr["assertion_line"]) == (5, 6)


def test_files_that_cannot_be_read_are_counted_and_skipped(report_of, write_files, tmp_path):
    good = "import torch\r\ndef test_it():\r\n    assert torch.flip(1)  # 中文\r\n"
    files = {
        "test_bom.py": good.encode("utf-8-sig"),
        "test_gbk.py": good.encode("gbk"),
        "test_syntax.py": "def test_it(:",
        "test_binary.py": b"\0\xff\xff",
        "test_deep.py": "x = " + "1 + " * 50_000 + "1",
        "test_huge.py": b"#" * (reading.MAX_FILE_SIZE + 1),
    }
    write_files(tmp_path, files)
    (tmp_path / "test_link.py").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to(".")
    os.mkfifo(tmp_path / "test_pipe.py")
    report = report_of("audit", "torch.flip", "--tests", tmp_path)
    assert report["suite"]["skipped_files"] == 6
    assert [one["file"] for one in report["results"][0]["evidence"]] == ["test_bom.py", "test_gbk.py"]


def test_a_folder_without_tests_is_an_error(library, tmp_path):
    (tmp_path / "model.py").write_text("import torch\nx = torch.ones(1)")
    with pytest.raises(DrynpuError, match="no tests in"):
        Suite(tmp_path, library)
    with pytest.raises(DrynpuError, match="does not exist"):
        Suite(tmp_path / "missing", library)


def test_the_cache_follows_edits_and_survives_damage(library, write_files, tmp_path, monkeypatch):
    monkeypatch.setenv("DRYNPU_CACHE_DIR", str(tmp_path / "cache"))
    test = "import torch\ndef test_it(): assert torch.{}(1)"
    folder = write_files(tmp_path / "suite", {"test_a.py": test.format("sinh"), "test_b.py": test.format("cosh")})
    scanned, scan = [], index.scan_in_children
    monkeypatch.setattr(
        index, "scan_in_children", lambda files, size: scanned.extend(name for *_, name in files) or scan(files, size)
    )

    def direct():
        scanned.clear()
        suite = Suite(folder, library)
        return [name for name in ("sinh", "cosh", "tanh") if suite.direct_tests(f"torch.{name}")], list(scanned)

    assert direct() == (["sinh", "cosh"], ["test_a.py", "test_b.py"])
    assert direct() == (["sinh", "cosh"], [])
    (folder / "test_a.py").write_text(test.format("tanh"))
    assert direct() == (["cosh", "tanh"], ["test_a.py"])
    (folder / "test_b.py").unlink()
    assert direct() == (["tanh"], [])
    for database in (tmp_path / "cache/audit").iterdir():
        database.write_bytes(b"damaged" * 1000)
    assert direct() == (["tanh"], ["test_a.py"])


def test_trace_confirms_refutes_and_discovers(report_of, write_files, tmp_path):
    source = """
        import io, unittest, torch
        class TestIt(unittest.TestCase):
            def test_called(self):
                self.assertEqual(torch.flip(torch.ones(1), [0]), 1)
            def test_dead_code(self):
                if len(self.id()) == 0:
                    self.assertEqual(torch.fliplr(torch.ones(1, 1)), 1)
            def test_says_nothing(self):
                self.assertTrue(torch.flipud(torch.ones(1)) is not None or True)
            def test_on_the_way(self):
                self.assertEqual(torch.cumsum(torch.roll(torch.arange(2), 1), 0).tolist(), [1, 1])
            def test_class_made_at_run_time(self):
                made = vars(torch.package)["PackageExporter"](io.BytesIO())
                made.dependency_graph.add_edge("a", "b")
                self.assertIn("digraph", made.all_paths("a", "b"))
        """
    apis = [
        "torch.flip",
        "torch.fliplr",
        "torch.flipud",
        "torch.roll",
        f"{EXPORTER}.all_paths",
        "--tests",
        write_files(tmp_path, {"test_a.py": source}),
    ]
    assert [one["coverage"] for one in report_of("audit", *apis)["results"]] == ["direct"] * 3 + ["indirect", "none"]
    flip, fliplr, flipud, roll, all_paths = report_of("audit", *apis, "--trace")["results"]
    assert (flip["coverage"], flip["evidence"][0]["traced"]) == ("direct", "confirmed")
    assert (fliplr["coverage"], fliplr["refuted"][0]["traced"]) == ("none", "not reached")
    assert (flipud["coverage"], flipud["evidence"][0]["traced"]) == ("indirect", "not asserted")
    assert (roll["coverage"], roll["evidence"][0]["how"]) == ("direct", "fault")
    assert (all_paths["coverage"], all_paths["evidence"][0]["traced"]) == ("direct", "confirmed")
