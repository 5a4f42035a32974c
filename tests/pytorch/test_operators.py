"""Lowerings against eager PyTorch, with nothing allowed to fall back.

The reference interpreter runs them, so no kernel is compiled. BALUN_TEST_KERNELS=1 runs the same
programs through the back ends instead, which takes a minute or two.
"""

import os
from functools import partial

import pytest
import torch
import torch.nn.functional as F

INF, NAN = float("inf"), float("nan")
KERNELS = os.environ.get("BALUN_TEST_KERNELS") == "1"
aten = torch.ops.aten


@pytest.fixture
def check(device):
    if device != "cpu" and not KERNELS:
        pytest.skip("the reference interpreter runs on the CPU")

    def compare(function, *inputs):
        """`function` returns a list of tensors. Inputs that require gradients get them checked."""
        options = {"strict": True, "reference": not KERNELS}
        compiled = torch.compile(
            function, backend="balun", options=options, fullgraph=True, dynamic=False
        )
        actual, expected = (observe(f, inputs, device) for f in (compiled, function))
        for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
            tolerance = 2e-2 if want.element_size() == 2 else 2e-5
            tolerance *= want.is_floating_point()
            torch.testing.assert_close(
                got,
                want,
                rtol=tolerance,
                atol=tolerance,
                equal_nan=True,
                msg=lambda m, i=index: f"result {i}: {m}",
            )

    return compare


def observe(function, inputs, device):
    inputs = [x.detach().to(device, copy=True).requires_grad_(x.requires_grad) for x in inputs]
    results = list(function(*inputs))
    leaves = [x for x in inputs if x.requires_grad]
    if leaves:
        torch.manual_seed(1)
        weights = [torch.randn(result.shape).to(result) for result in results]
        results += torch.autograd.grad(results, leaves, weights)
    return [*results, *inputs]


def awkward(dtype=torch.float32):
    edges = torch.tensor([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, 3, -3, 8, 30, -30, INF, -INF, NAN])
    return torch.cat([edges, 2 * torch.randn(16)]).to(dtype)


UNARY = """abs neg sign sgn reciprocal floor ceil trunc round sqrt rsqrt exp expm1 exp2 log log1p
    log2 log10 sin cos tan sinh cosh tanh atanh erf sigmoid relu square isnan isinf isposinf
    isneginf nan_to_num logical_not asin acos atan asinh acosh"""
BINARY = """add sub mul div maximum minimum fmax fmin eq ne lt le gt ge logical_and logical_or
    logical_xor xlogy"""


def functions(names):
    return [getattr(torch, name) for name in names.split()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_unary(check, dtype):
    chosen = functions(UNARY)
    x = awkward(dtype) if dtype.is_floating_point else torch.arange(-5, 9, dtype=dtype)
    check(lambda x: [f(x) for f in chosen], x)


def test_binary_on_every_pair_of_awkward_values(check):
    chosen = functions(BINARY + " pow fmod remainder floor_divide logaddexp atan2 hypot")
    check(lambda a, b: [f(a, b) for f in chosen], awkward()[:, None], awkward())


def test_arithmetic_with_numbers(check):
    def f(a, b, c):
        return [
            *(
                a.add(b, alpha=3),
                a.sub(2, alpha=0.5),
                1 - a,
                torch.rsub(a, b, alpha=2),
                2**a,
                a.frac(),
            ),
            *(a**e for e in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.7, 4)),
            *(a.addcmul(b, c, value=0.3), a.addcdiv(b, c, value=2), a.lerp(b, 0.3), a.lerp(b, c)),
            *(a.div(b, rounding_mode="trunc"), a.div(0.1, rounding_mode="floor"), a % -0.7),
            *(a.clamp(-1, 0.5), a.clamp(max=b), a.clamp(b, c), a.clamp_min(0.1), a.clamp_max(c)),
            *(torch.where(a > b, a, 2), a.masked_fill(b > 0, -INF), (a / 0).nan_to_num(1, 2, 3)),
        ]

    check(f, torch.randn(3, 5), torch.randn(5), torch.randn(3, 1))


