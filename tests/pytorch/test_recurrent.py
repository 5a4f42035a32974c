"""nn.LSTM, nn.GRU and nn.RNN under balun.allow_rnn, against eager."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

import balun
from balun.tools.contenders import compile_with_balun
from balun.tools.correctness import assert_right

STEPS, BATCH, INPUTS, WIDTH = 5, 3, 7, 20
LAYERS = {
    "lstm": partial(nn.LSTM, num_layers=2, bidirectional=True, batch_first=True),
    "lstm, no bias": partial(nn.LSTM, bias=False),
    "lstm, projected": partial(nn.LSTM, num_layers=2, bidirectional=True, proj_size=6),
    "gru": partial(nn.GRU, num_layers=2, bidirectional=True),
    "gru, no bias": partial(nn.GRU, bias=False, batch_first=True),
    "tanh": partial(nn.RNN, num_layers=2),
    "relu": partial(nn.RNN, nonlinearity="relu", bidirectional=True),
}


@pytest.fixture(autouse=True)
def switch():
    balun.allow_rnn()
    yield
    balun.allow_rnn(False)


def compiled(layers, **options):
    return torch.compile(
        lambda *inputs: layers(*inputs), backend="balun", fullgraph=True, options=options
    )


def with_gradients(function, layers, *inputs):
    torch.manual_seed(1)
    results = tree_leaves(function(*inputs))
    leaves = [*tree_leaves(inputs), *layers.parameters()]
    slopes = [torch.randn(result.shape).to(result) for result in results]
    return [*results, *torch.autograd.grad(results, leaves, slopes)]


def assert_same_gradients(function, layers, x, tolerance=2e-5):
    with torch.no_grad():
        states = torch.utils._pytree.tree_map(torch.randn_like, layers(x)[1])
    for leaf in tree_leaves((x, states)):
        leaf.requires_grad_()
    got, want = (with_gradients(f, layers, x, states) for f in (function, layers))
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", LAYERS)
def test_results_and_gradients(name):
    layers = LAYERS[name](INPUTS, WIDTH)
    function = compiled(layers, strict=True, reference=True)
    assert_same_gradients(function, layers, torch.randn(STEPS, BATCH, INPUTS))


@pytest.mark.parametrize("name", ["lstm, projected", "gru"])
def test_kernels(name, device):
    layers = LAYERS[name](INPUTS, WIDTH, num_layers=1, device=device)
    x = torch.randn(STEPS, BATCH, INPUTS, device=device)
    x[3, 1, 2] = torch.nan
    with torch.no_grad():
        assert_right(layers, compiled(layers, strict=True), x)


def test_frozen_weights_and_changing_sizes():
    layers = nn.GRU(INPUTS, WIDTH)
    function = compiled(layers, strict=True, freeze=True)
    with torch.no_grad(), balun.record() as recording:
        for steps, batch in (4, 2), (9, 3), (6, 7):
            assert_right(layers, function, torch.randn(steps, batch, INPUTS))
    kernels = recording.segments[-1].report["kernels"]
    variants = [x["variant"] for k in kernels for x in k["launches"]]
    assert "loop, by rows" in variants
    assert not any("packing" in variant for variant in variants)


def test_gradient_kernels():
    layers = nn.LSTM(INPUTS, WIDTH)
    x = torch.randn(STEPS, BATCH, INPUTS)
    assert_same_gradients(compiled(layers, strict=True), layers, x)


def test_one_graph_of_one_operator_serves_every_length():
    layers = LAYERS["lstm"](INPUTS, WIDTH)
    function = compiled(layers, strict=True, reference=True)
    with torch.inference_mode(), balun.record(sources=True) as recording:
        for steps, batch in (2, 2), (9, 3):
            assert_right(layers, function, torch.randn(batch, steps, INPUTS))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_right(layers, function, torch.randn(4, 40, INPUTS))
        assert_right(layers, function, torch.randn(1, INPUTS))
    assert all(s.report["program"].count("rnn(") == 1 for s in recording.segments)


def test_dropout_between_layers_draws_eagers_numbers():
    layers = nn.GRU(INPUTS, WIDTH, num_layers=3, dropout=0.5)
    function = compiled(layers, strict=True, reference=True)
    assert_same_gradients(function, layers, torch.randn(STEPS, BATCH, INPUTS))


@pytest.mark.parametrize("name", ["lstm", "gru", "tanh"])
def test_autocast_gives_eagers_types(name):
    layers, x = LAYERS[name](INPUTS, WIDTH), torch.randn(STEPS, BATCH, INPUTS)
    with torch.no_grad(), torch.autocast("cpu"):
        got = compiled(layers, strict=True, reference=True)(x)
        torch.testing.assert_close(got, layers(x), rtol=2e-2, atol=2e-2)


def test_float64_runs_in_pytorch():
    layers = LAYERS["lstm"](INPUTS, WIDTH).double()
    x = torch.randn(STEPS, BATCH, INPUTS).double()
    with balun.record() as recording:
        assert_same_gradients(compiled(layers, reference=True), layers, x, 1e-12)
    operators = [fallback.operator for fallback in recording.fallbacks]
    assert operators == ["balun.rnn.default", "balun.rnn_backward.default"]


def test_packed_sequences_give_eagers_answer():
    layers = nn.GRU(INPUTS, WIDTH)
    packed = pack_padded_sequence(torch.randn(STEPS, BATCH, INPUTS), [5, 3, 2])
    function = torch.compile(lambda x: layers(x)[1], backend="balun", options={"reference": True})
    torch.testing.assert_close(function(packed), layers(packed)[1])


def test_the_tools_switch_it_on_for_balun_alone():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.GRU(INPUTS, WIDTH, bidirectional=True)

        def forward(self, x):
            return self.layers(x)[0]

    balun.allow_rnn(False)
    model, x = Model(), torch.randn(STEPS, BATCH, INPUTS)
    peer, ours = torch.compile(model, backend="eager"), compile_with_balun(model, True, False)
    for function in peer, ours, peer, ours:
        with torch.no_grad(), balun.record() as recording:
            function(x)
        assert len(recording.segments) == (function is ours)
        assert not torch._dynamo.config.allow_rnn


def test_the_switch_can_be_turned_off():
    balun.allow_rnn(False)
    layers = nn.GRU(INPUTS, WIDTH)
    with balun.record() as recording:
        torch.compile(lambda x: layers(x), backend="balun")(torch.randn(STEPS, BATCH, INPUTS))
    assert not recording.segments
