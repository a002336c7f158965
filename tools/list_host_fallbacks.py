"""Writes the table of the overloads that the card runs on the host, from a wheel of torch_npu, which is only read.

    python tools/list_host_fallbacks.py WHEEL

An overload falls back if the installed torch has a CPU kernel for it and no composite one, and the wheel has none.
"""

import argparse
import re
from itertools import groupby
from pathlib import Path

import torch
from vendor_kernels import native_functions, registered, release_of

from drynpu.ascend.chips import DATA
from drynpu.files import write_file

HEADER = (
    "# Overloads with no kernel on the card. Written by tools/list_host_fallbacks.py.\noperators\teffect\tevidence\n"
)
# Steps that torch takes on the CPU alone, its own tests' operators, and tensors of kinds that drynpu lacks.
NEVER_REACHED = re.compile(r"mkldnn|_for_cpu|^_test_|^_foobar|^quantized_|_quantized$|nested|from_file")
# Composites that drynpu computes in one step, and the overload that each is made of.
MADE_OF = {"conj_physical_": "conj_physical.out", "mode.values": "mode"}


def has_kernel(overload: str, *keys: str) -> bool:
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{overload}", key) for key in keys)


def host_fallbacks(on_card: set[str]) -> list[str]:
    def falls_back(overload: str) -> bool:
        if overload in on_card:
            return False
        if step := native_functions()[overload].structured_delegate or MADE_OF.get(overload):
            return falls_back(str(step))
        composites = "CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
        return has_kernel(overload, "CPU") and not has_kernel(overload, *composites)

    return [name for name in native_functions() if not NEVER_REACHED.search(name) and falls_back(name)]


def family(overload: str) -> str:
    return native_functions()[overload].func.name.name.base


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("wheel", type=Path)
    wheel = parser.parse_args().wheel
    overloads = sorted(host_fallbacks(registered(wheel)), key=lambda overload: (family(overload), overload))
    evidence = f"the resolved list of {release_of(wheel)}"
    rows = [f"{' '.join(names)}\thost-fallback\t{evidence}\n" for _, names in groupby(overloads, family)]
    write_file(DATA / "tables/host_fallbacks.tsv", HEADER + "".join(rows))


if __name__ == "__main__":
    main()
