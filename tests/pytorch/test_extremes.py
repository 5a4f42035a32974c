"""Compiled kernels on values whose squares, sums or products leave the range of float32."""

import torch
import torch.nn.functional as F

from balun.tools.correctness import assert_right

SCALES = 3e38, 1e37, 1e30, 2e19, 1e-20, 1e-30, 1e-36, 1e-41


def compiled(function):
    return torch.compile(function, backend="balun", options={"strict": True})


def at_each_scale(shape, device, scales=SCALES):
    for scale in scales:
        x = 2 * torch.rand(shape, device=device) - 1
        yield scale * x
        yield scale * (1 + x / 100)


def test_statistics_and_norms(device):
    def f(x):
        return [
            *(x.std(0), x.std(2), x.var(2), F.layer_norm(x, (50,)), F.group_norm(x, 2)),
            F.batch_norm(x.transpose(0, 2), None, None, training=True),
        ]

    fast = compiled(f)
    for x in at_each_scale((4, 4, 50), device):
        assert_right(f, fast, x)


def gradient_of(norm):
    @torch.enable_grad()
    def gradient(x, slope):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(norm(x), x, slope)

    return gradient


def test_a_norms_rounding_errors_cancel_in_its_mean(device):
    x = 100 * torch.randn(16, 1 << 16, device=device)
    y = compiled(lambda x: F.layer_norm(x, x.shape[1:]))(x)
    assert y.double().mean(1).abs().max() < 4e-9  # With a bias it is 2e-8.


def test_layer_norm_gradient_in_float16(device):
    def f(x):
        return F.layer_norm(x, x.shape[1:])

    x, slope = torch.randn(2, 3, 2048, device=device)
    assert_right(gradient_of(f), gradient_of(compiled(f)), (5000 * x).half(), (100 * slope).half())


def test_batch_norm_gradient(device):
    """Eager works in double on an input that is not contiguous."""

    def f(x):
        return F.batch_norm(x.transpose(0, 2), None, None, training=True)

    fast, slope = compiled(f), torch.randn(50, 4, 4, device=device)
    for x in at_each_scale((4, 4, 50), device, (1e35, 1e30, 2e19, 1, 1e-30)):
        assert_right(gradient_of(f), gradient_of(fast), x, slope)


def test_formulas_whose_steps_leave_the_range(device):
    def f(large, tiny):
        return large.add(large, alpha=-1.5), large.sub(large, alpha=1.5), tiny.sinh()

    x = torch.rand(40, device=device)
    assert_right(f, compiled(f), 3e38 * x, 1e-43 * x)
