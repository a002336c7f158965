"""`drynpu weights`."""

import json
import sys

import pytest
from click.testing import CliRunner

from drynpu.cli import main

LLAMA_7B = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16"}
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 8}


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "config").mkdir()

    def weights(config, output="out", status=0):
        data = config if isinstance(config, bytes) else json.dumps(config).encode()
        (tmp_path / "config/config.json").write_bytes(data)
        result = CliRunner().invoke(main, ["weights", str(tmp_path / "config"), "-o", str(tmp_path / output)])
        assert result.exit_code == status, result.output
        return result.output

    return weights


def test_a_stand_in_is_sparse_and_a_run_with_true_values_refuses_it(weights, dry, tmp_path):
    (tmp_path / "config/tokenizer.json").write_text("{}")
    assert "6,738,415,616 weights, 12.55 GiB" in weights(json.dumps(LLAMA_7B).encode("utf-8-sig"))
    files = list((tmp_path / "out").iterdir())
    assert sum(file.stat().st_blocks for file in files) * 512 < 2**20 and tmp_path / "out/tokenizer.json" in files
    shard = next((tmp_path / "out").glob("*.safetensors"))
    program = f"from safetensors.torch import load_file; print(len(load_file({str(shard)!r}, 'npu')))"
    assert "is a stand-in from `drynpu weights`" in dry(sys.executable, "-c", program, status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [LLAMA_7B, {"model_type": "gpt2"}, {"model_type": "mixtral"}, {"model_type": "t5", "architectures": ["T5Model"]}],
    ids=lambda config: config["model_type"],
)
def test_from_pretrained_finds_every_weight(weights, dry, tmp_path, config):
    weights(config)
    program = f"""
import transformers
auto = transformers.AutoModel if "t5" in {config["model_type"]!r} else transformers.AutoModelForCausalLM
model, notes = auto.from_pretrained({str(tmp_path / "out")!r}, output_loading_info=True)
assert not any(notes.values()), notes
"""
    dry("--shapes-only", sys.executable, "-c", program)
    assert "holds no weights" in dry(sys.executable, "-c", program, status=2).stderr


def test_it_replaces_only_a_stand_in(weights, tmp_path):
    weights(LLAMA_7B)
    weights(LLAMA_7B | SMALL)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"config.json", "model.safetensors"}
    weights(LLAMA_7B | SMALL, output="config")
    for name in ("model.safetensors", "pytorch_model.bin", "config.json"):
        (real := tmp_path / f"has-{name}" / name).parent.mkdir()
        real.write_text("real")
        assert name in weights(LLAMA_7B | SMALL, output=real.parent.name, status=2)
        assert [path.read_text() for path in real.parent.iterdir()] == ["real"]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (b"{", "is not JSON"),
        ([], "no model_type"),
        ({"model_type": "nothing"}, "cannot build this model"),
        (LLAMA_7B | {"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_a_bad_config_is_refused(weights, tmp_path, config, cause):
    assert cause in weights(config, status=2) and [path.name for path in tmp_path.iterdir()] == ["config"]
