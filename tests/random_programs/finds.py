"""Programs that once differed from eager, as run.py shrank them."""

import torch
from program import Input, Program

FINDS = {
    "a write through windows with gaps keeps the rest": Program(
        (Input("x0", (3, 7)),), ("v0 = x0.unfold(1, 2, 3).mul_(2)",), {"x0": 2}
    ),
    "the interpreter's mean of equal values is exact": Program(
        (Input("x0", (1, 17), torch.float64),), ("v0 = x0.expand(3, -1).std(0)",), {"v0": 0}
    ),
}
