"""An ordinary CUDA training script: mixed precision, pinned memory and a checkpoint. See docs/porting.md."""

import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

assert torch.cuda.is_available(), "This script needs a GPU."
device = torch.device("cuda:0")
torch.manual_seed(0)

points = torch.randn(512, 16)
labels = (points @ torch.randn(16, 4)).argmax(dim=1)
loader = DataLoader(TensorDataset(points, labels), batch_size=64, shuffle=True, pin_memory=True)


def new_model():
    return nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4)).cuda()


model = new_model()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler("cuda")
print(f"Training on {next(model.parameters()).device} ({torch.cuda.get_device_name(device)})")

for epoch in range(5):
    total = torch.zeros((), device="cuda")
    for inputs, targets in loader:
        inputs, targets = inputs.to(device, non_blocking=True), targets.cuda()
        with torch.autocast("cuda", dtype=torch.float16):
            loss = nn.functional.cross_entropy(model(inputs), targets)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        total += loss.detach()
    print(f"epoch {epoch}: loss {total.item() / len(loader):.3f}")

with tempfile.TemporaryDirectory() as folder:
    torch.save(model.state_dict(), Path(folder, "model.pt"))
    restored = new_model()
    restored.load_state_dict(torch.load(Path(folder, "model.pt"), map_location="cuda"))

accuracy = (restored(points.cuda()).argmax(dim=1).cpu() == labels).float().mean()
print(f"accuracy {accuracy:.2f}, peak memory {torch.cuda.max_memory_allocated() // 1024} KiB")
