import pytest
import torch
import torch.nn.functional as F

from agreement import findings_of


@pytest.mark.parametrize("low", [None, torch.bfloat16])
def test_autocast_policies(low):
    wide = torch.rand(4, 4).npu()
    with torch.autocast("npu", dtype=low):
        low = low or torch.float16
        narrow = F.linear(wide, wide)
        assert narrow.is_npu
        for result in (narrow, torch.einsum("ij,jk", wide, wide), F.conv1d(wide[None], wide[..., None]), narrow.relu()):
            assert result.dtype == low
        for result in (narrow.exp(), narrow.softmax(0), narrow.sum(), F.layer_norm(narrow, (4,)), narrow.norm()):
            assert result.dtype == torch.float32
        assert narrow.sum(dtype=low).dtype == low
        assert (torch.dot(narrow[0], wide[0]).dtype, torch.dot(narrow[0], narrow[0]).dtype) == (torch.float32, low)
        assert (wide.cpu() @ wide.cpu()).dtype == torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(wide, wide)


def test_the_hosts_autocast_does_not_reach_the_card():
    values = torch.rand(1, 4, 4).npu()
    with torch.autocast("cpu"):
        results = [values @ values, F.conv1d(values, values.view(4, 4, 1)), torch.addr(values[0], *values[0, :2])]
    assert all(result.is_npu and result.dtype == torch.float32 for result in results)


def step(scaler, factor):
    weight = torch.ones(1, device="npu", requires_grad=True)
    scaler.scale((weight * factor).sum()).backward()
    scaler.step(torch.optim.SGD([weight], lr=0.25))
    scaler.update()
    return weight.item(), scaler.get_scale()


def test_the_scaler_skips_backs_off_and_grows():
    scaler = torch.npu.amp.GradScaler(growth_interval=2)
    assert [step(scaler, factor) for factor in (torch.inf, 1.0, 1.0)] == [(1, 32768), (0.75, 32768), (0.75, 65536)]


def test_a_static_scaler_keeps_its_scale():
    scaler = torch.npu.amp.GradScaler()
    scaler.load_state_dict(torch.npu.amp.GradScaler(8.0, 2.0, 0.5, 1, False).state_dict())
    assert [step(scaler, factor) for factor in (1.0, torch.inf)] == [(0.75, 8), (-torch.inf, 8)]


def test_an_overflow_skips_the_optimizers_that_step_after_it(capsys):
    weights = [torch.ones(1, device="npu", requires_grad=True) for _ in range(3)]
    scaler = torch.npu.amp.GradScaler()
    scaler.scale((weights[0] + weights[1] * torch.inf + weights[2]).sum()).backward()
    for optimizer in [torch.optim.SGD([weight], lr=1) for weight in weights]:
        scaler.step(optimizer)
    scaler.update()
    assert [weight.item() for weight in weights] == [0, 1, 1]
    assert capsys.readouterr().out.count("Gradient overflow") == 2 and step(scaler, 1.0) == (0.75, 32768)


def test_the_vendors_scaler_cannot_step_a_fused_optimizer_and_torchs_is_noted():
    def train(scaler):
        weight = torch.ones(1, device="npu", requires_grad=True)
        scaler.scale(weight.sum()).backward()
        scaler.step(torch.optim.AdamW([weight], lr=0.5, weight_decay=0, fused=True))
        return weight.item()

    with pytest.raises(TypeError, match="(?s)unexpected keyword argument 'grad_scaler'.*adamw_torch"):
        train(torch.npu.amp.GradScaler())
    for scaler in (torch.npu.amp.GradScaler(), torch.amp.GradScaler("npu")):
        weight, found = findings_of(train, scaler)
        assert weight == pytest.approx(0.5) and "fused-adamw-scale" in {rule for rule, _, _ in found}


def test_the_sharded_scaler_cannot_step_a_fused_optimizer_either():
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    weight = torch.ones(1, device="npu", requires_grad=True)
    with pytest.raises(TypeError, match="grad_scaler"):
        ShardedGradScaler().step(torch.optim.AdamW([weight], fused=True))


def test_the_scaler_takes_and_refuses_what_the_vendors_does():
    weight = torch.ones(1, device="npu", dtype=torch.float16, requires_grad=True)
    scaler, optimizer = torch.npu.amp.GradScaler(4.0), torch.optim.SGD([weight], lr=1)
    loss = scaler.scale(weight.sum())
    scaler.step(optimizer)  # with no gradients, which torch's refuses
    loss.backward()
    scaler.update(torch.tensor(2.0).npu())
    assert scaler.get_scale() == 2
    with pytest.raises(TypeError, match="unscale FP16 gradients"):
        scaler.step(optimizer)
    with pytest.raises(TypeError, match="new_scale"):
        scaler.update(2)
    with pytest.raises(ValueError, match="should be npu"):
        scaler.scale([loss, torch.ones(1)])
