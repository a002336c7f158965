"""`drynpu weights`: a stand-in for a model's checkpoint, from its config."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from drynpu.errors import DrynpuError
from drynpu.findings.text import counted, format_size
from drynpu.guard import checkpoints, stand_ins

_SHARD_BYTES = 4 * 2**30
_MOST_CONFIG_BYTES = 64 * 2**20
_PROBE_BYTES = 16 * 2**20
_DTYPES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64", "int32": "I32",
    "int16": "I16", "int8": "I8", "uint8": "U8", "bool": "BOOL", "complex64": "C64", "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}  # fmt: skip


@click.command()
@click.argument("config_dir", type=click.Path(path_type=Path))
@click.option(
    "-o", "--output", required=True, metavar="DIR", type=click.Path(path_type=Path), help="Where to write it."
)
@click.option("--trust-remote-code", is_flag=True, help="Run the model's own code, which lies beside its config.")
def weights(config_dir: Path, output: Path, trust_remote_code: bool) -> None:
    """Write a stand-in for a model's weights, for a shapes-only run.

    CONFIG_DIR holds a Hugging Face config.json, and the tokenizer's files if the job needs them. `from_pretrained`
    loads DIR, which takes next to no room on the disk.
    """
    file = config_dir / "config.json" if config_dir.is_dir() else config_dir
    config, output = _read_config(file), Path(os.path.realpath(output.expanduser()))
    try:
        earlier = _earlier_stand_ins(output)
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            dir=output if output.is_dir() else output.parent, prefix=".drynpu-"
        ) as scratch:
            new = Path(scratch, "new")
            _copy_all_but_weights(file.parent, new, has_company=file.name == "config.json")
            (new / "config.json").write_text(json.dumps(config, indent=2) + "\n")
            stem, tensors = _describe_model(new, config, trust_remote_code)
            _write_shards(new, stem, tensors)
            _move_in(new, output, earlier, source=file.parent)
    except OSError as error:
        raise DrynpuError(f"cannot write {error.filename or output}: {error.strerror}.") from None
    size, count = sum(each.nbytes for each in tensors.values()), sum(each.numel() for each in tensors.values())
    click.echo(f"{output}: a stand-in for {counted(count, 'weight')}, {format_size(size)}. It holds no data.")


def _read_config(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > _MOST_CONFIG_BYTES:
            raise DrynpuError(f"{file} is larger than 64 MiB, so it is no config.")
        config = json.loads(file.read_bytes())
    except OSError as error:
        raise DrynpuError(f"cannot read {file}: {error.strerror}. Give a folder that holds a config.json.") from None
    except (ValueError, RecursionError) as error:
        raise DrynpuError(f"{file} is not JSON in UTF-8: {error}.") from None
    if not (isinstance(config, dict) and config.keys() & {"model_type", "_class_name"}):
        raise DrynpuError(f"{file} is not a Hugging Face config: it has no model_type.")
    if config.get("quantization_config"):
        raise DrynpuError(f"{file} has a quantization_config, which a stand-in cannot follow. Use the plain model's.")
    return config


def _is_weights(path: Path) -> bool:
    return checkpoints.is_named_like_weights(str(path))


def _earlier_stand_ins(output: Path) -> list[Path]:
    if output.exists() and not output.is_dir():
        raise DrynpuError(f"{output} is a file. Give a folder.")
    found = sorted(filter(_is_weights, output.glob("*")))
    shards = [path for path in found if not path.name.endswith(".index.json")]
    if real := [path for path in shards if not stand_ins.is_stand_in(path)]:
        raise DrynpuError(f"{output} holds {real[0].name}, and a stand-in would replace or hide it. Give a new folder.")
    return found if shards else []


def _copy_all_but_weights(source: Path, target: Path, has_company: bool) -> None:
    target.mkdir()
    for path in source.iterdir() if has_company else ():
        if path.is_file() and not _is_weights(path) and path.stat().st_size <= _MOST_CONFIG_BYTES:
            shutil.copyfile(path, target / path.name)


def _describe_model(folder: Path, config: dict[str, Any], trust_remote_code: bool) -> tuple[str, dict[str, Any]]:
    """The stem of its files' names, and its tensors, on the meta device."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    library = "transformers" if "model_type" in config else "diffusers"
    try:
        import torch

        with torch.device("meta"):
            if library == "diffusers":
                model = getattr(__import__(library), config["_class_name"]).from_config(config)
                return "diffusion_pytorch_model", model.state_dict()
            return "model", _as_transformers_saves_it(folder, trust_remote_code)
    except ModuleNotFoundError as error:
        raise DrynpuError(f"this config needs {error.name}, which is not installed.") from None
    except Exception as error:  # a model's constructor may raise anything
        cause = " ".join(str(error).split())[:400].replace(str(folder), "the folder")
        cure = " For a model with code of its own, give --trust-remote-code." if "auto_map" in config else ""
        raise DrynpuError(f"{library} cannot build this model: {type(error).__name__}: {cause}{cure}") from None


