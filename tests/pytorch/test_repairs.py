"""Calls whose strides or special values PyTorch's own tracing would change."""

import pytest
import torch
import torch.nn.functional as F

from balun.tools.correctness import assert_right

INF, NAN = float("inf"), float("nan")


def interpreted(function, **settings):
    options = {"strict": True, "reference": True}
    return torch.compile(function, backend="balun", options=options, **settings)


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_eagers_strides(dynamic):
    pool = torch.nn.MaxPool1d(2)

    def f(a, b, x, volume, scores, classes):
        return [
            *(a // b, a // 2, a.div(b, rounding_mode="floor"), a.logaddexp(b), a.xlogy(b)),
            *(a.logical_and(b), a.heaviside(b), torch.special.xlog1py(a, b)),
            *(pool(x), F.max_pool1d(x, 3).exp(), torch.max_pool1d(x, 2)),
            *F.max_pool1d(x, 2, return_indices=True),
            F.interpolate(x.permute(2, 0, 1), 9),
            *(F.max_pool3d(volume, 2), F.channel_shuffle(volume.transpose(0, 1), 3)),
            F.nll_loss(scores, classes, reduction="none"),
        ]

    assert_right(
        f,
        interpreted(f, dynamic=dynamic),
        torch.rand(5, 1, 7).permute(2, 1, 0),
        torch.rand(5, 7).T,
        torch.rand(2, 8, 3).mT,
        torch.rand(4, 4, 6, 3).movedim(3, 0),
        torch.rand(2, 3, 4, 5),
        torch.randint(3, (5, 4, 2)).permute(2, 1, 0),
    )


def test_max_pool1d_keeps_the_layout_where_eager_does():
    x = torch.rand(2, 8, 3, requires_grad=True).mT
    assert interpreted(torch.nn.MaxPool1d(2))(x).stride() == F.max_pool1d(x, 2).stride()


def test_linear_resizing_of_infinities_and_huge_values():
    def f(x):
        return [
            F.interpolate(x[0, 0], 17, mode="linear"),
            F.interpolate(x[0], (9, 13), mode="bilinear"),
            F.interpolate(x, (7, 9, 13), mode="trilinear"),
        ]

    x = torch.rand(1, 2, 5, 6, 7)
    x[0, 0, 2, 3, 3] = -INF
    assert_right(f, interpreted(f), x)


def gradients_of(function):
    @torch.enable_grad()
    def gradients(*inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*leaves).sum(), leaves)

    return gradients


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_nan_reaches_the_gradient_of_a_smooth_l1_loss(reduction):
    def f(x, target):
        return F.smooth_l1_loss(x, target, reduction=reduction, beta=0.5)

    x = torch.tensor([NAN, INF, -INF, 0.1, -0.2, 3])
    assert_right(gradients_of(f), gradients_of(interpreted(f)), x, torch.zeros(6))