def test_truncating_division_of_half_types_rounds_first(check):
    a, b = torch.tensor([1.0, 5.0]).bfloat16(), torch.tensor([1 / 3, 1.0]).bfloat16()
    check(lambda a, b: [a.div(b, rounding_mode="trunc")], a, b)


def test_integers_and_bools(check):
    def f(a, b, p, q):
        return [
            *(
                a & b,
                a | 6,
                a ^ b,
                ~a,
                a << 2,
                a >> b.abs(),
                a**3,
                a // b,
                a % b,
                a.fmod(b),
                a * 1.5,
            ),
            *(
                p & q,
                p | q,
                p ^ q,
                ~p,
                p + q,
                p * q,
                p == q,
                p < q,
                p.maximum(q),
                p.sum(),
                p.amin(),
            ),
            *(p.any(), p.all(0), a.any(1, keepdim=True), a.byte().all(), p.cumsum(0), a.prod(1)),
            *(a.char(), a.half(), (a / 3).long(), a.bool(), a.argmax(0)),
            *([a.t() @ a] if a.is_cpu else []),  # Eager has none on CUDA.
        ]

    a, b = torch.randint(-9, 9, (4, 4), dtype=torch.int32), torch.tensor([-3, -1, 2, 5])
    check(f, a, b, a > 0, b > 0)


def test_promotion_of_every_pair_of_types(check):
    dtypes = [
        torch.bool,
        torch.uint8,
        torch.int8,
        torch.int32,
        torch.float16,
        torch.bfloat16,
        torch.float64,
    ]
    vectors = [torch.tensor([0, 1, 3]).to(dtype) for dtype in dtypes]

    def f(*xs):
        return [a * b for a in xs for b in (*xs, *(x[2] for x in xs), True, 2, 0.5)]

    check(f, *vectors)


def activations(x):
    return [
        *(
            F.relu(x),
            F.relu6(x),
            F.leaky_relu(x, 0.2),
            F.hardtanh(x, -2, 1),
            F.threshold(x, 0.5, 7),
        ),
        *(F.elu(x, 0.7), F.selu(x), F.celu(x, 2), F.gelu(x), F.gelu(x, approximate="tanh")),
        *(F.silu(x), F.mish(x), F.softplus(x, 2, 5), F.hardsigmoid(x), F.hardswish(x)),
        *(x.sigmoid(), x.tanh(), F.glu(x), x.softmax(0), x.log_softmax(1)),
    ]


def test_activations_and_their_gradients(check):
    check(activations, (3 * torch.randn(4, 6)).requires_grad_())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_activations_in_other_types(check, dtype):
    def f(x, slope):
        return [
            *activations(x),
            F.logsigmoid(x),
            F.hardshrink(x),
            F.softshrink(x),
            F.prelu(x, slope),
        ]

    check(f, 3 * torch.randn(4, 6, dtype=dtype), torch.rand(6, dtype=dtype))


def test_views(check):
    def f(x):
        views = [
            *(x.permute(2, 0, 1), x.transpose(0, -1), x[1].t(), x.reshape(6, -1), x.flatten()),
            *(x[:, None], x[:1].squeeze(), x[:, :1].squeeze((0, 1)), x[:, :1].expand(2, -1, 5, -1)),
            *(x[-1], x[:, 1:99:2], x[..., -3:-1], x[5:], x.flip(0, 2), x.unfold(2, 3, 2)),
            *(x.diagonal(1, 1, 2), x.diagonal(-1), x.diagonal(9), x.detach()),
            *x.unbind(1),
            *x.split(4, 2),
            *x.split([1, 0, 3], 1),
        ]
        return [view + 1 for view in views]  # A bare view would be left to PyTorch.

    check(f, torch.randn(3, 4, 6))


