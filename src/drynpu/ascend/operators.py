"""The schemas of the vendor's operators that drynpu has, as data: booting the device imports no formula."""

from pathlib import Path
from typing import NamedTuple


class Schema(NamedTuple):
    kind: str
    text: str

    @property
    def overload(self) -> str:
        return self.text.partition("(")[0].rpartition("::")[2]

    @property
    def namespace(self) -> str:
        return self.text.partition("(")[0].rpartition("::")[0] or "npu"

    @property
    def name(self) -> str:
        return self.overload.partition(".")[0]


_LINES = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").splitlines()
SCHEMAS = [Schema(*line.split(" ", 1)) for line in _LINES if not line.startswith("#")]
NAMESPACES = {schema.name: schema.namespace for schema in SCHEMAS}
# Of the operators that have no backward, these raise where the others warn: op-plugin's AutogradErrorFallback.cpp.
FAIL_IN_BACKWARD = (
    "npu_add_rms_norm",
    "npu_apply_rotary_pos_emb",
    "npu_interleave_rope",
    "npu_moe_gating_top_k_softmax",
)
