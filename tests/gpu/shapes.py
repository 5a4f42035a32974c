"""Programs that reach every CUDA variant at full size, and the tile choices to try on each."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from balun.tools.problems import find_problems

PORTABLE = "portable"  # Stands for BALUN_CUDA_TIER=sm_80 among the values of BALUN_CUDA_TUNE.
THIN = "thin_threads=128,thin_resident=4 thin_resident=3"
SCAN = "team_depth=20,scan_resident=2 team_depth=32 team_depth=48"
COLUMNS = "team_depth=8 team_depth=16 team=8 team=32"
PATCHES = " ".join(
    f"contract_forms=4,patch_filters={filters},patch_fragments={fragments}"
    for filters, fragments in ((128, 1), (64, 1), (64, 2))
)
CONVOLVE = "convolve_band=1 convolve_band=6 contract_forms=4"
REDUCE = "team_depth=2 team_depth=8 reduce_blocks=8 reduce_blocks=128"
IN_REGISTERS = "pass_depth=2 pass_depth=8 pass_threads=128 pass_threads=512 pass_resident=3"
IN_SHARED = "pass_slice=16384 pass_slice=32768 pass_slice=110000 pass_slice=220000 pass_threads=512"
TILES = " ".join(f"mma_tile={tile}" for tile in range(1, 6))
CLUSTERS = " ".join(
    f"loop_cluster={cluster},loop_owned={owned},loop_threads={threads}"
    for cluster, threads in ((2, 256), (4, 128), (4, 256), (8, 128), (8, 256))
    for owned in (2, 4)
)


def compiled_with(dynamic=False, **options):
    options = {"strict": True, **options}
    return lambda model, _: torch.compile(model, backend="balun", dynamic=dynamic, options=options)


FOR_FIXED_SIZES = compiled_with()


@dataclass
class Shape:
    build: Callable[[], tuple[Callable, list[torch.Tensor]]]
    choices: str = ""  # Values of BALUN_CUDA_TUNE, separated by spaces.
    tf32: bool = True  # PyTorch's switch for convolutions and recurrent layers.
    contender: Callable = FOR_FIXED_SIZES  # From the model and its inputs to what is judged.
    outputs_only: bool = False  # Whether the contender's strides are its own affair.


def workload(name, choices="", **more):
    def build():
        problem = find_problems([name])[0].load()
        return problem.Model(*problem.get_init_inputs()), problem.get_inputs()

    return Shape(build, choices, **more)


def program(function, *shapes, choices=""):
    return Shape(lambda: (function, [torch.rand(shape) for shape in shapes]), choices)


def layers(make, *shapes, choices=""):
    return Shape(lambda: (make(), [torch.rand(shape) for shape in shapes]), choices)


def convolution(shape, filters, size, *after, choices=PATCHES, **options):
    def make():
        kind = getattr(nn, f"Conv{len(shape) - 2}d")
        return nn.Sequential(kind(shape[1], filters, size, **options), *after)

    return layers(make, shape, choices=choices)


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.project = nn.Linear(cell.input_size, len(cell.bias_ih))
        self.recur = nn.Linear(cell.hidden_size, len(cell.bias_hh))
        self.step = self.lstm if isinstance(cell, nn.LSTMCell) else self.gru

    def lstm(self, x, h, c):
        write, keep, value, read = (self.project(x) + self.recur(h)).chunk(4, 1)
        c = keep.sigmoid() * c + write.sigmoid() * value.tanh()
        return read.sigmoid() * c.tanh(), c

    def gru(self, x, h, c):
        (xr, xz, xn), (hr, hz, hn) = self.project(x).chunk(3, 1), self.recur(h).chunk(3, 1)
        keep = (xz + hz).sigmoid()
        return (1 - keep) * (xn + (xr + hr).sigmoid() * hn).tanh() + keep * h, c

    def forward(self, xs, h):
        c, states = h * 0.5, []
        for x in xs:
            h, c = self.step(x, h, c)
            states.append(h)
        return torch.stack(states)


def transition(channels, filters):
    convolve = nn.Conv2d(channels, filters, 1, bias=False)
    return nn.Sequential(nn.BatchNorm2d(channels), nn.SiLU(), convolve, nn.AvgPool2d(2)).eval()


def alternating(x):
    for step in range(12):
        x = (x * (step + 1)).softmax(step % 2)
    return x


SHAPES = {
    "conv2d-mish-mish": workload(
        "conv2d-mish-mish",
        f"{PORTABLE} {CONVOLVE}",
    ),
    "conv2d-mish-mish, no TF32": workload("conv2d-mish-mish", tf32=False),
    "densenet121-transition": workload("densenet121-transition", f"{THIN} {REDUCE} thin_strips=4"),
    "cumsum-reverse": workload("cumsum-reverse", SCAN),
    "vanilla-rnn-hidden": workload(
        "vanilla-rnn-hidden",
        f"{PORTABLE} {CLUSTERS} mma_splits=1 mma_splits=4 mma_tile=1,mma_splits=4 "
        "mma_tile=2,mma_splits=4 mma_tile=5,mma_splits=2",
    ),
    "tall-skinny-matmul": workload(
        "tall-skinny-matmul",
        f"{THIN} thin_rows=40 thin_rows=56 thin_rows=64 thin_rows=32",
    ),
    "matmul 1024": program(
        torch.mm, (1024, 1024), (1024, 1024), choices=f"{TILES} contract_forms=2"
    ),
    "matmul 2048": program(torch.mm, (2048, 2048), (2048, 2048), choices="contract_forms=4"),
    "matmul 4096": program(
        torch.mm, (4096, 4096), (4096, 4096), choices=f"{PORTABLE} wgmma_band=8 wgmma_band=32"
    ),
    "matmul, long k": program(
        torch.mm, (256, 1 << 19), (1 << 19, 256), choices="mma_stagger=1000000 mma_tile=2"
    ),
    "matmul 8192": program(torch.mm, (8192, 8192), (8192, 8192)),
    "matmul odd, transposed, GELU": program(
        lambda a, b: F.gelu((a - 0.5).t() @ b.t()), (5003, 4099), (4501, 5003)
    ),
    "matmul k=48, odd": program(lambda a, b: (a @ b.t()).relu(), (20001, 48), (15004, 48)),
    "linear, batch 16": layers(
        lambda: nn.Linear(8192, 8192), (16, 8192), choices="contract_forms=2"
    ),
    "conv padded, ReLU": convolution(
        (128, 64, 56, 56), 64, 3, nn.ReLU(), padding=1, choices=CONVOLVE
    ),
    "conv 128 channels, SiLU": convolution(
        (32, 128, 95, 101), 128, 3, nn.SiLU(), padding=1, choices=CONVOLVE
    ),
    "conv 256 channels": convolution((64, 256, 28, 28), 256, 3, nn.ReLU(), padding=1),
    "conv 5x5, stride 2": convolution((32, 32, 128, 128), 96, 5, nn.GELU(), stride=2),
    "conv 8 channels": convolution((128, 8, 128, 128), 64, 3, nn.Hardswish()),
    "conv 3 channels, 7x7": convolution((128, 3, 224, 224), 64, 7, stride=2, padding=3),
    "conv 5x7": convolution((8, 64, 256, 256), 128, (5, 7)),
    "conv 1x1": convolution((64, 256, 56, 56), 128, 1, nn.ReLU()),
    "conv 1-D": convolution((32, 64, 32768), 128, 3),
    "conv 3-D": convolution((16, 32, 32, 64, 64), 64, 3, nn.Mish()),
    "conv 3-D, 3 channels": convolution((128, 3, 16, 64, 64), 16, 3, nn.Tanh()),
    "conv odd width": convolution((32, 16, 255, 255), 64, 3, nn.ReLU()),
    "conv transposed": layers(
        lambda: nn.Sequential(nn.ConvTranspose2d(64, 64, 4, 2, 1), nn.Tanh()),
        (16, 64, 128, 128),
        choices=PATCHES,
    ),
    "conv transposed 3-D": layers(
        lambda: nn.ConvTranspose3d(32, 64, 3, 2, 1, 1), (16, 32, 16, 32, 32), choices=PATCHES
    ),
    "conv transposed, dilated": layers(
        lambda: nn.ConvTranspose2d(32, 64, 3, 5, 1, dilation=2), (16, 32, 64, 128), choices=PATCHES
    ),
    "conv transposed 1-D, dilated": layers(
        lambda: nn.ConvTranspose1d(32, 64, 3, 2, 1, dilation=2), (16, 32, 131072)
    ),
    "conv depthwise": convolution(
        (16, 64, 256, 256), 64, 3, groups=64, choices="stencil_rows=4 stencil_rows=16"
    ),
    "linear, batch 128": layers(lambda: nn.Linear(16384, 16384), (128, 16384), choices=PATCHES),
    "max pool": layers(lambda: nn.MaxPool2d(3, 2, 1), (64, 64, 224, 224)),
    "transpose": program(lambda x: x.t().contiguous(), (16384, 16384), choices="map_items=2"),
    "transition, eval": layers(lambda: transition(48, 96), (64, 48, 200, 200)),
    "LSTM": layers(lambda: Recurrent(nn.LSTMCell(128, 256)), (40, 16, 128), (16, 256)),
    "GRU": layers(lambda: Recurrent(nn.GRUCell(100, 150)), (30, 5, 100), (5, 150)),
    "scan, short rows": program(lambda x: x.cumsum(1), (1 << 21, 128), choices="team_depth=2"),
    "scan, odd rows": program(lambda x: x.cumsum(1), (1 << 18, 1001), choices="team_depth=16"),
    "scan, long rows": program(lambda x: x.cumsum(1), (4, 1 << 26), choices=SCAN),
    "scan, columns": program(lambda x: x.cumsum(0), (16384, 16384), choices=COLUMNS),
    "scan, few columns": program(lambda x: x.cumsum(0), (1 << 18, 1024), choices=COLUMNS),
    "scan, middle axis": program(lambda x: x.cumsum(1), (256, 64, 16384)),
    "sum, short rows": program(lambda x: x.sum(1), (1 << 21, 128), choices="team_depth=8"),
    "sum, odd rows": program(lambda x: x.sum(1), (1 << 18, 1001), choices="team_depth=16"),
    "sum, long rows": program(lambda x: x.sum(1), (4, 1 << 26), choices=REDUCE),
    "sum, columns": program(lambda x: x.sum(0), (16384, 16384), choices=COLUMNS),
    "variance, few columns": program(
        lambda x: x.var(0),
        (1 << 22, 64),
        choices="team_depth=8 reduce_blocks=3 reduce_blocks=2,team_depth=8",
    ),
    "argmax, rows": program(lambda x: x.argmax(1), (16384, 16384)),
    "softmax, short rows": program(lambda x: x.softmax(1), (1 << 21, 128), choices=IN_REGISTERS),
    "softmax, odd rows": program(lambda x: x.softmax(1), (1 << 18, 1001), choices=IN_REGISTERS),
    "softmax 8192": program(lambda x: x.softmax(1), (1 << 15, 8192), choices=IN_REGISTERS),
    "softmax 32768": program(lambda x: x.softmax(1), (8192, 32768), choices=IN_SHARED),
    "softmax 393216": program(lambda x: x.softmax(1), (1024, 393216), choices=PORTABLE),
    "softmax, few rows": program(lambda x: x.softmax(1), (4, 1 << 26), choices=REDUCE),
    "softmax, 16 channels": program(
        lambda x: x.softmax(1), (128, 16, 32, 64, 64), choices=IN_REGISTERS
    ),
    "log-softmax, columns": program(
        lambda x: x.log_softmax(0),
        (4096, 65536),
        choices=f"{IN_SHARED} pass_columns=16 pass_columns=64",
    ),
    "logsumexp": program(lambda x: x.logsumexp(1), (16384, 16384), choices=REDUCE),
    "layer norm": layers(lambda: nn.LayerNorm(4096), (1 << 16, 4096), choices=IN_REGISTERS),
    "group norm": layers(lambda: nn.GroupNorm(8, 64), (256, 64, 126, 126), choices=IN_SHARED),
    "instance norm": layers(lambda: nn.InstanceNorm2d(64), (16, 64, 512, 512), choices=IN_SHARED),
    "L2 norm, channels": program(F.normalize, (16, 64, 512, 512), choices=IN_REGISTERS),
    "L1 norm, odd rows": program(lambda x: F.normalize(x, 1), (4096, 65535), choices=IN_SHARED),
    "pointwise": program(lambda x: x * 2, (1 << 28,), choices="map_items=1 map_items=4"),
    "many small kernels": program(alternating, (64, 64)),
}
