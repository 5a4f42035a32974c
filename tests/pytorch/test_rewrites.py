"""Loops and pools as users write them: each must give eager's answer, and be rewritten."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import balun
from balun.tools.correctness import assert_right

STEPS, BATCH, INPUTS, WIDTH = 6, 3, 5, 8


@pytest.fixture(autouse=True)
def on_device_without_gradients(device):
    with torch.device(device), torch.no_grad():
        yield


def run(function, *inputs):
    """Check the compiled function against eager, and return its one segment's report."""
    compiled = torch.compile(function, backend="balun", fullgraph=True, options={"strict": True})
    with balun.record(sources=True) as recording:
        assert_right(function, compiled, *inputs)
    return recording.segments[0].report


def rolled_steps(report):
    return sorted(int(n) for n in re.findall(r"= f32\[(\d+), \d+, \d+\] loop", report["ir"]))


def products(report):
    return report["ir"].count("] contract ")


def sequence(*shape):
    return torch.randn(shape or (STEPS, BATCH, INPUTS))


# Each style gives a function, its inputs, how many loops it holds, and how many contractions should
# remain outside them.


def joined_input_and_state():
    cell, readout = nn.Linear(INPUTS + WIDTH, WIDTH), nn.Linear(WIDTH, 4)

    def loop(xs, h):
        ys = []
        for t in range(len(xs)):
            h = torch.tanh(cell(torch.cat((xs[t], h), dim=1)))
            ys.append(readout(h))
        return torch.stack(ys)

    return loop, (sequence(), torch.randn(BATCH, WIDTH)), 1, 2


def readout_of_the_joined_pair():
    cell, readout = nn.Linear(INPUTS + WIDTH, WIDTH), nn.Linear(INPUTS + WIDTH, 4)

    def loop(xs):
        h = xs.new_zeros(BATCH, WIDTH)
        for x in xs:
            both = torch.cat([x, h], 1)
            h, y = cell(both).relu(), readout(both).log_softmax(1)
        return y, h

    return loop, (sequence(),), 1, 2


def rnn_cell_batch_first():
    cell = nn.RNNCell(INPUTS, WIDTH, nonlinearity="relu")

    def loop(xs):
        h, hs = None, []
        for x in xs.unbind(1):
            h = cell(x, h)
            hs.append(h.unsqueeze(1))
        return torch.cat(hs, 1)

    return loop, (sequence(BATCH, STEPS, INPUTS),), 1, 1


def lstm_cell():
    cell = nn.LSTMCell(INPUTS, WIDTH)

    def loop(xs, states):
        h, c = states[0], states[1]
        for x in xs:
            h, c = cell(x, (h, c))
        return h, c

    return loop, (sequence(), torch.randn(2, BATCH, WIDTH)), 1, 1


def gru_cell_into_a_buffer():
    cell = nn.GRUCell(INPUTS, WIDTH)

    def loop(xs):
        h, out = torch.zeros(BATCH, WIDTH), torch.empty(BATCH, STEPS, WIDTH)
        for t in range(STEPS):
            h = cell(xs[t], h)
            out[:, t] = h
        return out

    return loop, (sequence(),), 1, 1


def gru_with_early_reset():
    update, reset, fresh = (nn.Linear(INPUTS + WIDTH, WIDTH) for _ in range(3))

    def loop(xs, h):
        out = h[None]
        for x in xs:
            both = torch.cat([h, x], -1)
            z, r = update(both).sigmoid(), reset(both).sigmoid()
            h = (1 - z) * h + z * fresh(torch.cat([r * h, x], -1)).tanh()
            out = torch.cat([out, h[None]])
        return out

    return loop, (sequence(), torch.randn(BATCH, WIDTH)), 1, 3


def lstm_with_peepholes_and_projected_inputs():
    w, u, peep = (
        torch.randn(INPUTS, 4 * WIDTH),
        torch.randn(WIDTH, 4 * WIDTH) / 3,
        torch.randn(WIDTH),
    )

    def loop(xs):
        projected, cs = xs @ w, []
        h = c = torch.zeros(BATCH, WIDTH)
        for t in range(STEPS):
            i, f, g, o = torch.addmm(projected[t], h, u).view(BATCH, 4, WIDTH).unbind(1)
            c = torch.sigmoid(f + peep * c + 1) * c + torch.sigmoid(i) * torch.tanh(g)
            h = torch.sigmoid(o + peep * c) * torch.tanh(c)
            cs.append(c)
        return torch.stack(cs, -1), h

    return loop, (sequence(),), 1, 1


