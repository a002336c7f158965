"""The vendor's extension module."""

from drynpu.device import missing as _missing
from drynpu.device.runtime.borrowed import (
    _construct_NPU_Tensor_From_Storage_And_Metadata,
    _construct_storage_from_data_pointer,
    _weak_ref_tensor,
)
from drynpu.device.runtime.devices import device_count as _npu_getDeviceCount
from drynpu.device.runtime.ipc import _new_shared_npu, _release_ipc_counter_npu, _share_npu_
from drynpu.device.runtime.memory import _npu_attach_out_of_memory_observer
from drynpu.device.runtime.options import _npu_getOption, _npu_setOption
from drynpu.device.runtime.raw_runtime import _npurt
from drynpu.device.runtime.streams import _npu_getCurrentRawStream, _npu_setStream
from drynpu.device.runtime.streams import _npu_getCurrentRawStream as _npu_getCurrentRawStreamNoWait
from drynpu.device.runtime.streams import _sleep as _npu_sleep

__getattr__ = _missing.attribute_hook(__name__, _NPUTaskGroupHandle="drynpu.device.graphs.steps:TaskGroup")
