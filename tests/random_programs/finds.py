"""Programs that once differed from eager, as run.py shrank them."""

import torch
from program import Input, Program

FINDS = {
    "a write through windows with gaps keeps the rest": Program(
        (Input("x0", (3, 7)),), ("v0 = x0.unfold(1, 2, 3).mul_(2)",), {"x0": 2}
    ),
    "roll keeps an image channels-last": Program(
        (Input("x0", (3, 3, 12, 27), layout="channels last"),), ("v0 = x0.roll(2, 3)",), {"v0": 2}
    ),
    "index_fill keeps the order of overlapping axes": Program(
        (Input("x0", (9, 9, 28)), Input("w1", (3,), torch.int64, range(3))),
        ("v0 = x0.unfold(0, 3, 1).index_fill(3, w1, 3)",),
        {"v0": 2},
    ),
    "logsigmoid and max_pool1d are contiguous": Program(
        (Input("x0", (2, 14, 8), layout="transposed"),),
        ("v0 = F.logsigmoid(x0)", "v1 = F.max_pool1d(x0, 2, 3)"),
        {"v0": 0, "v1": 1},
    ),
    "batch norm's layout ignores an axis of size 1": Program(
        (Input("x0", (1, 32, 6, 9)), Input("w1", (9,), values="positive")),
        ("v0 = F.batch_norm(x0.permute(1, 3, 0, 2), w1, w1)",),
        {"v0": 0},
    ),
    "the norm of one huge element does not overflow": Program(
        (Input("x0", (3, 1), specials=("-1e30",)),), ("v0 = F.normalize(x0)",), {"v0": 0}
    ),
    "the gradient of an output whose windows overlap": Program(
        (Input("x0", (9, 17)),), ("v0 = x0.sigmoid().unfold(1, 3, 1)",), {"v0": 0}, gradients=True
    ),
    "a deep convolution's sums are as accurate as eager's": Program(
        (Input("x2", (2, 64, 11, 11)), Input("w3", (17, 64, 3, 3), values="offset")),
        ("v0 = F.conv2d(x2, w3, padding=1)",),
        {"v0": 0},
        seed=1380,
    ),
    "the interpreter's mean of equal values is exact": Program(
        (Input("x0", (1, 17), torch.float64),), ("v0 = x0.expand(3, -1).std(0)",), {"v0": 0}
    ),
}
