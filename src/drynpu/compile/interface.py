"""What Dynamo is told about `torch.npu`, so that calls to it do not break a graph."""

from __future__ import annotations

from typing import Any

from drynpu.core.untraced import untraced
from drynpu.determinism import levels
from drynpu.state import devices, lifecycle, properties, streams

# Fixed for the life of the process, or as good as: a tensor's own guard holds its card.
_CONSTANT = (
    devices.current_device,
    devices.device_count,
    devices.is_available,
    devices.synchronize,
    lifecycle.is_initialized,
    properties.get_device_name,
    properties.get_soc_version,
    properties.is_bf16_supported,
    properties.get_amp_supported_dtype,
)


def register(dynamo: Any) -> None:
    from torch._dynamo.device_interface import DeviceInterface, register_interface_for_device

    for function in _CONSTANT:
        dynamo.assume_constant_result(function)
    # Dynamo ends its graph there, and the code after it is guarded on the new level.
    untraced(levels.set_deterministic_level)._torchdynamo_disable = True  # type: ignore[attr-defined]
    members = {
        "device": devices.device,
        "Event": streams.Event,
        "Stream": streams.Stream,
        "exchange_device": staticmethod(devices._exchange_device),
        "maybe_exchange_device": staticmethod(devices._exchange_device),
        **{
            function.__name__: staticmethod(function)
            for function in (
                *(devices.current_device, devices.set_device, devices.device_count, devices.is_available),
                *(devices.synchronize, streams.stream, streams.current_stream, streams.set_stream),
                *(properties.get_device_properties, properties.is_bf16_supported),
            )
        },
    }
    register_interface_for_device("npu", type("NpuInterface", (DeviceInterface,), members))
