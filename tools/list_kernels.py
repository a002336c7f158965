"""Writes the tables of the overloads whose results the card makes contiguous, and of those with an older kernel.

python tools/list_kernels.py TORCH_NPU_WHEEL

The vendor's kernels allocate their results afresh, whatever their inputs' strides. An operator with no kernel of its
own gets torch's layout there too: from a composite, from a structured operator's meta function, or from the host.
"""

import re
import sys
import textwrap
import zipfile
from pathlib import Path

import torch

DATA = Path(__file__).parents[1] / "src/drynpu/ascend/data"
HEADER = """\
# How the card's kernels lay out their results. Written by tools/list_kernels.py.
# contiguous: each new result, and each `out` that is resized. first: only the first result.
# no-channels-last: a request for that format gives a contiguous tensor.
operators\teffect\tevidence
"""
OLDER_HEADER = """\
# The operators that have an older kernel too, which jit_compile selects. Written by tools/list_kernels.py, from the
# wheel's list of kernels. base-formats: a tensor in an internal format selects it as well.
"""
EVIDENCE = "Ascend/pytorch, OpPreparation.cpp; the wheel's list of kernels"
# These keep or choose strides, on the card as in torch. The last are sparse, or loops over kernels that are listed.
KEEPING = re.compile(
    r"(clone|_lazy_clone|_to_copy|(new_)?empty\w*|_pin_memory|_copy_from\w*|_fft_\w+|_to_sparse|_coalesce|_foreach_\w+)$"
)
FIRST_ONLY = ("_linalg_svd", "native_dropout")
# torch's steps for the other implicit composites end in a kernel that is listed.
COMPOSITES = ("inverse", "linalg_cholesky", "stft")
# What stands for the card's fused attention here.
STAND_INS = {"_scaled_dot_product_flash_attention_for_cpu_backward": "contiguous"}
STAND_INS["_scaled_dot_product_flash_attention_for_cpu"] = "first"


def kernels_of(wheel: Path) -> dict[str, str]:
    """Each overload's entry."""
    listed = zipfile.ZipFile(wheel).read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").decode()
    supported = listed.partition("\nsupported:\n")[2].partition("\nsymint:")[0]
    entries = re.split(r"^- ", supported, flags=re.M)[1:]
    return {re.findall(r"func: ([\w.]+)|\Z", entry)[0] or entry.strip(): entry for entry in entries}


def lines_of(names: list[str]) -> list[str]:
    return textwrap.wrap(" ".join(sorted(names)), 200)


def write_older_kernels(kernels: dict[str, str]) -> None:
    kinds = {
        name: "any-format" if "internal_format_opapi" in entry else "base-formats"
        for name, entry in kernels.items()
        if "acl_op" in entry
    }
    rows = [
        f"{line}\t{kind}\n"
        for kind in ("base-formats", "any-format")
        for line in lines_of([name for name in kinds if kinds[name] == kind])
    ]
    (DATA / "older_kernels.tsv").write_text(OLDER_HEADER + "".join(rows), encoding="utf-8")


def makes_tensors_from_tensors(name: str) -> bool:
    if not torch._C._dispatch_has_kernel(f"aten::{name}") or KEEPING.match(name.partition(".")[0]):
        return False
    if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "CompositeImplicitAutograd"):
        return name in COMPOSITES
    schema = torch._C._get_schema(*f"aten::{name}".partition(".")[::2])
    has_new_result = any("Tensor" in str(result.type) and not result.alias_info for result in schema.returns)
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "CPU")
    takes_tensor = any("Tensor" in str(argument.type) and not argument.is_out for argument in schema.arguments)
    return takes_tensor and (has_new_result or (has_kernel and any(argument.is_out for argument in schema.arguments)))


def write_layouts(kernels: dict[str, str]) -> None:
    names = filter(makes_tensors_from_tensors, kernels)
    choices = {name: "first" if name in FIRST_ONLY else "contiguous" for name in names} | STAND_INS
    rows = [
        f"{line}\tlayout:{choice}\t{EVIDENCE}\n"
        for choice in ("contiguous", "first")
        for line in lines_of([name for name in choices if choices[name] == choice])
    ]
    rows.append(
        "clone empty_like\tlayout:no-channels-last\tAscend/pytorch, CloneKernelOpApi.cpp and TensorFactories.cpp\n"
    )
    (DATA / "tables/layouts.tsv").write_text(HEADER + "".join(rows), encoding="utf-8")


if __name__ == "__main__":
    for write in (write_layouts, write_older_kernels):
        write(kernels_of(Path(sys.argv[1])))