def stacked_layers():
    cells = [nn.LSTMCell(INPUTS, WIDTH), nn.LSTMCell(WIDTH, WIDTH), nn.LSTMCell(WIDTH, 4)]

    def loop(xs):
        states, ys = [None] * len(cells), []
        for x in xs:
            for layer, cell in enumerate(cells):
                states[layer] = cell(x, states[layer])
                x = states[layer][0]
            ys.append(x)
        return torch.stack(ys)

    return loop, (sequence(),), 3, 3


def two_directions():
    ahead, back, readout = (
        nn.GRUCell(INPUTS, WIDTH),
        nn.GRUCell(INPUTS, WIDTH),
        nn.Linear(2 * WIDTH, 4),
    )

    def loop(xs, h0):
        f, b, fs, bs = h0, h0, [], []
        for t in range(STEPS):
            f, b = ahead(xs[t], f), back(xs[-1 - t], b)
            fs.append(f)
            bs.insert(0, b)
        return torch.stack([readout(torch.cat(pair, 1)) for pair in zip(fs, bs, strict=True)])

    return loop, (sequence(), torch.randn(BATCH, WIDTH)), 2, 4


def no_batch_axis():
    w, u = torch.randn(WIDTH, INPUTS), torch.randn(WIDTH, WIDTH) / 3

    def loop(xs, h):
        hs = []
        for x in xs:
            h = torch.lerp(h, torch.tanh(w @ x + u @ h), 0.3)
            hs.append(h)
        return torch.stack(hs)

    return loop, (sequence(STEPS, INPUTS), torch.randn(WIDTH)), 1, 1


def two_batch_axes():
    project, recur = nn.Linear(INPUTS, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
    start = torch.randn(WIDTH)

    def loop(xs):
        h = start.repeat(2, BATCH, 1)
        for t in range(STEPS):
            h = F.gelu(project(xs[:, :, t]) + recur(h))
        return h

    return loop, (sequence(2, BATCH, STEPS, INPUTS),), 1, 1


def masked_by_length():
    cell = nn.GRUCell(INPUTS, WIDTH)

    def loop(xs, lengths):
        mask, h = (
            torch.arange(STEPS, device=xs.device)[:, None] < lengths,
            xs.new_zeros(BATCH, WIDTH),
        )
        for t in range(STEPS):
            h = torch.where(mask[t, :, None], cell(xs[t], h), h)
        return h

    return loop, (sequence(), torch.tensor([6, 2, 4])), 1, 1


def masked_by_step_number():
    cell = nn.RNNCell(INPUTS, WIDTH)

    def loop(xs, lengths):
        h = torch.zeros(BATCH, WIDTH)
        for t in range(STEPS):
            live = (t < lengths).float().unsqueeze(1)
            h = live * cell(xs[t], h) + (1 - live) * h
        return h

    return loop, (sequence(), torch.tensor([6, 2, 4])), 1, 1


def discounted_returns():
    def loop(rewards, done):
        total, returns = torch.zeros(BATCH), torch.zeros_like(rewards)
        for t in reversed(range(STEPS)):
            total = rewards[t] + 0.99 * total * ~done[t]
            returns[t] = total
        return returns

    return loop, (sequence(STEPS, BATCH), sequence(STEPS, BATCH) > 0.5), 1, 0


def selective_scan():
    def loop(decay, drive, readout):
        h, ys = torch.zeros(BATCH, INPUTS, 4), []
        for t in range(STEPS):
            h = decay[:, t].sigmoid() * h + drive[:, t]
            ys.append(torch.einsum("bdn,bn->bd", h, readout[:, t]))
        return torch.stack(ys, 1)

    shape = (BATCH, STEPS, INPUTS, 4)
    return loop, (sequence(*shape), sequence(*shape), sequence(BATCH, STEPS, 4)), 1, 1


def spiking_neurons():
    project, recur = nn.Linear(INPUTS, WIDTH), nn.Linear(WIDTH, WIDTH)

    def loop(xs):
        potential, spikes, trains = torch.zeros(BATCH, WIDTH), torch.zeros(BATCH, WIDTH), []
        for x in xs:
            potential = 0.9 * potential * (1 - spikes) + project(x) + recur(spikes)
            spikes = (potential > 0.5).float()
            trains.append(spikes)
        return torch.stack(trains), potential

    return loop, (sequence(),), 1, 1


def residual_block_with_no_input():
    block = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, WIDTH))

    def loop(h):
        for _ in range(STEPS):
            h = h + 0.1 * block(h)
        return h

    return loop, (torch.randn(BATCH, WIDTH),), 1, 0


