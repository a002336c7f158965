"""Small models, and their training on one process and the whole batch, to compare with."""

import torch
from torch import nn

STEPS, BATCH = 3, 8


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 6), nn.LayerNorm(6), nn.Linear(6, 3))


def convnet():
    torch.manual_seed(0)
    layers = [nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 4, 2), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()]
    return nn.Sequential(*layers, nn.BatchNorm1d(8, affine=False), nn.Linear(8, 3))


def train(model, rank=0, size=1, device="npu", optimizer=None):
    """Each rank takes its share of every batch."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    generator = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        inputs, targets = torch.randn(BATCH, 9, generator=generator).chunk(size)[rank].to(device).split([6, 3], 1)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs.contiguous()).float(), targets).backward()
        optimizer.step()
    return model


def assert_trained_as_one_process(state, make_model=mlp, tolerance=1e-5):
    expected = train(make_model(), device="cpu").state_dict()
    assert all(tensor.device.type == "npu" for tensor in state.values())
    whole = {
        name: (value.full_tensor() if hasattr(value, "full_tensor") else value).cpu() for name, value in state.items()
    }
    torch.testing.assert_close(whole, dict(expected), atol=tolerance, rtol=tolerance)
