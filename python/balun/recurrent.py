"""Keeps nn.LSTM, nn.GRU and nn.RNN whole while PyTorch traces them, as the operator balun::rnn.

PyTorch's own tracing unrolls every step. Its rules for that serve only tracers, so replacing them
leaves eager as it is. Wherever Balun does not compile the operator, it calls PyTorch's layers.
"""

from functools import partial
from typing import Any

import torch
import torch._decomp.decompositions  # Registers the rules that are replaced.
import torch._dynamo
from torch import Tensor
from torch._C import DispatchKey
from torch.library import custom_op

Tensors = list[Tensor]
NETWORK = (
    "str cell, Tensor input, Tensor[] hx, Tensor[] params, bool has_biases, int num_layers, "
    "bool bidirectional"
)


def in_pytorch(cell: str, x: Tensor, states: Tensors, weights: Tensors, *form: Any) -> Tensors:
    biased, layers, bidirectional = form
    hx = states if cell == "lstm" else states[0]
    train = torch.is_grad_enabled()
    results = getattr(torch, cell)(x, hx, weights, biased, layers, 0.0, train, bidirectional, False)
    return [result.contiguous() for result in results]


def gradients_in_pytorch(
    cell: str, x: Tensor, states: Tensors, weights: Tensors, *rest: Any
) -> Any:
    # An operator runs with autograd switched off in the dispatcher.
    keys = torch._C._dispatch_tls_local_exclude_set().remove(DispatchKey.AutogradFunctionality)
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, keys), torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in (x, *states, *weights)]
        split = 1 + len(states)
        results = in_pytorch(cell, leaves[0], leaves[1:split], leaves[split:], *rest[:-1])
        gradients = torch.autograd.grad(results, leaves, rest[-1])
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in gradients]


rnn = custom_op("balun::rnn", in_pytorch, mutates_args=(), schema=f"({NETWORK}) -> Tensor[]")
rnn_backward = custom_op(
    "balun::rnn_backward",
    gradients_in_pytorch,
    mutates_args=(),
    schema=f"({NETWORK}, Tensor[] gradients) -> Tensor[]",
)


@rnn.register_fake
def result_types(_: str, x: Tensor, states: Tensors, __: Tensors, *form: Any) -> Tensors:
    output = x.new_empty(*x.shape[:2], states[0].shape[2] * (2 if form[-1] else 1))
    return [output, *(state.new_empty(state.shape) for state in states)]


@rnn_backward.register_fake
def gradient_types(_: str, x: Tensor, states: Tensors, weights: Tensors, *__: Any) -> Tensors:
    return [tensor.new_empty(tensor.shape) for tensor in (x, *states, *weights)]


def save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    ctx.cell, x, states, weights, *ctx.form = inputs
    ctx.save_for_backward(x, *states, *weights)


def differentiate(ctx: Any, gradients: Tensors) -> tuple[Any, ...]:
    saved, split = list(ctx.saved_tensors), len(gradients)
    found = rnn_backward(ctx.cell, saved[0], saved[1:split], saved[split:], *ctx.form, gradients)
    return None, found[0], found[1:split], found[split:], None, None, None


rnn.register_autograd(differentiate, setup_context=save_operands)


def trace_layers(cell: str, x: Tensor, hx: Any, weights: Tensors, *form: Any) -> tuple[Tensor, ...]:
    biased, layers, dropout, train, bidirectional, batch_first = form
    states = list(hx) if cell == "lstm" else [hx]
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        # On the CPU, eager's GRU keeps the type of its state.
        kept = torch.promote_types(states[0].dtype, torch.get_autocast_dtype(x.device.type))
        dtype = kept if cell == "gru" and x.is_cpu else torch.get_autocast_dtype(x.device.type)
        x, states, weights = (
            x.to(dtype),
            [s.to(dtype) for s in states],
            [w.to(dtype) for w in weights],
        )
    x = x.transpose(0, 1) if batch_first else x

    # Dropout draws PyTorch's random numbers, so it comes between operators of one layer each.
    parts = layers if dropout and train else 1
    count, finals = len(weights) // parts, []
    for part in range(parts):
        x = torch.dropout(x, dropout, train) if part else x
        own = [state.chunk(parts)[part] for state in states], weights[part * count :][:count]
        x, *final = rnn(cell, x, *own, biased, layers // parts, bidirectional)
        finals.append(final)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


OPERATORS = {
    cell: getattr(torch.ops.aten, cell).input for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")
}
UNROLLING = {cell: dict(operator.py_kernels) for cell, operator in OPERATORS.items()}


def allow_rnn(allowed: bool) -> None:
    torch._dynamo.config.allow_rnn = allowed
    for cell, operator in OPERATORS.items():
        for key in (DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd):
            operator.py_kernels[key] = (
                partial(trace_layers, cell) if allowed else UNROLLING[cell][key]
            )
        operator._dispatch_cache.clear()
