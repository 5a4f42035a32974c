"""A matrix product with a short inner dimension, so that writing the result is much of the work."""

import torch
from torch import nn

batch_size = 32768


class Model(nn.Module):
    def forward(self, tall: torch.Tensor, wide: torch.Tensor) -> torch.Tensor:
        return tall @ wide


def get_init_inputs() -> list[int]:
    return []


def get_inputs() -> list[torch.Tensor]:
    return [torch.rand(batch_size, 32), torch.rand(32, 32768)]
