"""A square float32 product, as a problem for `balun bench`."""

import torch


class Model(torch.nn.Module):
    def forward(self, a, b):
        return a @ b


def get_init_inputs():
    return []


def get_inputs():
    return [torch.rand(4096, 4096), torch.rand(4096, 4096)]
