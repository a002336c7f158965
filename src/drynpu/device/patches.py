"""Every change that the device makes to torch's own names, each with its reason."""

from __future__ import annotations

from types import ModuleType

import torch

from drynpu.ascend import CANN_VERSION
from drynpu.device import checkpoints
from drynpu.device.runtime import legacy

UNSUPPORTED_DTYPES = [torch.quint8, torch.quint4x2, torch.quint2x4, torch.qint32, torch.qint8]


def apply(npu_module: ModuleType) -> None:
    # torch's own route to the name "npu", torch.npu, and the .npu() and .is_npu members.
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", npu_module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True, unsupported_dtype=UNSUPPORTED_DTYPES)
    # So that a lazy module can be moved before its first call.
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods.append(torch.Tensor.npu)  # type: ignore[attr-defined]
    # So that torch.is_storage and storage.type() know the legacy classes.
    torch._storage_classes.update(legacy.STORAGE_TYPES.values())
    # Libraries read it to learn that they are on Ascend.
    torch.version.cann = CANN_VERSION  # type: ignore[attr-defined]
    # Old checkpoints name this function, and have to load with weights_only.
    torch.serialization.add_safe_globals([checkpoints._rebuild_npu_tensor])
