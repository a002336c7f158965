from drynpu import missing as _missing
from torch_npu import (
    _npu_flash_attention,
    _npu_flash_attention_unpad,
    _npu_paged_attention,
    _npu_paged_attention_get_workspace,
    _npu_reshape_and_cache,
    _npu_rotary_embedding,
)

__getattr__ = _missing.attribute_hook(__name__)


def _register_atb_extensions() -> None:
    """On the card this loads the library. Here its operators are registered with the device."""
