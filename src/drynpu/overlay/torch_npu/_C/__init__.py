"""The vendor's extension module."""

from drynpu import missing as _missing
from drynpu.npu.memory import _npu_attach_out_of_memory_observer
from drynpu.npu.raw_runtime import _npurt
from drynpu.state.borrowed import (
    _construct_NPU_Tensor_From_Storage_And_Metadata,
    _construct_storage_from_data_pointer,
    _weak_ref_tensor,
)
from drynpu.state.devices import device_count as _npu_getDeviceCount
from drynpu.state.ipc import _new_shared_npu, _release_ipc_counter_npu, _share_npu_
from drynpu.state.options import _npu_getOption, _npu_setOption
from drynpu.state.streams import _npu_getCurrentRawStream, _npu_setStream
from drynpu.state.streams import _npu_getCurrentRawStream as _npu_getCurrentRawStreamNoWait
from drynpu.state.streams import _sleep as _npu_sleep

__getattr__ = _missing.attribute_hook(__name__, _NPUTaskGroupHandle="drynpu.graphs.steps:TaskGroup")
