"""The operators that PyTorch's samples never bring to Balun, and that no other test names."""

import re
from operator import getitem

import pytest
import torch
import torch._inductor.inductor_prims  # Defines prims.fma.
from torch import fx

import balun
from balun.options import Options
from balun.partition import compile_graph

aten, prims = torch.ops.aten, torch.ops.prims
X, W = torch.linspace(-2, 3, 24).view(4, 6).sin(), torch.linspace(0.5, 2, 6)
INTEGERS = torch.arange(-3, 4)


def operators_in(recording):
    return set(re.findall(r"(\w+)\(", "".join(s.report["program"] for s in recording.segments)))


def run_as_it_is(operator, arguments, like):
    """Tracing would respell most of these. `like` has the types of the first results."""
    graph, tensors = fx.Graph(), [x for x in arguments if torch.is_tensor(x)]

    def typed(node, value):
        node.meta["val"] = value
        return node

    operands = [
        typed(graph.placeholder(f"x{i}"), x) if torch.is_tensor(x) else x
        for i, x in enumerate(arguments)
    ]
    results = [typed(graph.call_function(operator, tuple(operands)), like)]
    if not torch.is_tensor(like):
        results = [
            typed(graph.call_function(getitem, (*results, i)), y) for i, y in enumerate(like)
        ]
    # A bare view would be left to PyTorch.
    graph.output(
        [typed(graph.call_function(aten.clone.default, (y,)), y.meta["val"]) for y in results]
    )
    with balun.record(sources=True) as recording:
        options = Options(strict=True, reference=True)
        results = compile_graph(options, fx.GraphModule({}, graph), None)(tensors)
    assert operator.__name__.partition(".")[0] in operators_in(recording)
    return results[0] if torch.is_tensor(like) else results


@pytest.mark.parametrize(
    ("operator", "arguments"),
    [
        (aten.__lshift__.Scalar, (INTEGERS, 3)),
        (aten.__rshift__.Tensor, (INTEGERS * 9, INTEGERS.abs())),
        (aten.true_divide.Tensor, (INTEGERS, INTEGERS.flip(0))),
        (aten.hardshrink.default, (X, 0.3)),
        (aten.softshrink.default, (X, 0.3)),
        (aten.reshape.default, (X.T, [3, -1])),
        (aten.unsafe_split.Tensor, (X, 4, 1)),
        (aten.split_with_sizes.default, (X, [1, 3])),
        (aten._fused_rms_norm.default, (X, [6], W, 0.1)),
        (aten.native_batch_norm.default, (X, W, -W, None, None, True, 0.1, 0.01)),
        (aten._native_batch_norm_legit.no_stats, (X, W, -W, True, 0.1, 0.01)),
        (prims.convert_element_type.default, (X, torch.float16)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_against_eager(operator, arguments):
    expected = operator(*arguments)
    torch.testing.assert_close(
        run_as_it_is(operator, arguments, expected), expected, equal_nan=True
    )


@torch.no_grad()
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_fused_cells(name):
    """Eager has these on CUDA alone."""
    cell = (torch.nn.LSTMCell if name == "lstm" else torch.nn.GRUCell)(6, 5)
    h, c = torch.randn(2, 4, 5)
    state, expected = (c, cell(X, (h, c))) if name == "lstm" else (h, [cell(X, h)])
    arguments = X @ cell.weight_ih.T, h @ cell.weight_hh.T, state, cell.bias_ih, cell.bias_hh
    operator = getattr(aten, f"_thnn_fused_{name}_cell").default
    torch.testing.assert_close(run_as_it_is(operator, arguments, expected), expected)


def test_fused_multiply_add():
    fma = prims.fma.default
    torch.testing.assert_close(run_as_it_is(fma, (X, W, X), X), X * W + X)


def test_the_number_of_elements():
    text = "balun 1\nsize n\ninput x: f32[n, 6]\noutput zeros([sym_numel(x)])"
    assert balun._core.infer(text, "cpu", {"n": 7}) == [("f32", (42,))]


def test_arithmetic_on_sizes():
    def f(x):
        rows, columns = x.shape
        low, high = torch.sym_min(rows, columns), torch.sym_max(rows, columns)
        return (
            torch.add(low / high * x, x, alpha=torch.sym_sqrt(rows))
            + (columns / 2) ** 1.5
            + x.numel()
        )

    options = {"strict": True, "reference": True}
    compiled = torch.compile(f, backend="balun", options=options, dynamic=True)
    with balun.record(sources=True) as recording:
        for x in (X, torch.rand(9, 2)):
            torch.testing.assert_close(compiled(x), f(x))
    assert {"sym_min", "sym_max", "sym_truediv", "sym_sqrt", "sym_pow"} <= operators_in(recording)
