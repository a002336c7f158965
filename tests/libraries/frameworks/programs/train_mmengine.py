"""Prints the losses of mmengine's Runner for each optimizer: train_mmengine.py OPTIMIZER[+amp]..."""

import json
import sys

import torch
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import nn


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4))
        self.losses = []

    def forward(self, image, label, mode):
        loss = nn.functional.cross_entropy(self.layers(image), label)
        self.losses.append(loss.item())
        return {"loss": loss}


def train(name):
    name, _, amp = name.partition("+")
    torch.manual_seed(0)
    model, data = Model(), [{"image": torch.randn(3, 8, 8), "label": torch.tensor(n % 4)} for n in range(8)]
    options = {"momentum": 0.9} if "SGD" in name else {}
    optimizer = {"type": name, "lr": 1.0 if "Adadelta" in name else 0.002, "weight_decay": 0.01, **options}
    wrapper = {"type": "AmpOptimWrapper", "loss_scale": 128.0} if amp else {"type": "OptimWrapper"}
    runner = Runner(
        model,
        work_dir="work",
        train_dataloader=torch.utils.data.DataLoader(data, batch_size=8),
        optim_wrapper={**wrapper, "optimizer": optimizer},
        train_cfg={"by_epoch": True, "max_epochs": 6},
        log_level="WARNING",
    )
    runner.train()
    assert type(runner.optim_wrapper.optimizer).__name__ == name
    return model.losses


print(json.dumps({name: train(name) for name in sys.argv[1:]}))
