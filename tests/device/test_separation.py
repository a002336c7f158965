import pytest
import torch

from helpers import assert_same


@pytest.mark.parametrize("other", ["cpu", "npu:1"])
@pytest.mark.parametrize(
    "mix",
    [
        torch.add,
        torch.mm,
        torch.equal,
        lambda a, b: b + a,
        lambda a, b: b.mul_(a),
        lambda a, b: torch.cat([a, b]),
        lambda a, b: torch.neg(a, out=b),
        lambda a, b: torch.where(a > 0, a, b),
        lambda a, b: a.index_select(0, b[0].long()),
        lambda a, b: b[a[0].long()],
        lambda a, b: torch._foreach_add([a], [b]),
        lambda a, b: torch.conv1d(a[None], b[None]),
    ],
)
def test_mixing_devices_raises(mix, other):
    with pytest.raises(RuntimeError, match="same device"):
        mix(torch.ones(2, 2, device="npu:0"), torch.ones(2, 2, device=other))


def test_host_scalars_and_indices_work():
    values = torch.arange(4.0).npu()
    assert_same(torch.tensor(2.0) * values, torch.tensor([0.0, 2, 4, 6]))
    assert_same(values[torch.tensor([3, 0])], torch.tensor([3.0, 0]))
    values[torch.tensor([True, False, True, False])] = torch.tensor(9.0)
    assert_same(values, torch.tensor([9.0, 1, 9, 3]))


def test_a_host_scalar_cannot_be_written():
    with pytest.raises(RuntimeError, match="same device"):
        torch.tensor(1.0).add_(torch.tensor(1.0).npu())


def test_numpy_is_refused():
    with pytest.raises(TypeError, match="npu:0 device type tensor to numpy"):
        torch.ones(2).npu().numpy()


def test_results_and_gradients_stay_on_their_card():
    leaf = torch.ones(3, device="npu:0", requires_grad=True)
    result = (leaf.to("npu:1") * 3).sum()
    result.backward()
    assert (str(result.device), str(leaf.grad.device), torch.npu.current_device()) == ("npu:1", "npu:0", 0)
    assert_same(leaf.grad, torch.full((3,), 3.0))
    assert str(torch.tril_indices(2, 2, device="npu:1").device) == "npu:1"


@pytest.mark.parametrize(
    "use",
    [
        lambda: torch.ones(1, device="npu:2"),
        lambda: torch.ones(1).to("npu:100"),
        lambda: torch.npu.set_device(256),
        lambda: torch.npu.set_device(2**64),
        lambda: torch.Generator("npu:7"),
        lambda: torch.npu.Stream(9),
        lambda: torch.npu.current_stream(-5),
        lambda: torch.npu.memory_stats(40),
        lambda: torch.accelerator.synchronize(5),
        lambda: torch.UntypedStorage(4, device="npu:3"),
    ],
)
def test_a_card_that_does_not_exist(use):
    torch.npu.init()
    with pytest.raises(RuntimeError, match="Invalid device"):
        use()
    assert torch.npu.current_device() == 0


@pytest.mark.parametrize("size", [0, 8])
@pytest.mark.parametrize("use", [torch.sum, torch.Tensor.cpu, torch.Tensor.zero_, lambda values: values + 1])
def test_a_freed_storage_raises_instead_of_crashing(use, size):
    values = torch.ones(1000).npu()
    values.untyped_storage().resize_(size)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        use(values)


@pytest.mark.parametrize(
    "convert",
    [
        lambda values: torch.quantize_per_tensor(values, 1.0, 0, torch.qint8),
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_mkldnn,
    ],
)
def test_other_kinds_of_tensor_are_refused(convert):
    with pytest.raises(RuntimeError, match="(?i)npu|CPU tensor input"):
        convert(torch.ones(2, 2).npu())
