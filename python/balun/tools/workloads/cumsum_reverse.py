"""The suffix sums of each row."""

import torch
from torch import nn

batch_size = 32768


class Model(nn.Module):
    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.flip(1).cumsum(1).flip(1)


def get_init_inputs() -> list[int]:
    return []


def get_inputs() -> list[torch.Tensor]:
    return [torch.rand(batch_size, 32768)]
