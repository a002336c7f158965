"""What a kernel asks of an argument other than its data."""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import layer_norm

from drynpu.ascend.dtypes import CARD_NAMES
from drynpu.rules.predicates import predicate


def _card_name(tensor: Tensor) -> str:
    return CARD_NAMES[str(tensor.dtype).removeprefix("torch.")]


@predicate(
    "mixed-dtypes",
    "native_layer_norm",
    argument="weight",
    traits="float16 bfloat16",
    evidence="vllm-project/vllm-omni 6664",
    example=lambda x: layer_norm(x, [4], x[0, 0, 0].bfloat16()),
)
def half_weight_of_another_dtype(input: Tensor, weight: Tensor, **_: object) -> dict[str, str] | None:
    detail = f"weight {_card_name(weight)} and input {_card_name(input)}"
    return None if weight.dtype == input.dtype else {"kernel": "aclnnLayerNorm", "detail": detail}
