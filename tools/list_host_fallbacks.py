"""Writes src/drynpu/ascend/host_fallbacks.txt from the vendor's two registration files and the installed torch.

python tools/list_host_fallbacks.py PYTORCH_CHECKOUT OP_PLUGIN_CHECKOUT

An operator is listed if it has a CPU kernel, no composite one, and the vendor registers no overload of it.
"""

import re
import sys
from pathlib import Path

import torch

TARGET = Path(__file__).parents[1] / "src/drynpu/ascend/host_fallbacks.txt"
HEADER = "# Operators with no NPU kernel in Ascend/pytorch or Ascend/op-plugin. See tools/list_host_fallbacks.py.\n"
# Private operators are mostly steps of a composite that the vendor replaces whole. These stand for public ones.
PRIVATE = re.compile(
    r"_(linalg_|fused_(adam|adagrad|sgd)|int_mm|standard_gamma|sample_dirichlet|logcumsumexp|histogramdd)"
)
# Likewise such steps, kernels that only a CPU build has, and operators that other devices compose from views.
NEVER_REACHED = re.compile(r"mkldnn|slow_conv|thnn_conv|quantize|from_file|view_as_|shuffle|narrow_copy|sspaddmm")


def family(name: str) -> str:
    name = name.removeprefix("aten::").partition(".")[0]
    return name if name.endswith("__") else name.removesuffix("_")


def registered(path: Path) -> set[str]:
    return {family(name) for name in re.findall(r"^ *- (?:func: )?(\w+)", path.read_text(encoding="utf-8"), re.M)}


def main(pytorch: Path, op_plugin: Path) -> None:
    on_card = registered(pytorch / "torch_npu/csrc/aten/npu_native_functions.yaml")
    on_card |= registered(op_plugin / "op_plugin/config/op_plugin_functions.yaml")
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    on_cpu = [
        name for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU") if name.startswith("aten::")
    ]
    composite = {
        family(n) for n in on_cpu if has(n, "CompositeExplicitAutograd") or has(n, "CompositeImplicitAutograd")
    }
    missing = set(map(family, on_cpu)) - on_card - composite
    names = [name for name in missing if (name[0] != "_" or PRIVATE.match(name)) and not NEVER_REACHED.search(name)]
    TARGET.write_text(HEADER + "\n".join(sorted(names)) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
