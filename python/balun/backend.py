"""The ``torch.compile`` backend: from Dynamo's graph to ATen graphs, and those to segments."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext

from balun import _core
from balun.decompositions import DECOMPOSITIONS
from balun.options import Options
from balun.partition import compile_graph
from balun.recording import Fallback, note_fallbacks
from balun.repairs import is_written_with_gaps, keep_pools_contiguous, with_dense_gradients


def backend(
    module: fx.GraphModule,
    examples: list[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    chosen = Options.parse(mode, options or {})
    if any(map(is_written_with_gaps, module.graph.nodes)):
        reason = "it writes to a tensor that unfold's windows do not cover"
        return in_pytorch(module, chosen.allow(Fallback("graph", reason)))
    training = replace(chosen, freeze=False)
    keep_pools_contiguous(module)
    trace = aot_autograd(
        inference_compiler=partial(compile_graph, chosen),
        fw_compiler=partial(compile_graph, training),
        bw_compiler=partial(compile_graph, training, backward=True),
        # Pointwise work is free in a prologue, so the backward graph repeats it and less is saved.
        partition_fn=min_cut_rematerialization_partition,
        decompositions=DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )
    with with_dense_gradients(module):
        compiled: Callable[..., Any] = trace(module, examples)
    roles = input_roles(examples)
    if "w" not in roles:
        return compiled
    overlap = Fallback("graph", "it writes to an input that overlaps another")
    uncompiled = in_pytorch(module, overlap)

    def guarded(*arguments: Any) -> Any:
        # Dynamo reuses a graph traced on separate inputs for overlapping ones.
        if _core.conflict(arguments, roles):
            chosen.allow(overlap)
            return uncompiled(*arguments)
        return compiled(*arguments)

    return guarded


def in_pytorch(module: fx.GraphModule, fallback: Fallback) -> Callable[..., Any]:
    """Dynamo's own graph still has the in-place operators, so it gives eager's answer."""

    def run(*arguments: Any) -> Any:
        note_fallbacks(run, [fallback])
        return module(*arguments)

    return run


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
