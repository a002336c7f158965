from drynpu.device import missing as _missing
from drynpu.device.utilities.affinity import reset_thread_affinity, set_thread_affinity
from drynpu.device.utilities.saving import save_async
from drynpu.device.utilities.silent_faults import register_asd_hook, set_asd_loss_scale
from torch_npu.npu.utils import get_cann_version
from torch_npu.utils import storage

__getattr__ = _missing.attribute_hook(
    __name__,
    FlopsCounter="drynpu.device.utilities.flops:_FlopsCounter",
    **{
        name: f"drynpu.device.ops.combined:{name}"
        for name in ("npu_combine_tensors", "get_part_combined_tensor", "is_combined_tensor_valid")
    },
)
