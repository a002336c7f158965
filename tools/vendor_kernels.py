"""Which of torch's overloads the card has kernels for, and which of CANN's kernels the adapter calls for each."""

import re
import zipfile
from collections import defaultdict
from functools import cache
from pathlib import Path

import torchgen
import yaml
from torchgen.gen import parse_native_yaml
from torchgen.model import NativeFunction

_RESOLVED_LIST = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
_DEFINITION = re.compile(r"^[\w:<>,&* ]*?(\w+)\(([^;{}]*?)\)\s*\{(.*?)^\}", re.M | re.S)
_KERNEL = re.compile(r"EXEC_NPU\w*\(\s*(aclnn\w+)")


def _name(entry: str | dict) -> str:
    return (entry if isinstance(entry, str) else entry["func"]).partition("(")[0]


def release_of(wheel: Path) -> str:
    return "torch_npu " + wheel.name.split("-")[1]


def registered(wheel: Path) -> set[str]:
    """The wheel's list is resolved for its version of torch, which the repositories' lists are not."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            lists = yaml.safe_load(archive.read(_RESOLVED_LIST))
    except (OSError, zipfile.BadZipFile, KeyError) as error:
        raise SystemExit(f"{wheel} is no wheel of torch_npu with a resolved list: {error}") from None
    return {_name(entry) for section in ("supported", "autograd") for entry in lists.get(section) or ()}


@cache
def native_functions() -> dict[str, NativeFunction]:
    """The installed torch's, by overload."""
    folder = Path(torchgen.__file__).parent / "packaged/ATen/native"
    parsed = parse_native_yaml(str(folder / "native_functions.yaml"), str(folder / "tags.yaml"))
    return {str(function.func.name): function for function in parsed.native_functions}


def _written_by_hand(op_plugin: Path) -> dict[tuple[str, tuple[bool, ...]], list[str]]:
    """By a C++ function's name, and which of its parameters are tensors. Its file's helpers count as part of it."""
    found = defaultdict(list)
    for path in sorted((op_plugin / "op_plugin/ops/opapi").glob("*.cpp")):
        definitions = _DEFINITION.findall(path.read_text(encoding="utf-8"))
        for name, parameters, body in definitions:
            helpers = [
                text
                for other, _, text in definitions
                if other != name and re.search(rf"(?<![\w:.])(op_api::)?{other}\(", body)
            ]
            tensors = tuple("Tensor" in each for each in re.sub(r"<[^<>]*,[^<>]*>", "", parameters).split(","))
            found[name.removesuffix("_symint"), tensors] += _KERNEL.findall("".join([body, *helpers]))
    return found


def aclnn_kernels(op_plugin: Path) -> dict[str, list[str]]:
    """By overload. Empty where the source does not show them plainly."""
    entries = yaml.safe_load((op_plugin / "op_plugin/config/op_plugin_functions.yaml").read_text(encoding="utf-8"))
    generated = {_name(entry): entry["gen_opapi"] for entry in entries["official"] if "gen_opapi" in entry}
    by_hand, kernels = _written_by_hand(op_plugin), {}
    for overload, function in native_functions().items():
        if recipe := generated.get(overload):
            kernels[overload] = re.findall(
                r"aclnn\w+", generated.get(recipe.get("structured_inherit"), recipe).get("exec", "")
            )
        else:
            name = str(function.func.name.name) + "_out" * function.func.is_out_fn()
            tensors = tuple(argument.type.is_tensor_like() for argument in function.func.schema_order_arguments())
            kernels[overload] = list(dict.fromkeys(by_hand.get((name, tensors), ())))
    return kernels
