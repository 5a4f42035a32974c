"""Changing sizes share kernels, and frozen weights are prepared once."""

import gc
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import balun
from balun import sessions
from balun.tools.correctness import assert_right


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("BALUN_CACHE_DIR", str(tmp_path))


def compiled(function, dynamic=None, **options):
    options = {"strict": True, **options}
    return torch.compile(function, backend="balun", dynamic=dynamic, options=options)


def shapes_that_compile(function, make_inputs, shapes):
    run, count = compiled(function, dynamic=True), 0
    for shape in shapes:
        with balun.record() as recording:
            assert_right(function, run, *make_inputs(*shape))
        count += any(segment.report["binaries_compiled"] for segment in recording.segments)
    return count


def random_shapes(count, *limits):
    draw = random.Random(0)
    return [[draw.randint(2, limit) for limit in limits] for _ in range(count)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * x.shape[1]).tanh() + torch.arange(x.shape[1])[:, None],
        lambda x: x.transpose(1, 2).contiguous(),
        lambda x: x.mean(1),
        lambda x: x * x.shape[1] ** -0.5 + x.shape[0] ** 2 / math.sqrt(x.shape[1]),
        lambda x: x.argmax(1),
        lambda x: x.transpose(1, 2).contiguous().var(2),
        lambda x: x.softmax(1),
        lambda x: F.layer_norm(x, [24]),
        lambda x: x.flatten(1).log_softmax(1),
        lambda x: x.cumsum(1),
        lambda x: x.flatten(1).cumsum(1),
        lambda x: torch.cat([F.pad(x, (0, 0, 2, 0))[:, :-1], x], 1),
    ],
)
def test_sizes_become_arguments(function, empty_cache):
    shapes = random_shapes(30, 9, 150)
    assert shapes_that_compile(function, lambda b, s: [torch.randn(b, s, 24)], shapes) <= 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(50, 64), nn.LayerNorm(64)
        self.mix, self.out = nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, words):
        x = self.words(words)
        q, k, v = self.mix(x).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.norm(x + F.gelu(self.out(y.transpose(1, 2).flatten(2))))


def test_a_transformer_block_compiles_for_few_of_many_shapes(empty_cache):
    shapes = random_shapes(60, 8, 130)
    assert shapes_that_compile(Block(), lambda *shape: [torch.randint(50, shape)], shapes) <= 5


class Tied(nn.Module):
    """Its first product involves nothing but weights."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(40, 50)), nn.Parameter(torch.randn(50, 60))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x @ (self.a @ self.b) + self.calls


def flops(run, x):
    with balun.record() as recording:
        run(x)
    return sum(kernel["flops"] for s in recording.segments for kernel in s.report["kernels"])


def test_freezing_leaves_out_work_on_weights_alone():
    model, x = Tied(), torch.randn(30, 40)
    assert flops(compiled(model), x) == 2 * (40 * 50 * 60 + 30 * 40 * 60)
    assert flops(compiled(model, freeze=True), x) == 2 * 30 * 40 * 60


def test_frozen_weights_serve_every_size():
    model = Tied()
    run = compiled(model, dynamic=True, freeze=True)
    for rows in (30, 7, 100, 30):
        assert_right(model, run, torch.randn(rows, 40))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.a.mul_(2),
        lambda model: model.load_state_dict(Tied().state_dict()),
        lambda model: setattr(model, "b", nn.Parameter(torch.randn(50, 60))),
        lambda model: setattr(model.a, "data", torch.randn(40, 50)),
    ],
)
def test_frozen_weights_are_prepared_again_once_changed(change):
    model, x = Tied(), torch.randn(30, 40)
    run = compiled(model, freeze=True)
    run(x)
    change(model)
    assert_right(model, run, x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_models_of_one_class_keep_their_own_frozen_weights(mode):
    x = torch.randn(30, 40)
    with mode():
        kept = Tied()
        for _ in range(3):  # Each may get the addresses of the last.
            for model in (kept, Tied()):
                expected = x @ (model.a @ model.b) + model.calls + 1
                assert_close(compiled(model, freeze=True)(x), expected, rtol=1e-4, atol=1e-3)
            del model
            gc.collect()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cache_that_another_graph_fills_is_read_afresh(mode):
    with mode():
        cache, x = torch.zeros(40, 60), torch.randn(30, 40)
        torch._dynamo.mark_static_address(cache)
        fill = compiled(lambda value: cache.copy_(value), freeze=True)
        read = compiled(lambda x: x @ cache, freeze=True)
        for value in torch.randn(2, 40, 60):
            fill(value)
            assert_close(read(x), x @ value, rtol=1e-4, atol=1e-4)


def test_prepared_weights_go_with_their_model():
    def live_sessions():
        gc.collect()
        return sum(type(thing) is sessions.Session for thing in gc.get_objects())

    x = torch.randn(30, 40)
    compiled(Tied(), freeze=True)(x)
    before = live_sessions()
    for _ in range(3):
        compiled(Tied(), freeze=True)(x)
    assert live_sessions() == before


def test_freezing_leaves_training_alone():
    model, x = Tied(), torch.randn(30, 40)
    with torch.enable_grad():
        assert flops(compiled(model, freeze=True), x) == 2 * (40 * 50 * 60 + 30 * 40 * 60)
