from drynpu import missing as _missing
from drynpu.npu.utilities.affinity import reset_thread_affinity, set_thread_affinity
from drynpu.npu.utilities.saving import save_async
from drynpu.npu.utilities.silent_faults import register_asd_hook, set_asd_loss_scale
from torch_npu.npu.utils import get_cann_version
from torch_npu.utils import storage

__getattr__ = _missing.attribute_hook(
    __name__,
    FlopsCounter="drynpu.npu.utilities.flops:_FlopsCounter",
    **{
        name: f"drynpu.ops.combined:{name}"
        for name in ("npu_combine_tensors", "get_part_combined_tensor", "is_combined_tensor_valid")
    },
)
