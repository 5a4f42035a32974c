"""Balun's share of a cold compile, at one size of graph and at ten times that.

Arguments choose the models whose names contain them. tests/c/test_scale.c has many more graphs,
without PyTorch or the C compiler.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial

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


class Function(nn.Module):
    def __init__(self, function: Callable[[torch.Tensor, int], object], count: int) -> None:
        super().__init__()
        self.function, self.count = function, count

    def forward(self, x: torch.Tensor) -> object:
        return self.function(x, self.count)


def chain(step: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[int], nn.Module]:
    def repeat(x: torch.Tensor, count: int) -> torch.Tensor:
        for _ in range(count):
            x = step(x)
        return x + 1

    return partial(Function, repeat)


def wide(join: Callable[[list[torch.Tensor]], object]) -> Callable[[int], nn.Module]:
    return partial(Function, lambda x, count: join([x.flip(1) * i for i in range(count)]))


MODELS = {
    "transformer layers": (layers(lambda: nn.TransformerEncoderLayer(64, 4, batch_first=True)), 6),
    "convolution blocks": (
        layers(lambda: nn.Sequential(nn.Conv1d(32, 32, 3, 1, 1), nn.BatchNorm1d(32), nn.ReLU())),
        20,
    ),
    "recurrent steps": (Steps, 50),
    "pointwise steps": (chain(torch.sin), 100),
    "views": (chain(lambda x: x.transpose(0, 1)), 100),
    "diamonds": (chain(lambda x: x.abs() - x.neg()), 40),
    "parts of a concat": (wide(torch.cat), 50),
    "terms of a sum": (wide(sum), 50),
    "outputs": (wide(list), 50),
}

for name, (make, few) in MODELS.items():
    if sys.argv[1:] and not any(part in name for part in sys.argv[1:]):
        continue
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
