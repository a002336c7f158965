import struct

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from helpers import assert_same

DRAWS = [
    lambda: torch.randn(64, device="npu"),
    lambda: torch.randperm(64, device="npu"),
    lambda: torch.ones(64).npu().multinomial(32),
    lambda: F.dropout(torch.ones(64).npu()),
    lambda: F.scaled_dot_product_attention(*[torch.eye(8).npu()[None, None]] * 3, dropout_p=0.5),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_draws_repeat_under_a_seed_and_leave_the_host_alone(draw):
    host_state = torch.get_rng_state()
    torch.npu.manual_seed(5)
    first, second = draw(), draw()
    torch.npu.manual_seed(5)
    assert_same(draw(), first.cpu())
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), host_state)


def test_values_have_their_distribution_across_calls():
    values = torch.cat([torch.randn(1, device="npu") for _ in range(4000)])
    assert values.is_npu and abs(values.mean()) < 0.06 and abs(values.std() - 1) < 0.06


def test_all_64_bits_of_the_seed_count():
    draws = [torch.rand(4, device="npu", generator=torch.Generator("npu").manual_seed(s)) for s in (1, 1 + 2**40)]
    assert not torch.equal(*draws)


def test_each_card_has_its_own_state():
    torch.npu.manual_seed_all(3)
    first = torch.rand(4, device="npu:0")
    assert struct.unpack("=QQ", bytes(torch.npu.get_rng_state(1).tolist())) == (3, 0)
    assert_same(torch.rand(4, device="npu:1"), first.cpu())


def test_state_is_a_seed_and_an_offset():
    def state(*words):
        return torch.tensor(list(struct.pack(f"={len(words)}Q", *words)), dtype=torch.uint8)

    torch.npu.set_rng_state(state(7, 12))
    assert (torch.npu.initial_seed(), torch.npu._get_rng_state_offset()) == (7, 12)
    torch.npu.set_rng_state(state(9))
    assert torch.equal(torch.npu.get_rng_state(), state(9, 0))
    with pytest.raises(RuntimeError, match="RNG state is wrong size"):
        torch.npu.set_rng_state(torch.get_rng_state())
    with pytest.raises(RuntimeError, match="multiple of 4"):
        torch.npu.set_rng_state(state(1, 6))
    assert torch.npu.initial_seed() == 9


def test_a_generator_has_to_be_the_devices():
    with pytest.raises(RuntimeError, match="Expected a 'npu' device type for generator"):
        torch.rand(2, device="npu", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="same device"):
        torch.rand(2, generator=torch.Generator("npu"))


@pytest.mark.parametrize("reentrant", [True, False])
def test_dropout_under_activation_checkpointing(reentrant):
    def gradient(call):
        torch.manual_seed(1)
        inputs = torch.randn(256).npu().requires_grad_()
        call(lambda values: F.dropout(values).square(), inputs).sum().backward()
        return inputs.grad

    plain = gradient(lambda function, inputs: function(inputs))
    assert_same(gradient(lambda *args: checkpoint(*args, use_reentrant=reentrant)), plain.cpu(), rtol=0, atol=0)


def test_a_host_fallback_draws_from_the_hosts_generator():
    rates = torch.full((64,), 5.0)
    seeded = [torch.Generator().manual_seed(1) for _ in range(2)]
    assert torch.equal(torch.poisson(rates.npu(), seeded[0]).cpu(), torch.poisson(rates, seeded[1]))
    before = torch.npu.get_rng_state(), torch.get_rng_state()
    assert torch.poisson(rates.npu()).is_npu
    assert torch.equal(before[0], torch.npu.get_rng_state()) and not torch.equal(before[1], torch.get_rng_state())
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type for generator"):
        torch.poisson(rates.npu(), torch.Generator("npu"))
