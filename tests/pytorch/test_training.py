"""Gradients, optimisers and data parallelism against eager, with nothing allowed to fall back."""

import copy
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import balun


def compiled(function, **options):
    options = {"strict": True, "reference": True} | options
    return torch.compile(function, backend="balun", options=options, dynamic=False)


def assert_same_gradients(calls, *inputs):
    """All the calls share one graph, and each gets copies of the inputs."""

    def gradients(run):
        torch.manual_seed(1)
        copies = [[x.clone().requires_grad_(x.is_floating_point()) for x in inputs] for _ in calls]
        results = run(copies)
        torch.autograd.backward(results, [torch.randn_like(y.contiguous()) for y in results])
        return results, [x.grad for own in copies for x in own if x.grad is not None]

    def each(copies):
        return [call(*own) for call, own in zip(calls, copies, strict=True)]

    got, want = gradients(compiled(each)), gradients(each)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_convolutions():
    def convolve(function, groups=1, **options):
        def call(x, w, b):
            transposed = function is F.conv_transpose2d
            w = w if transposed else w[:, : 4 // groups]
            return function(x, w, b.repeat(groups) if transposed else b, groups=groups, **options)

        return call

    forms = [
        convolve(function, **options)
        for function in (F.conv2d, F.conv_transpose2d)
        for options in (
            {"padding": 1},
            {"stride": (2, 3), "padding": (0, 2)},
            {"dilation": 2, "stride": 2, "groups": 2},
            {"groups": 4},
        )
    ]
    forms += [
        convolve(F.conv_transpose2d, dilation=3, output_padding=2),
        lambda x, w, b: F.conv2d(x, w[:, :, :1, :1].detach(), stride=2),
        lambda x, w, b: F.conv1d(x[:, :, 0].detach(), w[:, :, 0], b, stride=2),
        lambda x, w, b: F.conv3d(x.view(2, 2, 2, 9, 8), w.view(4, 2, 2, 3, 2), b, padding=1),
    ]
    assert_same_gradients(forms, torch.randn(2, 4, 9, 8), torch.randn(4, 4, 3, 2), torch.randn(4))


POOLS = [
    partial(F.avg_pool2d, kernel_size=2),
    partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1, count_include_pad=False),
    partial(F.avg_pool2d, kernel_size=(2, 5), stride=(3, 1), ceil_mode=True),
    partial(F.avg_pool3d, kernel_size=2, stride=1, divisor_override=3),
    partial(F.max_pool2d, kernel_size=3, stride=2, padding=1),
    partial(F.max_pool2d, kernel_size=2, stride=1, dilation=2),
    partial(F.max_pool3d, kernel_size=2, ceil_mode=True),
    partial(F.adaptive_avg_pool2d, output_size=(4, 4)),
    partial(F.adaptive_avg_pool2d, output_size=(20, 3)),
    partial(F.adaptive_max_pool2d, output_size=(4, 3)),
]


def test_pools():
    assert_same_gradients(POOLS, torch.randn(2, 3, 9, 8))


def test_global_pool_of_a_channels_last_image():
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert_same_gradients([lambda x: F.adaptive_avg_pool2d(x, 1).flatten(1) * 2], x)


def test_resampling_and_padding():
    forms = [
        partial(F.interpolate, scale_factor=2),
        partial(F.interpolate, size=(7, 13), mode="bilinear"),
        partial(F.pad, pad=(2, 1, 0, 3), mode="reflect"),
        partial(F.pad, pad=(2, 1, 0, 3), mode="replicate"),
        lambda x: x.unfold(2, 3, 2) * 2,
        lambda x: x.diagonal(1, 1, 3) * 2,
    ]
    assert_same_gradients(forms, torch.randn(2, 3, 9, 8))


def test_indices():
    forms = [
        lambda x, i: F.embedding(i, x, padding_idx=2),
        lambda x, i: F.embedding(i, x, scale_grad_by_freq=True),
        lambda x, i: x[i],
        lambda x, i: x[i, i.flip(1)],
        lambda x, i: x.index_select(1, i[0]),
        lambda x, i: x.gather(1, i),
        lambda x, i: x.scatter(1, torch.arange(9).flip(0).expand(3, 9), x[:3] * 2),
        lambda x, i: x.index_copy(1, torch.arange(8) * 2 % 9, x[:, :8] * 2),
    ]
    assert_same_gradients(forms, torch.randn(7, 9), torch.randint(7, (3, 30)))


def test_attention():
    attend = F.scaled_dot_product_attention
    mask = torch.rand(2, 1, 6, 9) > 0.3
    mask[0, 0, 2] = False
    forms = [
        attend,
        partial(attend, is_causal=True, scale=0.2),
        partial(attend, attn_mask=mask),
        lambda q, k, v: attend(q, k[:, :2], v[:, :2], enable_gqa=True),
    ]
    assert_same_gradients(forms, torch.randn(2, 4, 6, 8), *torch.randn(2, 2, 4, 9, 8))


