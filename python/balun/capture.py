"""Traces a model for export: its tensors in a flat list, and the sizes that may vary."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from balun import _core, recurrent
from balun.ranges import allowed_ranges

KeyPath = list[Any]  # The keys and indices that lead to a tensor.
Axes = dict[int, Dim]


def key_path(keys: Sequence[Any]) -> KeyPath:
    return [getattr(key, fields(key)[0].name) for key in keys]


def positional_names(function: Callable[..., Any]) -> list[str]:
    if inspect.isbuiltin(function):
        return []
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


class Flat(torch.nn.Module):
    """A model as a function from tensors to tensors. Its other arguments stay as they are."""

    def __init__(self, model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]):
        super().__init__()
        self.model = getattr(model, "__self__", model)  # A method's weights are its module's.
        names = positional_names(getattr(model, "forward", model))
        names += [f"input{i}" for i in range(len(names), len(args))]
        arguments = dict(zip(names, args, strict=False))
        leaves, structure = pytree.tree_flatten_with_path(
            pytree.tree_map_only(np.ndarray, torch.tensor, (arguments, dict(kwargs)))
        )
        found = [(key_path(keys[1:]), x) for keys, x in leaves if isinstance(x, Tensor)]
        self.input_paths = [path for path, _ in found]

        # Closures, because torch.export would take attributes for the model's own.
        def call(tensors: Sequence[Tensor]) -> Any:
            rest = iter(tensors)
            values = (next(rest) if torch.is_tensor(x) else x for _, x in leaves)
            positional, keywords = structure.unflatten(values)
            return model(*positional.values(), **keywords)

        output_paths: list[KeyPath] = []
        self.call = call
        self.examples = lambda: [x for _, x in found]
        self.output_paths = lambda: output_paths

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        held = [(module, dict(module._buffers)) for module in self.modules()]
        results = []
        for keys, y in pytree.tree_flatten_with_path(self.call(tensors))[0]:
            if isinstance(y, Tensor):
                self.output_paths().append(key_path(keys))
                results.append(y)
            elif y is not None:
                raise _core.Unsupported(
                    f"Balun cannot export a model whose result{pytree.keystr(keys)} is of type "
                    f"{type(y).__name__}: only tensors and None can be returned"
                )
        return write_back(held, results)


def write_back(
    held: list[tuple[torch.nn.Module, dict[str, Any]]], ys: list[Tensor]
) -> list[Tensor]:
    """Turns ``self.buffer = ...`` into a copy. torch.export silently drops it in a submodule."""
    copies = []
    for module, buffers in held:
        for name, new in module._buffers.items():
            if new is (old := buffers.get(name)):
                continue
            if old is None or new is None or (old.shape, old.dtype) != (new.shape, new.dtype):
                raise _core.Unsupported(f"Balun cannot export a change to the shape of '{name}'")
            copies.append((old, new.clone()))
        module._buffers.update(buffers)
    ys = [y.clone() for y in ys] if copies else ys
    for old, new in copies:
        old.copy_(new)
    return ys


def variable_axes(axes: Mapping[Any, Any], names: list[str], examples: list[Tensor]) -> list[Axes]:
    """Each input's, from ``{axis: size}`` for them all and ``{input: {axis: size}}`` for one."""
    for key in axes:
        if key not in names and not any(key in range(-x.ndim, x.ndim) for x in examples):
            raise ValueError(f"axes has the key {key!r}, which is no axis and none of {names}")
    dims: dict[str, Dim] = {}
    result = []
    for name, x in zip(names, examples, strict=True):
        chosen = {axis: size for axis, size in axes.items() if axis in range(-x.ndim, x.ndim)}
        own = axes.get(name, {})
        if not isinstance(own, Mapping) or any(axis not in range(-x.ndim, x.ndim) for axis in own):
            raise ValueError(f"axes[{name!r}] must map some of its {x.ndim} axes to sizes")
        found = {}
        for axis, size in (*chosen.items(), *own.items()):
            dim = Dim(size, min=1) if isinstance(size, str) and size.isidentifier() else size
            if type(dim) is not Dim:
                raise ValueError(f"a size must be a name or a plain torch.export.Dim, not {size!r}")
            found[axis % x.ndim] = dims.setdefault(dim.__name__, dim)
        result.append(found)
    return result


def example_for(x: Tensor, axes: Axes) -> Tensor:
    """A row-major copy. PyTorch takes a size of 1 for a constant, so such an axis is repeated."""
    repeats = [1] * x.ndim
    for axis, dim in axes.items():
        repeats[axis] = max(dim.min, min(dim.max, 5)) if x.shape[axis] == 1 else 1
        if not dim.min <= repeats[axis] * x.shape[axis] <= dim.max:
            raise ValueError(f"the example's {dim.__name__}, {x.shape[axis]}, is out of its range")
    return x.detach().repeat(repeats).clone(memory_format=torch.contiguous_format)


def trace(flat: Flat, axes: list[Axes]) -> tuple[ExportedProgram, dict[str, tuple[int, int]]]:
    """The model's graph, and the range of each variable size."""
    examples = tuple(map(example_for, flat.examples(), axes))
    shapes = (tuple(dict.fromkeys(own, Dim.AUTO) for own in axes),) if any(axes) else None
    exported = torch.export.export(flat, examples, dynamic_shapes=shapes, strict=False)
    inputs = exported.graph.find_nodes(op="placeholder")[-len(axes) :]
    traced = [
        (dim, node.meta["val"].shape[axis])
        for node, own in zip(inputs, axes, strict=False)
        for axis, dim in own.items()
    ]
    return exported, allowed_ranges(traced)


@contextmanager
def tracing() -> Iterator[None]:
    before = torch._dynamo.config.allow_rnn
    recurrent.allow_rnn(True)
    try:
        with torch.no_grad(), warnings.catch_warnings():
            # PyTorch says this of its own recurrent layers.
            warnings.filterwarnings("ignore", r"The tensor attributes \S*_flat_weights")
            yield
    finally:
        recurrent.allow_rnn(before)
