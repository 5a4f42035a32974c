"""Transposed convolutions: each must give eager's answer, and be written to memory once."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F

import balun
from balun.tools.correctness import assert_right


@pytest.fixture(autouse=True)
def on_device_without_gradients(device):
    with torch.device(device), torch.no_grad():
        yield


def run(function, *inputs, **options):
    compiled = torch.compile(
        function, backend="balun", fullgraph=True, dynamic=False, options={"strict": True} | options
    )
    with balun.record(sources=True) as recording:
        assert_right(function, compiled, *inputs)
    return recording.segments[0].report


@pytest.mark.parametrize("channels", [2, 50])  # With few, phases are joined even if they lack taps.
@pytest.mark.parametrize("infinite", ["input", "weight"])
def test_every_small_geometry(device, channels, infinite):
    if device != "cpu":
        pytest.skip("the reference interpreter runs on the CPU")
    geometries = itertools.product(range(1, 6), (2, 3), range(4), (1, 2))

    def convolve(x, w, geometries=tuple(geometries)):
        return [
            F.conv_transpose1d(x, w[..., :taps], None, stride, padding, padding % 2, 1, dilation)
            for taps, stride, padding, dilation in geometries
        ]

    x, w = torch.randn(2, channels, 9), torch.randn(channels, 2, 5)
    (x if infinite == "input" else w)[1, 1, 2] = torch.inf
    run(convolve, x, w, reference=True)


@pytest.mark.parametrize(
    ("channels", "taps", "options", "contractions"),
    [
        (8, (4, 4), {"stride": 2, "padding": 1}, 1),
        (3, (3, 3, 3), {"stride": 2, "padding": 1}, 1),
        (4, (2, 5), {"stride": (2, 3), "output_padding": 1, "groups": 2}, 1),
        (4, (2, 2, 2), {"stride": 2, "groups": 2}, 2),
        (4, (3,), {"stride": 2, "padding": 1, "dilation": 2}, 1),
        (40, (3, 1), {"stride": (2, 4), "padding": (1, 0)}, 1),
    ],
)
def test_pointwise_chain_is_the_epilogue(channels, taps, options, contractions):
    convolve = getattr(F, f"conv_transpose{len(taps)}d")
    x = torch.randn(2, channels, *(3, 5, 19)[-len(taps) :])
    w, bias = torch.randn(channels, 6, *taps), torch.randn(6 * options.get("groups", 1))
    skip = torch.randn_like(convolve(x, w, **options))

    def block(x, skip):
        return (convolve(x, w, bias, **options) + skip).relu()

    for value in (0.5, torch.inf):
        x.view(-1)[41] = value
        report = run(block, x, skip)
    assert report["ir"].count("] contract ") == contractions
    assert not [note for note in report["notes"] if re.match("declined: con", note)]


def test_separate_phases_feed_a_reduce_and_an_update():
    w = torch.randn(4, 4, 3)

    def block(x, total):
        y = F.conv_transpose1d(x, w, stride=3, dilation=2)
        total += y
        x.mul_(2)
        return y.softmax(1), y[..., 1:].tanh()

    run(block, torch.randn(2, 4, 7), torch.randn(2, 4, 23))
