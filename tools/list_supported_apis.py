"""Writes src/drynpu/ascend/support.tsv from a checkout of Ascend/pytorch.

python tools/list_supported_apis.py PYTORCH_CHECKOUT COMMIT
"""

import sys
from pathlib import Path

from drynpu.ascend import TORCH_NPU_VERSION
from drynpu.ascend.support import TABLE_FILE
from drynpu.ascend.support_docs import read_docs

PAGES = "docs/zh/api/native_api"


def main(checkout: str, commit: str) -> None:
    table = read_docs(Path(checkout, PAGES), TORCH_NPU_VERSION)
    table.source = f"Ascend/pytorch at {commit}, {PAGES}/{Path(table.source).name} (Huawei, CC BY 4.0; facts extracted)"
    TABLE_FILE.write_text(table.as_tsv(), encoding="utf-8")
    print(f"{len(table.listings)} APIs")


if __name__ == "__main__":
    main(*sys.argv[1:])
