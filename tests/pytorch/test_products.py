"""Products and convolutions of awkward layouts. Small integers make every type's answer exact."""

import pytest
import torch
import torch.nn.functional as F

import balun


def integers(*shape, dtype):
    return torch.randint(-2, 3, shape).to(dtype)


def products(a, w, heads, image):
    return (
        a[:, 1:67] @ w[:, 3:69].T,  # Pairs of bfloat16 that start at odd places.
        a[::2, :64] @ w[:, :64].T,
        a[:1].expand(20, 70) @ w.T,
        a.flip(0) @ w.T.flip(0),
        a[:, :1].expand(33, 70) @ w.T,
        heads.transpose(1, 2).flatten(2) @ w[:, :48].T,
        torch.einsum("nchw,oc->nohw", image, w[:, :10]),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_operands_are_read_where_they_lie(dtype):
    shapes = (33, 70), (100, 70), (2, 3, 11, 16), (3, 10, 7, 7)
    inputs = [integers(*shape, dtype=dtype) for shape in shapes]
    compiled = torch.compile(products, backend="balun", options={"strict": True})
    torch.testing.assert_close(compiled(*inputs), products(*inputs), rtol=0, atol=0)


def convolutions(image, last, filters):
    return (
        F.conv2d(image, filters, padding=1),
        F.conv2d(image, filters[:6, :20], stride=2, groups=2),
        F.conv2d(last, filters.contiguous(memory_format=torch.channels_last), padding=1),
        F.conv_transpose2d(last, filters[:40], stride=2),
    )


def test_bfloat16_convolutions():
    image, filters = (integers(*s, dtype=torch.bfloat16) for s in [(2, 40, 9, 35), (48, 40, 3, 3)])
    inputs = image, image.contiguous(memory_format=torch.channels_last), filters
    compiled = torch.compile(convolutions, backend="balun", options={"strict": True})
    exact = [y.bfloat16() for y in convolutions(*(x.float() for x in inputs))]
    torch.testing.assert_close(compiled(*inputs), exact, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: (a @ b.mT).relu(), [(2, 199, 301), (2, 203, 301)]),
        (lambda x, w: torch.conv2d(x, w, None, 2, 1), [(2, 17, 21, 23), (19, 17, 3, 3)]),
    ],
)
def test_float64_products_of_several_blocks(function, shapes):
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    inputs[0].view(-1)[-1] = torch.inf
    with balun.record() as recording:
        result = torch.compile(function, backend="balun", options={"strict": True})(*inputs)
    assert "contract, float64" in str(recording.segments[0].report)
    torch.testing.assert_close(result, function(*inputs), rtol=1e-12, atol=1e-12)


def test_a_deep_product_of_offset_numbers_is_as_accurate_as_eagers():
    layer, x = torch.nn.Linear(8192, 512), torch.rand(128, 8192) + 100
    with torch.no_grad():
        exact = F.linear(x.double(), layer.weight.double(), layer.bias.double())
        error = torch.compile(layer, backend="balun")(x) - exact
    # Rounding in runs of 384 products gives 2.0e-5, and in runs of 1024, 3.3e-5.
    assert error.square().mean().sqrt() < 2.6e-5


@pytest.mark.parametrize(
    ("image", "filters", "stride", "layout"),
    [
        pytest.param((1, 300, 18, 34), 32, 1, torch.contiguous_format, id="Winograd along rows"),
        pytest.param((4, 300, 14, 14), 64, 1, torch.channels_last, id="Winograd along channels"),
        pytest.param((1, 300, 3, 256), 16, 2, torch.contiguous_format, id="direct along rows"),
        pytest.param((1, 300, 9, 9), 32, 2, torch.channels_last, id="direct along channels"),
        pytest.param((1, 300, 18, 34), 2, 1, torch.contiguous_format, id="direct in stacks"),
    ],
)
def test_a_deep_convolution_is_as_accurate_as_eagers(image, filters, stride, layout):
    x, w = torch.randn(image).contiguous(memory_format=layout), torch.randn(filters, 300, 3, 3)
    result = torch.compile(lambda x, w: F.conv2d(x, w, None, stride), backend="balun")(x, w)
    exact = F.conv2d(x.double(), w.double(), None, stride)
    # Eager has 2.3e-7 and short runs up to 2.7e-7. One run over all the channels has over 5e-7.
    assert (result - exact).norm() < 3.6e-7 * exact.norm()
