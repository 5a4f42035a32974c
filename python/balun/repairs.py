"""Edits to a graph, where PyTorch's tracing spells a call in a way that changes eager's answer and
no decomposition can step in."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch._functorch import config as autograd_config

aten = torch.ops.aten
UNFOLD = "unfold", aten.unfold, aten.unfold.default


def max_pool1d(*arguments: Any, **keywords: Any) -> Any:
    """Eager has a kernel for when no gradient or index is wanted. Its result is contiguous."""
    y = F.max_pool1d(*arguments, **keywords)
    return y.contiguous() if torch.is_tensor(y) and y.is_cpu and not y.requires_grad else y


def keep_pools_contiguous(module: fx.GraphModule) -> None:
    """Of Dynamo's graph."""
    pools = [node for node in module.graph.nodes if node.target in (F.max_pool1d, torch.max_pool1d)]
    for node in pools:
        node.target = max_pool1d
    if pools:
        module.recompile()


def with_dense_gradients(module: fx.GraphModule) -> Any:
    """A context for aot_autograd. It would copy an output's gradient into that output's strides,
    which loses elements where windows overlap."""
    makers = (*UNFOLD, "as_strided", torch.as_strided, aten.as_strided, aten.as_strided.default)
    if not any(node.target in makers for node in module.graph.nodes):
        return nullcontext()
    return autograd_config.patch(guess_tangent_strides_as_outputs=False)


def is_written_with_gaps(node: fx.Node) -> bool:
    """aot_autograd makes a write through unfold's windows zero whatever lies outside them."""
    if node.target not in UNFOLD:
        return False
    windows, whole = (x.meta["example_value"] for x in (node, node.all_input_nodes[0]))
    written = windows.is_inference() or windows._version > 0
    return bool(written and windows.numel() < whole.numel())


def operands(node: Any, operator: Any) -> Any:
    return node.args if getattr(node, "target", None) is operator else (None, None)


def weigh_both_pixels(graph: fx.Graph) -> None:
    """Linear resizing is traced as a + (b - a) * w, which is NaN where a is infinite. Eager has
    a * (1 - w) + b * w. Only PyTorch's own spellings read pixels with _unsafe_index."""
    pixels = set(graph.find_nodes(op="call_function", target=aten._unsafe_index.Tensor))
    for total in graph.find_nodes(op="call_function", target=aten.add.Tensor) if pixels else ():
        a, product = total.args
        difference, weight = operands(product, aten.mul.Tensor)
        b, subtracted = operands(difference, aten.sub.Tensor)
        if subtracted is not a or not {a, b} <= pixels or len(difference.users) > 1:
            continue
        with graph.inserting_before(product):
            rest = graph.call_function(aten.rsub.Scalar, (weight, 1))
            share = graph.call_function(aten.mul.Tensor, (a, rest))
        rest.meta, share.meta = dict(weight.meta), dict(product.meta)
        product.args, total.args = (b, weight), (share, product)
        graph.erase_node(difference)
        pixels.add(total)