def test_joins_pads_and_scatters(check):
    def f(x, y, nothing):
        rows = torch.zeros_like(x)
        for row in (2, 0, 1):
            rows[row] = x[row - 1] * row
        return [
            *(
                torch.cat([x, y.int(), nothing], -1),
                torch.stack([x, y], 1),
                x.repeat(2, 1, 2, 3),
                rows,
            ),
            *(x.roll(2), x.roll((1, -7), (0, 2)), x.tril(), x.triu(2), x.tril(-1)),
            *(
                F.pad(x, (1, 2, 0, 1), value=3),
                F.pad(x, (-1, 2)),
                F.pad(x, (2, 1, 1, 3), "reflect"),
            ),
            *(F.pad(x, (0, 7), "replicate"), x.select_scatter(y[:, 0], 1, -2)),
            *(x.slice_scatter(y[..., :2], 2, 1, 3), x.slice_scatter(y[..., :2], 2, 1, 6, 3)),
            *(F.pixel_shuffle(x.transpose(0, 1), 2), x.rot90()),
        ]

    check(f, torch.randn(3, 4, 6), 3 * torch.randn(3, 4, 6), torch.empty(0))


def test_fills(check):
    def f(x):
        here = {"device": x.device}
        return [
            *(
                torch.zeros(2, 3, **here),
                torch.ones(2, dtype=torch.int8, **here),
                torch.eye(2, 3, **here),
            ),
            *(torch.full((2,), value, **here) for value in (True, 2**60 + 1, 0.1)),
            *(torch.ones_like(x), torch.full_like(x, 2.7, dtype=torch.int32), x.new_zeros(4)),
            *(x.new_full((1, 2), 5), x.clone().fill_(x[0]), torch.tensor([1.0, 2.0], **here) * 2),
            *(
                torch.arange(*bounds, **here)
                for bounds in ((5,), (7, -3, -4), (0.5, 2, 0.3), (3, 3))
            ),
        ]

    check(f, torch.randn(3, dtype=torch.float64))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_linspace(check, dtype):
    ranges = (0, 1, 7), (3.5, -2, 40), (2, 5, 2), (4, 9, 1), (0, 1, 0), (1, INF, 4), (NAN, 1, 3)
    check(
        lambda x: [torch.linspace(*r, dtype=dtype, device=x.device) for r in ranges], torch.ones(1)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_reductions(check, dtype):
    def f(x):
        return [
            *(
                x.sum(),
                x.sum((2, 0), keepdim=True),
                x.sum(1, dtype=torch.float64),
                x.prod(1),
                x.mean(-1),
            ),
            *(
                x.amax((0, 1)),
                x.amin(),
                x.max(),
                *x.min(1),
                *x.max(0, keepdim=True),
                *x.aminmax(dim=1),
            ),
            *(x.argmax(), x.argmin(2, keepdim=True), x.var(), x.std((0, 2), correction=0)),
            *torch.var_mean(x, 1, keepdim=True),
            *torch.std_mean(x, 0),
            *(torch.linalg.vector_norm(x, order, 1) for order in (2, 1, 0, 3, -1, INF, -INF)),
            *(
                x.logsumexp((0, 2)),
                x.cumsum(1),
                x.cumprod(-1),
                F.normalize(x),
                F.mse_loss(x, x.flip(0)),
            ),
            aten._safe_softmax(x.masked_fill(x[..., :1] > 0, -INF), 2),
        ]

    check(f, torch.randn(3, 4, 5).to(dtype))


def normalisations(x, weight, bias, mean, variance):
    return [
        F.batch_norm(x, mean, variance, weight, bias, training=False),
        F.batch_norm(x, None, None, weight, None, training=True),
        F.instance_norm(x, weight=weight, bias=bias),
        F.group_norm(x, 2, weight, bias),
        F.group_norm(x, 3),
        F.layer_norm(x, (6,), weight, bias),
        F.layer_norm(x, (4, 6), eps=0.1),
    ]


def test_normalisations_and_their_gradients(check):
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((2, 6, 4, 6), 6, 6)]
    check(normalisations, *leaves, torch.randn(6), torch.rand(6) + 0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_normalisations_that_update_statistics(check, dtype):
    def f(x, weight, bias, mean, variance):
        tracked = F.batch_norm(x, mean, variance, weight, bias, training=True, momentum=0.3)
        return [tracked, F.rms_norm(x, (6,), weight), F.group_norm(x, 2), F.layer_norm(x, (6,))]

    check(f, torch.randn(2, 6, 4, 6).to(dtype), *(torch.rand(6).to(dtype) + 0.5 for _ in range(4)))


def test_matrix_products_and_their_gradients(check):
    def f(a, b, v):
        return [
            *(a[0] @ b[0], a @ b, a[0] @ v, v @ v, a @ b[0], F.linear(a, b[0].t(), b[1, 0])),
            torch.addmm(b[0, 0], a[0], b[0], beta=0.5, alpha=2),
            torch.baddbmm(b[:, :1], a, b, beta=0),
            torch.addmv(a[0, :, 0], a[1], v, alpha=-1),
            torch.einsum("bik,bkj->ij", a, b),
        ]

    check(f, *(torch.randn(shape, requires_grad=True) for shape in ((2, 3, 4), (2, 4, 5), 4)))


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_convolutions(check, axes):
    forward, transposed = getattr(F, f"conv{axes}d"), getattr(F, f"conv_transpose{axes}d")

    def f(x, w, bias):
        return [
            forward(x, w),
            forward(x, w, bias, stride=2, padding=(1, 2, 0)[:axes]),
            forward(x, w[:, :2], bias, dilation=2, padding=1, groups=2),
            forward(x, w[:, :1], groups=4, padding="same"),
            transposed(x, w, bias, padding=1),
            transposed(x, w, stride=2, padding=1, output_padding=1),
            transposed(x, w[:, :2], bias, stride=(4, 2, 3)[:axes], dilation=2, groups=2),
        ]

    x = torch.randn(2, 4, *(6, 5, 4)[:axes])
    check(f, x, torch.randn(4, 4, *(3, 2, 3)[:axes]), torch.randn(4))


def test_transposed_convolution_spreads_a_nan_as_eager_does(check):
    x = torch.randn(1, 2, 5, 5)
    x[0, 1, 2, 3] = NAN
    check(lambda x, w: [F.conv_transpose2d(x, w, stride=2)], x, torch.randn(2, 3, 3, 3))


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_pools(check, axes):
    average, largest = getattr(F, f"avg_pool{axes}d"), getattr(F, f"max_pool{axes}d")
    adaptive_average = getattr(F, f"adaptive_avg_pool{axes}d")
    adaptive_largest = getattr(F, f"adaptive_max_pool{axes}d")

    def f(x, masked):
        return [
            *(average(x, 2), average(x, 3, 2, 1, True), average(x[0], 3, 2, 1, False, False)),
            *largest(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            *largest(masked, 3, 1, 1, 2, return_indices=True),
            *(adaptive_average(x, size) for size in (1, 2, (3, 9, 4)[:axes])),
            *adaptive_largest(masked, 4, return_indices=True),
        ]

    x = torch.randn(2, 2, *(8, 6, 7)[:axes])
    check(f, x, x.masked_fill(x < 1, -INF))


def test_attention_in_the_forms_that_cuda_takes():
    """Traced on the CPU, where only Balun can run them."""

    def f(q, k, v, bias):
        return [
            aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True, scale=0.2)[0],
            aten._scaled_dot_product_efficient_attention(q, k, v, bias, False, 0.0, True)[0],
            aten._scaled_dot_product_cudnn_attention(q, k, v, bias, False, scale=0.3)[0],
        ]

    q, k, v, bias = (torch.randn(2, 3, 8, 8) for _ in range(4))
    attend = partial(F.scaled_dot_product_attention, q, k, v)
    causal = torch.full((8, 8), -INF).triu(1)
    expected = [attend(causal, scale=0.2), attend(bias + causal), attend(bias, scale=0.3)]
    compiled = torch.compile(f, backend="balun", options={"strict": True, "reference": True})
    torch.testing.assert_close(compiled(q, k, v, bias), expected)


def test_max_pool_points_to_the_first_tie_but_the_last_nan(check):
    x = torch.randint(3, (1, 3, 9, 9)).float().masked_fill(torch.rand(9, 9) < 0.15, NAN)
    check(lambda x: [F.max_pool2d(x, k, 2, 1, return_indices=True)[1] for k in (3, 5)], x)


def test_inverse_hyperbolic_functions_at_every_scale(check):
    x = torch.tensor([1e-30, 1e-4, 1.0001, 1e9, 2e18, 1e25, 3e38])
    check(lambda x: [x.asinh() / x.clamp(max=1), x.acosh(), x.hypot(x / 2) / x], torch.cat([x, -x]))


def test_average_pool_with_a_given_divisor(check):
    check(lambda x: [F.avg_pool2d(x, 3, 2, 1, divisor_override=5)], torch.randn(1, 2, 7, 6))


def test_reading_through_indices(check):
    def f(x, rows, columns, wrapping):
        return [
            *(x[wrapping], x[:, rows], x[rows, :, columns], x[:, rows[:, None], columns.int()]),
            *(x.index_select(2, columns), x.take(wrapping), F.embedding(rows[None], x[0]).relu()),
            x.gather(1, rows.expand(2, 3, 3)),
            x.take_along_dim(x.argmax(2, keepdim=True), 2),
            *(F.interpolate(x[None], scale_factor=scale) for scale in (2, 0.7)),
            F.interpolate(x[None], (7, 9), mode="nearest-exact"),
            F.interpolate(x[None], (7, 9), mode="bilinear"),
        ]

    indices = (torch.tensor(values) for values in ([3, 0, 3], [5, 1, 2], [[-1, 0], [-4, 3]]))
    check(f, torch.randn(4, 5, 6), *indices)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_resizing_between_convolutions(check, layout):
    def f(x, w):
        y = F.conv2d(x, w)
        larger = [F.interpolate(y, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")]
        return [F.conv2d(sum(larger), w), F.pad(x, (3, 2, 1, 2), mode="reflect")]

    check(f, torch.randn(2, 16, 5, 19).contiguous(memory_format=layout), torch.randn(16, 16, 1, 1))


def test_writing_through_indices(check):
    def f(x, rows, columns, source):
        masked = x.clone()
        masked[:, x[0] > 0] = 7
        return [
            *(x.index_fill(0, rows - 4, 2), x.index_copy(1, columns, source), masked),
            x.index_add(1, rows, source, alpha=0.5),
            x.index_put((rows, columns), source[0]),
            x.index_put((rows, rows), source[0], accumulate=True),
            x.scatter(1, columns.expand(3, 3), source),
            x.scatter(0, rows[None], -1),
            x.scatter_add(1, rows.expand(2, 3), source),
        ]

    rows, columns = torch.tensor([3, 0, 3]), torch.tensor([4, 1, 2])
    check(f, torch.randn(4, 5), rows, columns, torch.randn(4, 3))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_likelihoods_and_their_gradients(check, reduction):
    def f(x, target, weight):
        return [
            F.cross_entropy(x[:, :, 0, 0], target[:, 0, 0], reduction=reduction),
            F.cross_entropy(x, target, weight, ignore_index=2, reduction=reduction),
            F.nll_loss(x[0, :, 0, 0], target[0, 0, 0], weight, reduction=reduction),
        ]

    target = torch.randint(5, (6, 2, 3))
    target[1, 0, 0] = 2
    check(f, torch.randn(6, 5, 2, 3, requires_grad=True), target, torch.rand(5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention(check, dtype):
    attend = F.scaled_dot_product_attention

    def f(q, k, v, mask):
        return [
            *(attend(q, k, v), attend(q, k, v, is_causal=True, scale=0.2), attend(q, k, v, mask)),
            attend(q, k[:, :2], v[:, :2], enable_gqa=True),
        ]

    mask = torch.rand(5, 7) > 0.3
    mask[2] = False
    check(f, *(torch.randn(2, 4, length, 8).to(dtype) for length in (5, 7, 7)), mask)
