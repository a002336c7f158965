import copy
import math
import pickle

import pytest
import torch
from torch import optim

from helpers import assert_same
from torch_npu import optim as fused
from torch_npu.utils import get_part_combined_tensor, is_combined_tensor_valid, npu_combine_tensors

ADAM = {"lr": 0.1, "betas": (0.8, 0.5), "weight_decay": 0.2}
RMSPROP = {"lr": 0.1, "alpha": 0.8, "eps": 0.1, "weight_decay": 0.2}
TORCHS_OWN = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.5, "dampening": 0.3, "weight_decay": 0.2}),
    ("SGD", {"lr": 0.1, "momentum": 0.5, "nesterov": True}),
    ("Adadelta", {"rho": 0.5, "eps": 0.1, "weight_decay": 0.2}),
    *((name, ADAM | {"amsgrad": flag}) for name in ("Adam", "AdamW") for flag in (False, True)),
    ("RMSprop", RMSPROP),
    ("RMSprop", RMSPROP | {"momentum": 0.5, "centered": True}),
]


def train(kind, options, weight, grads):
    """Through a state dict and a pickle at each step."""
    optimizer = kind([weight.requires_grad_()], **options)
    for grad in grads:
        (weight,) = optimizer.param_groups[0]["params"]
        weight.grad = grad.to(weight, copy=True)
        optimizer.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        optimizer = pickle.loads(pickle.dumps(optimizer))
    return weight.detach(), optimizer.state_dict()["state"].get(0, {})


@pytest.mark.parametrize(("name", "options"), TORCHS_OWN, ids=str)
def test_it_is_torchs_own(name, options):
    weight, *grads = torch.randn(5, 3, 4)
    found, state = train(getattr(fused, f"NpuFused{name}"), options, weight.npu(), grads)
    expected, expected_state = train(getattr(optim, name), options, weight, grads)
    assert_same(found, expected)
    assert state.keys() == expected_state.keys()


def moments(grads, first=0.8, second=0.5, start=0):
    """As sums over the past."""
    mean = sum((1 - first) * first**age * grad for age, grad in enumerate(reversed(grads)))
    square = sum((1 - second) * second**age * grad**2 for age, grad in enumerate(reversed(grads)))
    return mean, square + start * second ** len(grads)


def lamb(weight, grads, adam=False, use_global_grad_norm=False, **_):
    mean, square = moments([grad / max(1, grad.norm() * use_global_grad_norm) for grad in grads])
    step = mean / (square.sqrt() + 1e-6) + 0.2 * weight
    return weight - 0.1 * step * (1 if adam else min(weight.norm(), 10) / step.norm())


def bert_adam(weight, grads, schedule="warmup_linear", warmup=-1, t_total=-1, **_):
    mean, square = moments([grad / max(1, grad.norm()) for grad in grads])
    x = (len(grads) - 1) / t_total
    shares = {"linear": (x - 1) / (warmup - 1), "poly": (1 - x) ** 0.5, "cosine": 0.5 + math.cos(math.pi * x) / 2}
    share = 1 if t_total < 0 else x / warmup if x < warmup else shares.get(schedule.removeprefix("warmup_"), 1)
    return weight - 0.1 * share * (mean / (square.sqrt() + 1e-6) + 0.01 * weight)


def adamp(weight, grads, delta=0.1, nesterov=False, **_):
    (mean, square), count, decay = moments(grads), len(grads), 0.2
    step = (0.8 * mean + 0.2 * grads[-1] if nesterov else mean) / (square / (1 - 0.5**count)).sqrt()
    for shape in (weight.shape, (1, -1)):
        rows = weight.view(shape)
        if torch.cosine_similarity(rows, grads[-1].view(shape)).abs().max() < delta / rows.shape[1] ** 0.5:
            along = [row * (row @ own) / (row @ row) for row, own in zip(rows, step.view(shape), strict=True)]
            step, decay = step - torch.stack(along).view(step.shape), decay * 0.1
            break
    return weight * (1 - 0.1 * decay) - 0.1 / (1 - 0.8**count) * step


def rmsprop_tf(weight, grads, centered=False, momentum=0, weight_decay=0, **_):
    steps = []
    for count in range(1, len(grads) + 1):
        mean, square = moments(grads[:count], 0.9, 0.9, start=1)
        steps.append(grads[count - 1] / (square - centered * mean**2 + 0.1).sqrt())
    return weight * (1 - weight_decay) - 0.01 * sum(momentum**age * step for age, step in enumerate(reversed(steps)))


