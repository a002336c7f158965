from drynpu import missing as _missing
from drynpu.npu.amp import GradScaler, autocast, custom_bwd, custom_fwd
from torch_npu.npu.amp import autocast_mode, common, grad_scaler

__getattr__ = _missing.attribute_hook(__name__)
