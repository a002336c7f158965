import json
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from drynpu import DrynpuError
from drynpu.ascend.releases import NEWEST, older_releases
from drynpu.settings import Settings
from helpers import DRYNPU, ROOT, dry_run, python, run


@pytest.mark.slow
def test_the_oldest_line():
    inner = Path(__file__).with_name("under_2.7.1.py")
    options = ["--noconftest", "-p", "no:cacheprovider", "--drynpu", "--drynpu-torch-npu", "2.7.1"]
    done = run(sys.executable, "-m", "pytest", *options, inner, env={"TORCH_NPU_FALLBACK_CPU_DISABLE": 1})
    assert "torch_npu 2.7.1" in done.stdout and "skipped" not in done.stdout


def test_level_3_is_refused_and_the_notes_come_once():
    program = """
        import subprocess, sys, pytest, torch
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
        torch.npu.set_deterministic_level(1)
        with pytest.raises(RuntimeError, match="0/1/2: .* lacks level 3, which came with release 26.2.0.*2.10.0.post7"):
            torch.npu.set_deterministic_level(3)
        torch.npu.init()  # which would refuse the variable's option, if it were read
        print(torch.version.cann, torch.npu._get_deterministic_level())
    """
    done = dry_run(program, "--torch-npu", "2.10.0.post4", env={"PYTORCH_ALLOC_CONF": "backend:native"})
    assert done.stdout == "9.1.0 1\n" and done.stderr.count("PYTORCH_ALLOC_CONF has no effect") == 1
    assert done.stderr.count("pins torch 2.10.0") == (not metadata.version("torch").startswith("2.10.0"))


def test_activate_takes_a_release_and_a_nested_run_another():
    ask = "from importlib import metadata; print(*(each.version for each in metadata.distributions(name='torch_npu')))"
    assert python(f"import drynpu; drynpu.activate(torch_npu='2.9.0'); {ask}").stdout == "2.9.0\n"
    inner = [*DRYNPU, "run", "--torch-npu", NEWEST.version, sys.executable, "-c", ask]
    assert run(*DRYNPU, "run", *inner, env={"DRYNPU_TORCH_NPU": "2.9.0"}).stdout == f"{NEWEST.version}\n"


def test_the_package_maps_to_its_distribution():
    assert metadata.packages_distributions()["torch_npu"] == ["torch_npu"]


@pytest.mark.parametrize(
    ("typed", "version", "line", "cann"),
    [
        ("2.10.0.post4", "2.10.0.post4", "26.1.0", "9.1.0"),
        ("torch-npu==2.9.0post2", "2.9.0.post2", "26.0.0", "9.0.0"),
        ("2.10", "2.10.0", "26.0.0", "9.0.0"),
        (" V2.9.0\r", "2.9.0", "7.3.0", "8.5.0"),
        ("\uff12.\uff17.\uff11", "2.7.1", "7.2.0", "8.3.RC1"),
    ],
)
def test_versions_as_people_type_them(typed, version, line, cann):
    release = Settings.read(torch_npu=typed).release
    assert (release.version, release.line, release.cann) == (version, line, cann)


@pytest.mark.parametrize(
    ("typed", "saying"), [("7.3.0", "a release line.*2.9.0"), ("2.5.1", "Choose one of 2.1.0"), (">=2.9", "unknown")]
)
def test_other_versions_are_refused(typed, saying):
    with pytest.raises(DrynpuError, match=saying):
        Settings.read(torch_npu=typed)


def test_what_came_with_which_line():
    lines = ["7.2.0", "7.3.0", "26.0.0", "26.1.0", "26.2.0"]
    assert list(dict.fromkeys(release.line for release in older_releases())) == lines
    for release in older_releases():
        latest = ["level 3", "$TORCH_NPU_FALLBACK_CPU_DISABLE", "$PYTORCH_ALLOC_CONF"]
        assert all(map(release.lacks, latest)) == (release.line != "26.2.0") == release.lacks("level 3")
        assert release.lacks("errors in backward") == (release.line in lines[:3])
        assert not any(map(release.lacks, ["npu::npu_rms_norm", "torch_npu.npu.Stream", "torchair"]))
        assert "came after release 26.2.0" in release.explain("torch_npu.npu.MemPool.__init__(no_split)")


def package(version, npu, *schemas):
    custom = "custom:\n" + "".join(f"- func: {schema}\n" for schema in schemas)
    return {
        "torch_npu/version.py": f"__version__ = '{version}'",
        "torch_npu/__init__.py": "BACKENDS = 'npu', 'npugraphs', 'npugraph_ex'",
        "torch_npu/npu/__init__.py": "from .streams import *",
        "torch_npu/npu/streams.py": npu,
        "torch_npu/csrc/aten/npu_native_functions.yaml": "custom:\n",
        "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml": custom,
    }


@pytest.mark.parametrize("form", ["wheel", "branch"])
def test_the_tool_derives_a_layer(form, tmp_path):
    new = "class ExternalStream: ...\nclass Event:\n def wait(self, stream, hint=0): ...\n def ipc_handle(self): ..."
    new += "\nos.getenv('TORCH_NPU_NEW'); 'configuring 0/1/2/3'"
    schemas = "npu_swiglu(Tensor self, int dim=-1, int[2] more=[1, 2]) -> (Tensor, Tensor)", "npu_gelu(Tensor x) -> ()"
    old_schema = "npu_swiglu(Tensor self, int dim=0) -> Tensor"
    old = package("2.9.0.post1", "class Event:\n def wait(self, stream): ...", old_schema)
    for name, files in {"new.whl": package("2.13.0", new, *schemas), "wheel": old}.items():
        with zipfile.ZipFile(tmp_path / name, "w") as wheel:
            for path, text in files.items():
                wheel.writestr(path, text)
    tagged = f"custom:\n- func: {old_schema}\n  op_api: [v2.1, newest]\n- func: {schemas[1]}\n  op_api: v2.1, v2.10\n"
    branch = {path: text for path, text in old.items() if "codegen" not in path and "version" not in path}
    branch |= {
        "version.txt": "2.9.0.post1\n",
        "third_party/op-plugin/op_plugin/config/op_plugin_functions.yaml": tagged,
    }
    for path, text in branch.items():
        (tmp_path / "branch" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "branch" / path).write_text(text)
    tool = [sys.executable, ROOT / "tools/derive_release.py", "7.3.1", "8.5.0"]
    run(*tool, form, "--newest", "new.whl", "--output", ".", cwd=tmp_path)
    layer = json.loads((tmp_path / "7.3.1.json").read_text())
    assert layer["versions"] == {"2.9.0.post1": {"torch": "2.9.0", "differences": {}}}
    members = ["ExternalStream", "Event.ipc_handle", "Event.wait(hint)"]
    assert layer["differences"] == {
        **dict.fromkeys(f"torch_npu.{module}.{member}" for module in ("npu", "npu.streams") for member in members),
        **dict.fromkeys(["$TORCH_NPU_NEW", "level 3", "npu::npu_gelu", "torch_npu.npu_gelu", "npu::npu_swiglu(more)"]),
        "npu::npu_swiglu": 1,
        "npu::npu_swiglu(dim)": "0",
    }
