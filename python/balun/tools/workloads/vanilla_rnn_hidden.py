"""An Elman network stepped by a Python loop, with a read-out at every step."""

import torch
from torch import nn

batch_size = 8


class Model(nn.Module):
    def __init__(self, features: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.cell = nn.Linear(features + hidden, hidden)
        self.readout = nn.Linear(hidden, outputs)

    def forward(self, sequence: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        readings = []
        for step in range(len(sequence)):
            state = torch.tanh(self.cell(torch.cat((sequence[step], state), dim=1)))
            readings.append(self.readout(state))
        return torch.stack(readings)


def get_init_inputs() -> list[int]:
    return [1024, 256, 128]


def get_inputs() -> list[torch.Tensor]:
    return [torch.rand(256, batch_size, 1024), torch.rand(batch_size, 256)]
