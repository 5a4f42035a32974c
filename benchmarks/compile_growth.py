"""Balun's share of a cold compile, at one depth and at ten times that."""

import os
import tempfile
from collections.abc import Callable

import torch
from torch import nn

import balun


class Steps(nn.Module):
    def __init__(self, steps: int) -> None:
        super().__init__()
        self.cell, self.steps = nn.Linear(128, 64), steps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        state = x[:, 0]
        for step in range(self.steps):
            state = self.cell(torch.cat([x[:, step % 32], state], 1)).tanh()
        return state


def layers(make: Callable[[], nn.Module]) -> Callable[[int], nn.Module]:
    return lambda count: nn.Sequential(*[make() for _ in range(count)])


MODELS = {
    "transformer layers": (layers(lambda: nn.TransformerEncoderLayer(64, 4, batch_first=True)), 6),
    "convolution blocks": (
        layers(lambda: nn.Sequential(nn.Conv1d(32, 32, 3, 1, 1), nn.BatchNorm1d(32), nn.ReLU())),
        20,
    ),
    "recurrent steps": (Steps, 50),
}

for name, (make, few) in MODELS.items():
    for count in (few, 10 * few):
        torch.compiler.reset()
        fast = torch.compile(make(count).eval(), backend="balun", options={"strict": True})
        with (
            tempfile.TemporaryDirectory() as os.environ["BALUN_CACHE_DIR"],
            torch.no_grad(),
            balun.record() as recording,
        ):
            fast(torch.randn(4, 32, 64))
        print(f"{count} {name}: {recording.compile_seconds:.2f} s")
