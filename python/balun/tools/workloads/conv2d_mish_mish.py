"""A 3x3 convolution followed by Mish, twice."""

import torch
from torch import nn

batch_size = 64


class Model(nn.Sequential):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__(nn.Conv2d(channels, filters, 3), nn.Mish(), nn.Mish())


def get_init_inputs() -> list[int]:
    return [64, 128]


def get_inputs() -> list[torch.Tensor]:
    return [torch.rand(batch_size, 64, 256, 256)]
