"""The layer between two of DenseNet's blocks, normalising by the batch's own statistics."""

import torch
from torch import nn

batch_size = 128


class Model(nn.Sequential):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__(
            nn.BatchNorm2d(channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, filters, 1, bias=False),
            nn.AvgPool2d(2),
        )


def get_init_inputs() -> list[int]:
    return [32, 64]


def get_inputs() -> list[torch.Tensor]:
    return [torch.rand(batch_size, 32, 256, 256)]