def bfloat16_state():
    cell = nn.Linear(INPUTS + WIDTH, WIDTH, dtype=torch.bfloat16)

    def loop(xs):
        h, hs = xs.new_zeros(BATCH, WIDTH), []
        for x in xs:
            h = cell(torch.cat([x, h], 1)).tanh()
            hs.append(h)
        return torch.stack(hs)

    return loop, (sequence().bfloat16(),), 1, 1


def output_fed_back():
    cell, readout = nn.GRUCell(INPUTS, WIDTH), nn.Linear(WIDTH, INPUTS)

    def loop(y, h):
        ys = []
        for _ in range(STEPS):
            h = cell(y, h)
            y = readout(h)
            ys.append(y)
        return torch.stack(ys)

    return loop, (torch.randn(BATCH, INPUTS), torch.randn(BATCH, WIDTH)), 1, 0


def sampler_with_a_schedule():
    net = nn.Linear(WIDTH, WIDTH)

    def loop(x):
        for t in range(STEPS):
            x = 0.95**t * x - torch.tanh(net(x) + t / STEPS) / (t + 1)
        return x

    return loop, (torch.randn(BATCH, WIDTH),), 1, 0


def chebyshev_polynomials():
    def loop(laplacian, x, first):
        terms = [x, first]
        for _ in range(STEPS):
            terms.append(2 * (laplacian @ terms[-1]) - terms[-2])
        return torch.cat(terms, 1)

    inputs = torch.randn(WIDTH, WIDTH) / 4, sequence(WIDTH, BATCH), sequence(WIDTH, BATCH)
    return loop, inputs, 1, 0


@pytest.mark.parametrize(
    "style",
    [
        joined_input_and_state,
        readout_of_the_joined_pair,
        rnn_cell_batch_first,
        lstm_cell,
        gru_cell_into_a_buffer,
        gru_with_early_reset,
        lstm_with_peepholes_and_projected_inputs,
        stacked_layers,
        two_directions,
        no_batch_axis,
        two_batch_axes,
        masked_by_length,
        masked_by_step_number,
        discounted_returns,
        selective_scan,
        spiking_neurons,
        residual_block_with_no_input,
        bfloat16_state,
        output_fed_back,
        sampler_with_a_schedule,
        chebyshev_polynomials,
    ],
)
def test_loop_is_rolled(style):
    loop, inputs, loops, products_outside = style()
    report = run(loop, *inputs)
    assert rolled_steps(report) == [STEPS] * loops, report["notes"]
    assert products(report) == products_outside


def test_loop_with_a_norm_stays_and_says_why():
    cell, norm = nn.Linear(INPUTS + WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def loop(xs, h):
        for x in xs:
            h = norm(cell(torch.cat([x, h], 1))).tanh()
        return h

    report = run(loop, sequence(), torch.randn(BATCH, WIDTH))
    assert rolled_steps(report) == []
    assert any("a step reduces" in note for note in report["notes"])
    assert products(report) == STEPS + 1  # The inputs' products still leave the loop.


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_training_loop_keeps_its_gradients(kind):
    cell = kind(INPUTS, WIDTH)

    def loss(xs):
        state = None
        for x in xs:
            state = cell(x, state)
        return state[0].square().sum()

    xs = sequence()
    strict = not xs.is_cuda  # There a cell's gradient is one operator, which PyTorch runs.
    with torch.enable_grad():
        compiled = torch.compile(loss, backend="balun", options={"strict": strict})
        got, want = (torch.autograd.grad(f(xs), cell.parameters()) for f in (compiled, loss))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("convolution", "pool"),
    [
        (lambda: nn.Conv2d(8, 32, 1, bias=False), nn.AvgPool2d(2)),
        (lambda: nn.Conv2d(8, 32, 3, padding=1), nn.AvgPool2d(3)),
        (lambda: nn.Conv2d(8, 32, 3, stride=2), nn.AdaptiveAvgPool2d(1)),
        (lambda: nn.Linear(13, 32), lambda y: y.mean(2)),
    ],
)
def test_average_moves_ahead_and_keeps_infinities(convolution, pool):
    layer = convolution()
    x = torch.randn(2, 8, 12, 13)
    for weight in (0.5, float("inf")):
        layer.weight.view(-1)[3] = weight
        report = run(lambda x: pool(layer(x.relu() - 0.25)), x)
        assert any("ahead of their contraction" in note for note in report["notes"])


