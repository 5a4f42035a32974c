"""Attention and the layers around it, through real kernels and with nothing left to PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import balun
from balun.options import Options
from balun.partition import Partition
from balun.tools.correctness import assert_right

STRICT = {"strict": True}


def families_run(model, *inputs):
    with balun.record() as recording:
        assert_right(model, torch.compile(model, backend="balun", options=STRICT), *inputs)
    return [k["family"] for segment in recording.segments for k in segment.report["kernels"]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_causal_attention_is_one_kernel(device, dtype):
    def f(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    q, k, v = (torch.randn(2, 70, h, 16).to(device, dtype).transpose(1, 2) for h in (6, 2, 2))
    assert set(families_run(f, q, k, v)) <= {"attention"}


def test_spelled_out_attention_is_one_kernel(device):
    def f(q, k, v, bias, visible):
        scores = 5 * torch.tanh(torch.einsum("bhqd,bhkd->bhqk", q, k) / math.sqrt(8)) + bias
        return scores.masked_fill(~visible, -math.inf).softmax(-1) @ v

    q, k, v = (torch.randn(2, 3, length, 8, device=device) for length in (20, 90, 90))
    visible = torch.ones(20, 90, dtype=torch.bool, device=device).tril(-1)  # None for query 0.
    bias = torch.randn(3, 20, 90, device=device)
    assert families_run(f, q, k, v, bias, visible) == ["attention"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logsumexp_with_a_query_that_sees_no_key(dtype):
    def f(q, k, v, bias):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias)

    q, k, v, bias = (torch.randn(1, 2, 20, 20, dtype=dtype) for _ in range(4))
    bias[:, :, 3] = -math.inf
    assert ("attention" in families_run(f, q, k, v, bias)) == (dtype == torch.float32)


def test_decoding_compiles_nothing_as_the_cache_grows():
    def step(x, keys, values):
        keys, values = torch.cat([keys, x], 2), torch.cat([values, x], 2)
        return F.scaled_dot_product_attention(x, keys, values), keys, values

    compiled = torch.compile(step, backend="balun", dynamic=True, options=STRICT)
    keys, values = torch.randn(1, 4, 9, 16), torch.randn(1, 4, 9, 16)
    with balun.record(sources=True) as recording:
        for _ in range(24):
            x = torch.randn(1, 4, 1, 16)
            results = compiled(x, keys, values)
            torch.testing.assert_close(results, step(x, keys, values))
            _, keys, values = results
    kernels = [k for segment in recording.segments[2:] for k in segment.report["kernels"]]
    assert len({k["launches"][-1]["source"] for k in kernels if k["family"] == "attention"}) == 1


def test_flash_attention_on_cuda_is_a_vendor_routine():
    """On fake tensors, so that no GPU is needed."""

    def f(x):
        return torch.ops.aten._scaled_dot_product_flash_attention(x, x, x)[0]

    with FakeTensorMode():
        x = torch.empty(2, 4, 64, 32, dtype=torch.float16, device="cuda")
        graph = make_fx(f, tracing_mode="fake")(x).graph
    (fallback,) = Partition(Options(strict=True), graph, backward=False).fallbacks
    assert "flash_attention" in fallback.operator and "vendor routine" in fallback.reason


def padding_mask():
    return torch.arange(10) >= torch.tensor([[10], [6]])


def causal_mask():
    return torch.ones(10, 10, dtype=torch.bool).triu(1)


def interpreted(operator, function, *inputs):
    options = STRICT | {"reference": True}
    with balun.record(sources=True) as recording:
        assert_right(function, torch.compile(function, backend="balun", options=options), *inputs)
    assert operator in recording.segments[0].report["program"]


@pytest.mark.parametrize("norm_first, activation", [(False, "relu"), (True, "gelu")])
def test_encoder_layer_in_one_operator(norm_first, activation):
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0, activation, 1e-3, True, norm_first).eval()
    attention = layer.self_attn
    modules = attention.out_proj, layer.norm1, layer.norm2, layer.linear1, layer.linear2
    parameters = [nn.init.normal_(p) for module in modules for p in module.parameters()]

    def f(x, padding, causal):
        arguments = (x, 16, 2, attention.in_proj_weight, attention.in_proj_bias, *parameters[:2])
        arguments += (activation == "gelu", norm_first, 1e-3, *parameters[2:])
        both = (padding[:, None, None] | causal).expand(2, 2, 10, 10)
        masks = (None, None), (causal, 0), (padding, 1), (both, 2)
        return [torch._transformer_encoder_layer_fwd(*arguments, *mask) for mask in masks]

    x = torch.randn(2, 10, 16)
    interpreted("_transformer_encoder_layer_fwd", f, x, padding_mask(), causal_mask())


def test_multi_head_attention_and_its_weights():
    layer = nn.MultiheadAttention(16, 4, batch_first=True).eval()
    nn.init.normal_(layer.in_proj_bias)

    def f(x, padding):
        arguments = (x, x, x, 16, 4, *layer.parameters())
        return [
            torch._native_multi_head_attention(*arguments, None, False)[0],
            torch._native_multi_head_attention(*arguments, padding, True, True, 1),
            torch._native_multi_head_attention(*arguments, None, True, False),
        ]

    interpreted("_native_multi_head_attention", f, torch.randn(2, 10, 16), padding_mask())


def test_transformer_encoder_fuses_its_attention(device):
    layer = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval().to(device)
    x, padding = torch.randn(2, 10, 32, device=device), padding_mask().to(device)
    families = families_run(lambda x, p: encoder(x, src_key_padding_mask=p), x, padding)
    assert families.count("attention") == 2


def test_wide_heads_of_offset_numbers():
    attend = torch.nn.functional.scaled_dot_product_attention
    (q, k), v = torch.rand(2, 1, 4, 200, 1000) / 10 + 10, torch.randn(1, 4, 200, 1000)
    result = torch.compile(lambda *x: attend(*x), backend="balun")(q, k, v)
    error = result - attend(q.double(), k.double(), v.double())
    # Eager's is 2.4e-5, and that of dots added up in one run 1.1e-4.
    assert error.square().mean().sqrt() < 4e-5