def test_norms_and_losses():
    forms = [
        lambda x, w, y: F.batch_norm(x, None, None, w, w * 2, training=True),
        lambda x, w, y: F.group_norm(x, 2, w, w * 2),
        lambda x, w, y: F.layer_norm(x, [6], w, w * 2),
        lambda x, w, y: F.rms_norm(x, [6], w),
        lambda x, w, y: F.cross_entropy(x, y, label_smoothing=0.1),
        lambda x, w, y: F.binary_cross_entropy_with_logits(x, w.sigmoid().expand_as(x)),
        lambda x, w, y: F.huber_loss(x, w.expand_as(x)),
        lambda x, w, y: F.logsigmoid(x),
    ]
    assert_same_gradients(forms, torch.randn(3, 6, 6), torch.randn(6), torch.randint(6, (3, 6)))


def small_network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(72, 5),
    )


def loss_of(model, x, y):
    return F.cross_entropy(model(x), y)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_kernels_for_the_gradients_of_filters(layout):
    forms = [  # Channels, filters, groups, taps, stride, padding, dilation.
        (70, 20, 1, (3, 2), (1, 2), (1, 0), (1, 1)),
        (6, 10, 2, (1, 3), (2, 1), (0, 2), (1, 2)),
        (70, 70, 70, (3, 3), (2, 2), (1, 1), (1, 1)),
    ]

    def gradients(x, slope):
        results = []
        for channels, filters, groups, taps, *window in forms:
            image, w = x[:, :channels], x.new_empty(filters, channels // groups, *taps)
            y = F.conv2d(image, w, None, *window, groups)
            own = slope[:, :filters, : y.shape[2], : y.shape[3]]
            results.append(nn.grad.conv2d_weight(image, w.shape, own, *window, groups))
        return results

    x, slope = (torch.randn(3, 70, 9, 141).contiguous(memory_format=layout) for _ in range(2))
    with balun.record() as recording:
        got = compiled(gradients, reference=False)(x, slope)
    [segment] = recording.segments
    assert all("gradient" in k["launches"][0]["variant"] for k in segment.report["kernels"])
    want = [y.float() for y in gradients(x.double(), slope.double())]
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)


def test_a_network_trains_through_kernels():
    model, x, y = small_network(), torch.randn(4, 3, 12, 12), torch.randint(5, (4,))
    twin, fast = copy.deepcopy(model), compiled(loss_of, reference=False)
    for network, loss in (model, fast), (twin, loss_of):
        optimiser = torch.optim.SGD(network.parameters(), lr=0.1)
        for _ in range(3):
            optimiser.zero_grad()
            loss(network, x, y).backward()
            optimiser.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)


def test_large_gradients_are_made_in_parts(monkeypatch):
    monkeypatch.setattr("balun.partition.LEAST_PART_BYTES", 256)
    model, x, y = small_network(), torch.randn(4, 3, 12, 12), torch.randint(5, (4,))
    parameters, loss = list(model.parameters()), compiled(loss_of)(model, x, y)
    with balun.record() as recording:
        got = torch.autograd.grad(loss, parameters)
    assert len(recording.segments) > 1
    torch.testing.assert_close(got, torch.autograd.grad(loss_of(model, x, y), parameters))


def test_checkpointed_layers_are_computed_again():
    def layers(x, w):
        return (x @ w).tanh() @ w

    forms = [partial(checkpoint, layers, use_reentrant=False)]
    assert_same_gradients(forms, torch.randn(3, 6), torch.randn(6, 6))


def test_gradients_at_changing_sizes():
    model = small_network()
    fast = torch.compile(loss_of, backend="balun", options={"strict": True, "reference": True})
    for batch in 3, 4, 5:
        x, y = torch.randn(batch, 3, 12, 12), torch.randint(5, (batch,))
        got, want = (
            torch.autograd.grad(loss(model, x, y), list(model.parameters()))
            for loss in (fast, loss_of)
        )
        torch.testing.assert_close(got, want)


def test_gradients_under_autocast():
    model, x, y = small_network(), torch.randn(4, 3, 12, 12), torch.randint(5, (4,))
    with torch.autocast("cpu"):
        losses = [loss(model, x, y) for loss in (compiled(loss_of), loss_of)]
    got, want = (torch.autograd.grad(loss, list(model.parameters())) for loss in losses)
    torch.testing.assert_close(got, want, rtol=3e-2, atol=3e-2)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    "kind", [partial(torch.optim.AdamW, amsgrad=True), partial(torch.optim.SGD, momentum=0.9)]
)
def test_an_optimisers_step_is_compiled(kind, foreach):
    def train(wrap):
        torch.manual_seed(0)
        model = nn.Linear(5, 3)
        optimiser = kind(model.parameters(), lr=0.1, foreach=foreach)
        step = wrap(lambda: optimiser.step())
        for _ in range(3):
            optimiser.zero_grad()
            model(torch.randn(4, 5)).square().sum().backward()
            step()
        return model.state_dict()

    with balun.record() as recording:
        got = train(compiled)
    assert recording.segments
    torch.testing.assert_close(got, train(lambda step: step))


def test_two_processes_train_as_one_does(tmp_path):
    script = Path(__file__).with_name("data_parallel.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, script, tmp_path], env=environment, check=True, timeout=300)