def _as_transformers_saves_it(folder: Path, trust_remote_code: bool) -> dict[str, Any]:
    transformers: Any = __import__("transformers")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    name = (config.architectures or [""])[0]
    own_code = [auto for auto in getattr(config, "auto_map", {}) if trust_remote_code and auto.startswith("AutoModel")]
    if own_code:
        model = getattr(transformers, max(own_code, key=len)).from_config(config, trust_remote_code=True)
    elif name:
        model = getattr(transformers, name)._from_config(config)
    else:
        has_head = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        model = (transformers.AutoModelForCausalLM if has_head else transformers.AutoModel).from_config(config)
    # Of tied weights, only the first is stored.
    named = model.state_dict(keep_vars=True)
    first = {id(tensor): name for name, tensor in reversed(named.items())}
    tensors = {name: tensor.detach() for name, tensor in named.items() if first[id(tensor)] == name}
    with contextlib.suppress(ImportError):  # from transformers 5 on, a file's layout can differ from the model's
        tensors = __import__("transformers.core_model_loading").core_model_loading.revert_weight_conversion(
            model, tensors
        )
    return tensors


def _shards(tensors: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The header of each file. The widest dtypes come first, so that every tensor is aligned."""
    header: dict[str, Any] = {}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        if header and end + tensor.nbytes > _SHARD_BYTES:
            yield header
            header, end = {}, 0
        dtype = _DTYPES[str(tensor.dtype).removeprefix("torch.")]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [end, end := end + tensor.nbytes]}
    yield header


def _write_shards(folder: Path, stem: str, tensors: dict[str, Any]) -> None:
    with tempfile.TemporaryFile(dir=folder) as probe:
        probe.truncate(_PROBE_BYTES)
        if os.fstat(probe.fileno()).st_blocks * 512 >= _PROBE_BYTES:
            raise DrynpuError(
                "this file system has no sparse files, so a stand-in would take its full size. Use another."
            )
    shards, files = list(_shards(tensors)), {}
    for number, header in enumerate(shards, 1):
        name = f"{stem}-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else f"{stem}.safetensors"
        text = json.dumps({"__metadata__": {**stand_ins.MARK, "format": "pt"}, **header}).encode()
        text += b" " * (-len(text) % 8)
        with open(folder / name, "wb") as file:
            file.write(len(text).to_bytes(stand_ins.LENGTH_BYTES, "little") + text)
            file.truncate(file.tell() + sum(tensors[key].nbytes for key in header))
        files.update(dict.fromkeys(header, name))
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())}, "weight_map": files}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _move_in(new: Path, output: Path, earlier: list[Path], source: Path) -> None:
    if not output.exists():
        new.rename(output)
        return
    is_in_place = output.samefile(source)
    files = [
        path
        for path in sorted(new.iterdir())
        if _is_weights(path) or not (is_in_place and (output / path.name).exists())
    ]
    for path in () if earlier else files:
        if os.path.lexists(output / path.name):
            raise DrynpuError(f"{output} holds a {path.name} of its own, which would be replaced. Give a new folder.")
    for path in earlier:
        path.unlink()
    for path in files:
        path.replace(output / path.name)