BERT = {"lr": 0.1, "b1": 0.8, "b2": 0.5}
PUBLISHED = [
    *(("Lamb", lamb, ADAM | extra) for extra in ({}, {"adam": True}, {"use_global_grad_norm": True})),
    ("BertAdam", bert_adam, BERT),
    *(
        ("BertAdam", bert_adam, BERT | {"warmup": 0.3, "t_total": 5, "schedule": f"warmup_{kind}"})
        for kind in ("linear", "constant", "poly", "cosine")
    ),
    *(("AdamP", adamp, ADAM | extra) for extra in ({"delta": 0}, {"delta": 1}, {"delta": 9, "nesterov": True})),
    ("RMSpropTF", rmsprop_tf, {"eps": 0.1, "weight_decay": 0.1, "decoupled_decay": True}),
    *(
        ("RMSpropTF", rmsprop_tf, {"eps": 0.1, "centered": True, "momentum": 0.5, "lr_in_momentum": flag})
        for flag in (False, True)
    ),
]


@pytest.mark.parametrize(
    ("name", "formula", "options"), PUBLISHED, ids=lambda value: getattr(value, "__name__", str(value))
)
def test_it_is_the_published_update(name, formula, options):
    weight, *grads = torch.randn(5, 3, 4) * 4
    found = train(getattr(fused, f"NpuFused{name}"), options, weight.npu(), grads)[0]
    for count in range(1, 5):
        weight = formula(weight.double(), [grad.double() for grad in grads[:count]], **options)
    assert_same(found, weight.float())


@pytest.mark.parametrize("name", fused.__all__)
def test_a_pickle_names_the_vendors_module(name):
    saved = pickle.dumps(getattr(fused, name))
    assert b"torch_npu.optim.npu_fused_" in saved and b"drynpu" not in saved


def test_clipping_and_the_combined_tensors():
    plain = torch.nn.Linear(4, 3)
    model, x = copy.deepcopy(plain).npu(), torch.randn(5, 4)
    optimizer = fused.NpuFusedSGD(model.parameters(), lr=0.5)
    assert optimizer.get_combined_grads() == [None, None]
    plain(x).square().sum().backward(), model(x.npu()).square().sum().backward()
    assert_same(optimizer.clip_grad_norm_fused_(5), torch.nn.utils.clip_grad_norm_(plain.parameters(), 5))
    (weights, no_halves), grads = optimizer.get_combined_params(), optimizer.get_combined_grads()[0]
    grads.mul_(2), optimizer.step()
    assert_same(weights, torch.cat([(each - each.grad).flatten() for each in plain.parameters()]).detach())
    assert no_halves is None and optimizer.get_combined_grads()[0] is grads


def test_combining_tensors():
    parts = [torch.ones(2, 2).npu(), torch.arange(3.0).npu()]
    combined = npu_combine_tensors(parts)
    assert is_combined_tensor_valid(combined, parts) and not is_combined_tensor_valid(combined, [parts[0].clone()])
    get_part_combined_tensor(combined, 3, 2).fill_(7)
    assert_same(combined, torch.tensor([1.0, 1, 1, 7, 7, 1, 2]))
    assert_same(parts[1], torch.tensor([7.0, 1, 2]))
    for bad, words in ((parts[0].t(), "contiguous"), (parts[0].half(), "same dtype"), (torch.ones(1), "on NPU")):
        with pytest.raises(RuntimeError, match=words):
            npu_combine_tensors([parts[1], bad])


def test_what_the_card_refuses():
    weight = torch.ones(2, dtype=torch.bfloat16, device="npu", requires_grad=True)
    weight.sum().backward()
    with pytest.raises(TypeError, match="either float32 or float16"):
        fused.NpuFusedAdamW([weight]).step()
    with pytest.raises(ValueError, match="set_to_none is not supported"):
        fused.NpuFusedAdamW([weight]).zero_grad(set_to_none=True)
    with pytest.raises(ValueError, match="Invalid beta parameter at index 1"):
        fused.NpuFusedAdamW([weight], betas=(0.9, 1))
    with pytest.raises(ValueError, match="required optimization parameter lr"):
        fused.NpuFusedSGD([weight])
    with pytest.raises(ValueError, match="Invalid schedule parameter"):
        fused.NpuFusedBertAdam([weight], 0.1, schedule="linear")
