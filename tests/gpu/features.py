"""More rows for sweep.py: half precision, and the ways in which whole models are used."""

import tempfile
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from shapes import FOR_FIXED_SIZES, Shape, compiled_with, convolution, layers, program
from torch import nn

import balun

# The wgmma forms come last: a fault in one of them ends its shape's process.
PRODUCTS = (
    "contract_forms=2 mma_tile=1 mma_tile=2 mma_tile=4 half_stages=2 half_band=8 "
    "half_wgmma=1 half_wgmma=1,mma_tile=9 half_wgmma=1,mma_tile=10,half_stages=3"
)
CONVOLUTIONS = "contract_forms=2 contract_forms=4 half_wgmma=1 half_wgmma=1,contract_forms=4"


class Autocast(nn.Sequential):
    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return super().forward(x)


def in_type(dtype, shape, layout=torch.preserve_format):
    def build():
        model, inputs = shape.build()
        if isinstance(model, nn.Module):
            model = model.to(dtype, memory_format=layout)
        return model, [(x - 0.5).to(dtype, memory_format=layout) for x in inputs]

    return replace(shape, build=build)


bfloat16, float16 = partial(in_type, torch.bfloat16), partial(in_type, torch.float16)


def matmul(m, n, k, function=torch.mm, a_transposed=False, b_transposed=False):
    a, b = (k, m) if a_transposed else (m, k), (n, k) if b_transposed else (k, n)
    return program(function, a, b, choices=PRODUCTS)


def perceptron(kind=nn.Sequential):
    return kind(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024))


def encoder():
    layer = nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()


def network():
    stages = []
    for channels, filters in (3, 64), (64, 128), (128, 256):
        stages += [nn.Conv2d(channels, filters, 3, 2, 1, bias=False), nn.BatchNorm2d(filters)]
        stages += [nn.SiLU(), nn.Conv2d(filters, filters, 3, padding=1), nn.SiLU()]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 100))


def attention(*shape, **options):
    return program(partial(F.scaled_dot_product_attention, **options), shape, shape, shape)


WIDE_CONVOLUTION = convolution(
    (64, 256, 28, 28), 256, 3, nn.ReLU(), padding=1, choices=CONVOLUTIONS
)

HALF = {
    "bf16 matmul 4096": bfloat16(matmul(4096, 4096, 4096)),
    "bf16 matmul 1024": bfloat16(matmul(1024, 1024, 1024)),
    "f16 linear, GELU": float16(
        matmul(16384, 3072, 768, lambda x, w: F.gelu(x @ w.t()), b_transposed=True)
    ),
    "bf16 weight gradient": bfloat16(
        matmul(768, 3072, 16384, lambda x, y: x.t() @ y, a_transposed=True)
    ),
    "f16 matmul, odd": float16(matmul(4099, 4501, 5003)),
    "bf16 matmul k=32": bfloat16(matmul(16384, 16384, 32)),
    "bf16 linear, batch 16": bfloat16(layers(lambda: nn.Linear(8192, 8192), (16, 8192))),
    "bf16 linear, batch 1": bfloat16(layers(lambda: nn.Linear(8192, 8192), (1, 8192))),
    "autocast perceptron": layers(lambda: perceptron(Autocast), (8192, 1024), choices=PRODUCTS),
    "f16 conv": float16(WIDE_CONVOLUTION),
    "bf16 conv, channels last": bfloat16(WIDE_CONVOLUTION, torch.channels_last),
    "f16 conv 1x1": float16(convolution((64, 256, 56, 56), 128, 1, choices=CONVOLUTIONS)),
    "bf16 network": bfloat16(layers(lambda: network().eval(), (64, 3, 224, 224))),
    "bf16 pointwise": bfloat16(program(F.silu, (1 << 29,), choices="map_items=1 map_items=2")),
    "bf16 layer norm": bfloat16(
        layers(lambda: nn.LayerNorm(4096), (1 << 16, 4096), choices="pass_depth=8")
    ),
}


class Gradients(nn.Module):
    """The forward and backward passes of a training step."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def loss(self, weights, x):
        y = torch.func.functional_call(self.model, weights, x)
        return (y[0] if isinstance(y, tuple) else y).float().square().mean()

    @torch.enable_grad()
    def forward(self, x, loss=None):
        weights = {name: w.detach().requires_grad_() for name, w in self.model.named_parameters()}
        return torch.autograd.grad((loss or self.loss)(weights, x), list(weights.values()))


def training(make, *shape):
    def contender(model, inputs):
        return partial(model, loss=FOR_FIXED_SIZES(model.loss, inputs))

    return replace(layers(lambda: Gradients(make()), shape), contender=contender, tf32=False)


def exported(model, inputs):
    """With a batch that varies. The call keeps the folder alive."""
    folder = tempfile.TemporaryDirectory()
    balun.export(model, inputs, f"{folder.name}/model.balun", axes={0: "batch"})
    loaded, like = balun.load(f"{folder.name}/model.balun", str(inputs[0].device)), model(*inputs)

    def call(*given, _folder=folder):
        result = like.new_empty(like.shape)
        loaded.run(given, [result], torch.cuda.current_stream().cuda_stream)
        return result

    return call


def in_each_way(name, shape):
    """The rows after the first show what run-time sizes cost, and what prepared weights save."""
    return {
        name: shape,
        f"{name}, varying sizes": replace(shape, contender=compiled_with(dynamic=True)),
        f"{name}, frozen": replace(shape, contender=compiled_with(freeze=True)),
        f"{name}, exported": replace(shape, contender=exported, outputs_only=True),
    }


def recurrent(kind):
    return partial(kind, 128, 256, num_layers=2, bidirectional=True)


MODELS = {
    **in_each_way("encoder", layers(encoder, (16, 384, 768))),
    **in_each_way("bf16 encoder", bfloat16(layers(encoder, (16, 384, 768)))),
    **in_each_way("network", layers(lambda: network().eval(), (32, 3, 224, 224))),
    "softmax, varying sizes": replace(
        program(lambda x: x.softmax(1), (1 << 18, 1001)), contender=compiled_with(dynamic=True)
    ),
    "attention": attention(8, 16, 1024, 64),
    "bf16 attention": bfloat16(attention(8, 16, 2048, 64)),
    "f16 attention, causal": float16(attention(4, 16, 2048, 128, is_causal=True)),
    "nn.LSTM": replace(layers(recurrent(nn.LSTM), (256, 16, 128)), tf32=False),
    "nn.GRU": replace(layers(recurrent(nn.GRU), (256, 16, 128)), tf32=False),
    "gradients of a perceptron": training(perceptron, 4096, 1024),
    "gradients under autocast": training(lambda: perceptron(Autocast), 4096, 1024),
    "gradients of an encoder": training(lambda: encoder().train(), 8, 256, 768),
    "gradients of a network": training(network, 16, 3, 128, 128),
    "gradients of an LSTM": training(recurrent(nn.LSTM), 64, 16, 128),
}

GROUPS: dict[str, dict[str, Shape]] = {"half": HALF, "models": MODELS}