def evaluating_norm(channels):
    norm = nn.BatchNorm2d(channels).eval()
    for tensor in (norm.weight, norm.bias, norm.running_mean):
        tensor.normal_()
    return norm


def transposed(*arguments, **options):
    return nn.ConvTranspose2d(16, 32, *arguments, **options)


def moved(report):
    return any("ahead of their contraction" in note for note in report["notes"])


class Chain(nn.Module):
    """A module, so that the check can also run it in float64."""

    def __init__(self, layer, rest):
        super().__init__()
        self.layer, self.rest = layer, rest

    def forward(self, x):
        return self.rest(self.layer(x))


AVERAGES = {
    "features": lambda: (nn.Linear(13, 40), lambda y: (-y / 2).sum(-1, keepdim=True) * 1.5),
    "pooled features": lambda: (nn.Linear(13, 64), lambda y: F.avg_pool1d(y.flatten(1, 2), 8)),
    "twice": lambda: (nn.Conv2d(16, 32, 3), lambda y: (1 - y).mean(3).mean(2)),
    "groups": lambda: (nn.Conv2d(16, 32, 3, groups=2), lambda y: y.flatten(2).mean(2)),
    "norm": lambda: (nn.Conv2d(16, 32, 1), nn.Sequential(evaluating_norm(32), nn.AvgPool2d(2))),
    "separate phases": lambda: (transposed(3, 2, 1, 1), lambda y: (y * 0.5).mean((2, 3))),
    "cropped phases": lambda: (transposed(4, 2, 1), nn.AdaptiveAvgPool2d(1)),
    "pooled phases": lambda: (transposed(3, 2, 1, groups=4), nn.AvgPool2d(2)),
}


@pytest.mark.parametrize("name", AVERAGES)
def test_average_moves_through_linear_steps(name):
    model = Chain(*AVERAGES[name]())
    signed = torch.randn(2, 16, 12, 13)
    with_infinity = signed.clone()
    with_infinity[1, 2, 3, 4] = torch.inf
    for x in (signed, signed * 1e4, signed + 100, with_infinity):
        assert moved(run(model, x))
    model.layer.weight.view(-1)[3] = torch.inf
    if not isinstance(model.layer, nn.ConvTranspose2d):  # There it would meet the zero padding.
        run(model, signed)


@pytest.mark.parametrize("operation", [torch.mul, torch.div])
def test_infinite_factor_meets_each_term(operation):
    layer = nn.ConvTranspose2d(3, 16, 3, 2, 1)
    x, factor = torch.randn(2, 3, 9, 9), torch.randn(16, 1, 1)
    for value in (2.0, torch.inf, 0.0):
        factor[5] = value
        assert moved(run(lambda x, s: F.avg_pool2d(operation(layer(x), s), 2), x, factor))


def test_moved_sum_of_negative_zeros_is_positive():
    layer = nn.Linear(24, 40, bias=False)
    assert moved(run(lambda x: 1 / (layer(x) * -2).sum(1), torch.zeros(30, 24)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_average_moves_in_half_precision(dtype):
    layer = nn.Linear(24, 40, dtype=dtype)
    assert moved(run(lambda x: (layer(x) * 0.5).mean(1), torch.randn(30, 24, dtype=dtype)))


def test_spelled_out_mish():
    report = run(lambda x: x * torch.tanh(F.softplus(x)), torch.linspace(-30, 30, 101))
    assert "] mish " in report["ir"]


@pytest.mark.parametrize("extreme", [torch.max, torch.min])
def test_extreme_and_its_position_take_one_pass(extreme):
    x = torch.randn(5, 40)
    x[2, 7] = x[2, 30] = float("nan")
    assert len(run(lambda x: tuple(extreme(x.exp(), 1)), x)["kernels"]) == 1
    assert " arg" not in run(lambda x: extreme(x, 1).values, x)["ir"]
    assert not run(lambda x: (extreme(x, 1).values, extreme(x, 0).indices), x)["notes"]
