"""The ``torch.compile`` backend: from Dynamo's graph to ATen graphs, and those to segments."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._prims_common import suggest_memory_format
from torch.utils._pytree import tree_flatten, tree_unflatten

from balun import _core
from balun.options import Options
from balun.partition import compile_graph
from balun.recording import Fallback, note_fallbacks

aten = torch.ops.aten

# Operators that the C library lacks, but that PyTorch can spell with ones that it has. Every other
# is kept whole, for the library to lower or decline.
DECOMPOSED = """
    cudnn_batch_norm native_batch_norm_backward native_layer_norm_backward
    native_group_norm_backward elu_backward hardsigmoid_backward hardswish_backward mish_backward
    softplus_backward glu_backward native_dropout_backward
    mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward
    binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss
    pixel_shuffle pixel_unshuffle channel_shuffle rot90 trace addr count_nonzero nansum
    heaviside logit sinc deg2rad rad2deg logaddexp2 special_entr special_xlog1py
    diag_embed dist linalg_cross im2col vdot
    logit_backward binary_cross_entropy_backward _prelu_kernel_backward log_sigmoid_backward
    _fused_rms_norm_backward
"""
DECOMPOSITIONS: Any = get_decompositions([getattr(aten, name) for name in DECOMPOSED.split()])


def keep_channels_last(operator: Any, position: int) -> None:
    """Give the first result the layout of one argument, as eager does on the CPU. PyTorch's
    tracing would make it contiguous."""
    usual = DECOMPOSITIONS.get(operator, lambda *_: NotImplemented)

    def decompose(*arguments: Any) -> Any:
        x = arguments[position]
        layout = suggest_memory_format(x)
        if not x.is_cpu or layout == torch.contiguous_format:
            return usual(*arguments)
        x = x.clone(memory_format=torch.contiguous_format)
        results, structure = tree_flatten(
            operator(*arguments[:position], x, *arguments[position + 1 :])
        )
        if results[0] is not None:
            results[0] = results[0].contiguous(memory_format=layout)
        return tree_unflatten(results, structure)

    DECOMPOSITIONS[operator] = decompose


keep_channels_last(aten.native_group_norm.default, 0)
keep_channels_last(aten.native_group_norm_backward.default, 1)
keep_channels_last(aten.reflection_pad3d.default, 0)
keep_channels_last(aten.replication_pad3d.default, 0)


def in_usual_layout(operator: Any) -> None:
    """Make the first result contiguous or channels-last, as eager does on the CPU. PyTorch's
    tracing would give it any order of axes that the input has."""

    def decompose(x: torch.Tensor, *arguments: Any) -> Any:
        layout = suggest_memory_format(x)
        if not x.is_cpu or x.is_contiguous(memory_format=layout):
            return NotImplemented
        return operator(x.contiguous(memory_format=layout), *arguments)

    DECOMPOSITIONS[operator] = decompose


in_usual_layout(aten._native_batch_norm_legit.no_stats)
in_usual_layout(aten._native_batch_norm_legit_functional.default)
in_usual_layout(aten._native_batch_norm_legit_no_training.default)


def backend(
    module: fx.GraphModule,
    examples: list[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    chosen = Options.parse(mode, options or {})
    training = replace(chosen, freeze=False)
    compiled: Callable[..., Any] = aot_autograd(
        inference_compiler=partial(compile_graph, chosen),
        fw_compiler=partial(compile_graph, training),
        bw_compiler=partial(compile_graph, training, backward=True),
        # Pointwise work is free in a prologue, so the backward graph repeats it and less is saved.
        partition_fn=min_cut_rematerialization_partition,
        decompositions=DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )(module, examples)
    roles = input_roles(examples)
    if "w" not in roles:
        return compiled
    overlap = Fallback("graph", "it writes to an input that overlaps another")

    def guarded(*arguments: Any) -> Any:
        # Dynamo reuses a graph traced on separate inputs for overlapping ones. Its own graph still
        # has the in-place operators, so it gives eager's answer.
        if _core.conflict(arguments, roles):
            chosen.allow(overlap)
            note_fallbacks(guarded, [overlap])
            return module(*arguments)
        return compiled(*arguments)

    return guarded


def input_roles(examples: list[Any]) -> str:
    """For each input: "w" if the graph may write to it, "r" if it only reads, "-" if no memory."""
    metadata = TracingContext.get().fw_metadata
    assert metadata is not None
    written = [info.mutates_data for info in metadata.input_info]
    if len(written) != len(examples):  # aot_autograd has merged inputs that share memory.
        written = [any(written)] * len(examples)
    return "".join(
        "rw"[w] if has_memory(x) else "-" for w, x in zip(written, examples, strict=True)
    )


def has_memory(value: Any) -> bool:
    plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return plain and value.layout == torch.strided and not (value.is_meta or value.is_nested)
