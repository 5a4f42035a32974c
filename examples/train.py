"""Train a small convolutional network, with its forward pass, gradients and optimiser compiled.

The data is made up on the spot: each class is one fixed picture under noise.
"""

import torch
import torch.nn.functional as F
from torch import nn

CLASSES, BATCH, STEPS = 10, 64, 60

torch.manual_seed(0)
pictures = torch.randn(CLASSES, 3, 32, 32)
model = nn.Sequential(
    nn.Conv2d(3, 16, 3, padding=1),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Conv2d(16, 32, 3, stride=2, padding=1),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(32 * 8 * 8, CLASSES),
)
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)


@torch.compile(backend="balun", options={"strict": True})
def loss_of(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(images), labels)


@torch.compile(backend="balun", options={"strict": True})
def update() -> None:
    optimiser.step()


for step in range(STEPS + 1):
    labels = torch.randint(CLASSES, (BATCH,))
    loss = loss_of(pictures[labels] + 4 * torch.randn(BATCH, 3, 32, 32), labels)
    optimiser.zero_grad()
    loss.backward()
    update()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
