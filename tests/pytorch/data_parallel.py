"""Two processes on gloo, which meet through a file in the folder given and talk over loopback.

Each checks its own result against a single process that has the whole batch.
"""

import copy
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.multiprocessing
from torch import nn

import balun
import balun.backend  # Before the fork, so that only one process pays for the imports.

PROCESSES = 2


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 520), nn.Linear(520, 520), nn.Linear(520, 4))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x


def train(model, x, y):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(3):
        optimiser.zero_grad()
        (model(x) - y).square().mean().backward()
        optimiser.step()


def total(x):
    summed = collectives.all_reduce(x * 2, "sum", dist.group.WORLD)
    return collectives.all_gather_tensor(summed + 1, 0, dist.group.WORLD).relu()


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=PROCESSES)
    torch.manual_seed(0)
    model = Network()
    x, y, alone = torch.randn(PROCESSES, 6, 8), torch.randn(PROCESSES, 6, 4), copy.deepcopy(model)
    options = {"strict": True, "reference": True}

    # With several buckets Dynamo cuts the graph, so that communication can overlap it.
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    with balun.record() as recording:
        train(torch.compile(parallel, backend="balun", options=options), x[rank], y[rank])
    train(alone, x, y)
    assert len(recording.segments) > 2
    torch.testing.assert_close(model.state_dict(), alone.state_dict())

    with balun.record() as recording:
        got = torch.compile(total, backend="balun", options=options, fullgraph=True)(x[rank])
    assert len(recording.segments) == 3
    torch.testing.assert_close(got, (2 * x.sum(0) + 1).relu().repeat(PROCESSES, 1))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, (sys.argv[1],), PROCESSES, start_method="fork")
