import importlib.metadata

import pytest
import torch

import torch_npu
from helpers import assert_same


def test_identity():
    properties = torch.npu.get_device_properties(0)
    assert torch.npu is torch_npu.npu
    assert (torch.npu.get_device_name(), torch.npu.get_soc_version()) == ("Ascend910B3", 223)
    assert (properties.total_memory, properties.multi_processor_count, properties.major) == (62420 * 2**20, 40, None)
    assert properties.uuid != torch.npu.get_device_properties("npu:1").uuid
    assert importlib.metadata.version("torch_npu") == torch_npu.__version__
    assert torch.version.cann == torch_npu.npu.utils.get_cann_version()


@pytest.mark.parametrize("query", ["get_device_name", "get_device_properties", "mem_get_info"])
def test_a_bad_index(query):
    with pytest.raises(AssertionError, match="Invalid device id"):
        getattr(torch.npu, query)(2)


@pytest.mark.parametrize(("text", "capability"), [("", None), ("8.0", (8, 0)), ("eight", None)])
def test_capability(text, capability, monkeypatch):
    monkeypatch.setenv("TORCH_NPU_DEVICE_CAPABILITY", text)
    with pytest.warns(UserWarning, match="TORCH_NPU_DEVICE_CAPABILITY"):
        assert torch.npu.get_device_capability() == capability


def test_overflow_checks():
    with pytest.raises(RuntimeError, match="npu_check_overflow"):
        torch.npu.get_npu_overflow_flag()
    assert torch.npu.utils.npu_check_overflow(torch.tensor([1.0, torch.inf]).npu())
    assert not torch.npu.utils.npu_check_overflow(1.0)


def test_the_current_card():
    with torch.npu.device("npu:1"):
        values = torch.ones(1).npu()
        assert torch.accelerator.current_device_index() == values.get_device() == 1
    assert torch.npu.current_device() == 0
    with torch.npu.device_of(values):
        assert torch.npu.current_device() == 1
    assert (torch.accelerator.current_accelerator().type, torch.accelerator.device_count()) == ("npu", 2)


def test_streams_and_events():
    side = torch.npu.Stream(1)
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    with pytest.raises(RuntimeError, match="must be recorded"):
        start.elapsed_time(end)
    with torch.npu.stream(side):
        assert torch.npu.current_stream() == side == torch.accelerator.current_stream()
        start.record()
        values = torch.ones(2, device="npu") * 2
        values.record_stream(side)
        side.record_event(end)
    torch.npu.current_stream().wait_stream(side)
    assert torch.npu.current_stream(1) == torch.npu.default_stream(1) != side
    assert side.query() and end.query() and start.elapsed_time(end) > 0
    assert (str(values.device), torch.npu.current_device()) == ("npu:1", 0)


def test_pinned_memory():
    values = torch.arange(4.0)
    pinned = values.pin_memory()
    assert pinned.is_pinned() and pinned[2:].is_pinned() and torch.empty(2, pin_memory=True).is_pinned()
    assert not values.is_pinned() and not values.npu().is_pinned()
    assert_same(pinned.to("npu", non_blocking=True), values.npu().to("cpu", non_blocking=True))


@pytest.mark.parametrize(
    "name", ["Byte", "Char", "Short", "Int", "Long", "Half", "Float", "Double", "Bool", "BFloat16"]
)
def test_legacy_classes(name):
    tensor_type, expected = getattr(torch.npu, f"{name}Tensor"), getattr(torch, f"{name}Tensor")([1, 0])
    assert_same(tensor_type([1, 0]), expected)
    assert_same(torch.tensor([1, 0]).type(tensor_type), expected)
    assert tensor_type(2, 3).shape == (2, 3) and tensor_type(1).type() == f"torch.npu.{name}Tensor"
    assert isinstance(expected.npu(), tensor_type) and not isinstance(expected, tensor_type)
    storage_type = getattr(torch.npu, f"{name}Storage")
    storage = storage_type([1, 0])
    assert (storage.device.type, storage.dtype, storage.tolist()) == ("npu", expected.dtype, expected.tolist())
    assert isinstance(storage, storage_type)
    with pytest.raises(RuntimeError, match="from_buffer"):
        storage_type.from_buffer(b"ab")


def test_a_real_name_that_is_lacking_says_so():
    with pytest.raises(AttributeError, match="not implemented in drynpu"):
        torch.npu._comm_switch_nic([0], [True])
    with pytest.raises(ImportError, match="not implemented in drynpu"):
        from torch_npu import npu_hans_encode  # noqa: F401
    with pytest.raises(ImportError, match="not implemented in drynpu"):
        importlib.import_module("torch_npu.onnx")
    with pytest.raises(AttributeError, match="has no attribute 'npu_nonsense'"):
        torch_npu.npu_nonsense()


def test_an_operator_of_another_chip_imports_and_refuses():
    from torch_npu import npu_dynamic_mx_quant

    with pytest.raises(NotImplementedError, match="npu_dynamic_mx_quant runs on the Ascend 950"):
        npu_dynamic_mx_quant(torch.ones(2).npu())


def test_importing_from_a_module_that_is_no_package():
    from torch_npu.npu.utils import get_cann_version

    assert get_cann_version() == torch.version.cann
