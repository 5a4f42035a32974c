"""``balun.export``: writes a traced model as one program, for the C library to save."""

import json
import operator
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch.aot_autograd import aot_export_module
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from balun import _core
from balun.capture import Flat, trace, tracing, variable_axes
from balun.decompositions import DECOMPOSITIONS
from balun.partition import belongs_to_pytorch, is_random
from balun.repairs import weigh_both_pixels
from balun.segment import TF32_CONVOLUTION, TF32_MATMUL, cuda_switches
from balun.translate import Prober, literal_dtype, statement

# It only repeats what tracing has established.
TYPE_ASSERTION = torch.ops.aten._assert_tensor_metadata.default


class Names:
    """Names that the text form can spell, each given out once."""

    def __init__(self) -> None:
        self.taken = {"none", "true", "false", "inf", "nan"}

    def fresh(self, *parts: Any) -> str:
        stem = re.sub(r"\W|^(?=\d)", "_", "_".join(map(str, parts))[-100:] or "_", flags=re.ASCII)
        name, count = stem, 0
        while name in self.taken:
            name = f"{stem}_{(count := count + 1)}"
        self.taken.add(name)
        return name


def to_aten(exported: ExportedProgram) -> tuple[fx.GraphModule, dict[str, str]]:
    """The graph that ``torch.compile`` would hand over. Its first results update these inputs."""
    values = [node.meta["val"] for node in exported.graph.find_nodes(op="placeholder")]
    module, signature = aot_export_module(
        exported.graph_module, values, trace_joint=False, decompositions=DECOMPOSITIONS
    )
    weigh_both_pixels(module.graph)  # type: ignore[union-attr]
    return module, dict(signature.user_inputs_to_mutate)  # type: ignore[return-value, arg-type]


def operators_of(graph: fx.Graph) -> list[fx.Node]:
    """Raises Unsupported at the first that would need PyTorch."""
    calls = [n for n in graph.nodes if n.op == "call_function" and n.target is not TYPE_ASSERTION]
    prober = Prober()
    for node in calls:
        try:
            if node.target is not operator.getitem:  # Which is probed with what it picks from.
                prober.device_for(node)
        except _core.Unsupported as error:
            target = node.args[1] if str(node.target) == "with_effects" else node.target
            reason = f"{belongs_to_pytorch(node) or error}"
            raise _core.Unsupported(
                f"Balun cannot export {target}, which would need PyTorch: {reason}"
                + ". Was model.eval() called?" * is_random(node)
            ) from None
    return calls


class Writer:
    """The text of a program, and the weights that it uses."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.lines = ["balun 1"]
        self.spelling: dict[fx.Node, str] = {}
        self.weights: dict[str, Tensor] = {}
        self.tied: dict[tuple[Any, ...], str] = {}

    def add_input(self, name: str, x: Tensor, sizes: Mapping[int, str]) -> str:
        shape = ", ".join(sizes.get(axis) or str(size) for axis, size in enumerate(x.shape))
        self.lines.append(f"input {name}: {literal_dtype(x.dtype)}[{shape}]")
        return name

    def add_weight(self, name: str, x: Tensor) -> str:
        if x.is_meta or x.layout != torch.strided:
            raise _core.Unsupported(f"Balun cannot export {name}, which is sparse or has no data")
        key = (x.device, x.data_ptr(), x.dtype, x.shape, x.stride())
        if key not in self.tied:
            self.tied[key] = self.add_input(self.names.fresh(name), x, {})
            self.weights[self.tied[key]] = x.detach().resolve_neg().cpu().contiguous()
        return self.tied[key]

    def add_graph(
        self, exported: ExportedProgram, inputs: list[tuple[str, dict[int, str]]]
    ) -> None:
        module, updates = to_aten(exported)
        graph, calls, given = module.graph, operators_of(module.graph), iter(inputs)
        placeholders = {node.name: node for node in graph.find_nodes(op="placeholder")}
        state = {**exported.state_dict, **exported.constants}
        specs = exported.graph_signature.input_specs
        for node, spec in zip(placeholders.values(), specs, strict=True):
            if spec.kind == InputKind.USER_INPUT:
                name, sizes = next(given)
                for axis, size in sizes.items():
                    if node.meta["val"].shape[axis].node.expr.is_number:
                        raise _core.Unsupported(f"the model fixes the size {size}")
                self.spelling[node] = self.add_input(name, node.meta["val"], sizes)
            elif node.users or node.name in updates.values():
                name = str(spec.target)
                self.spelling[node] = self.add_weight(name.removeprefix("model."), state[name])
        for node in graph.find_nodes(op="get_attr"):
            self.spelling[node] = self.add_weight("constant", getattr(module, node.target))
        for node in calls:
            self.spelling[node] = self.names.fresh(node.name)
            self.lines.append(statement(node, self.spelling[node], self.spelling.__getitem__))
        results = [self.spelling[node] for node in graph.output_node().args[0]]  # type: ignore[union-attr, index]
        for result, target in zip(results, updates.values(), strict=False):
            self.lines.append(f"update {self.spelling[placeholders[target]]} = {result}")
        self.lines += [f"output {result}" for result in results[len(updates) :]]


def default_targets(examples: list[Tensor]) -> list[str]:
    gpus = {torch.cuda.get_device_capability(x.device) for x in examples if x.is_cuda}
    return ["sm_90a" if gpu == (9, 0) else "sm_{}{}".format(*gpu) for gpu in gpus]


def export(
    model: Callable[..., Any],
    example_inputs: Any,
    path: str | os.PathLike[str],
    kwargs: Mapping[str, Any],
    axes: Mapping[Any, Any],
    targets: Sequence[str],
    threads: Sequence[int],
) -> None:
    model = getattr(model, "_orig_mod", model)  # From inside torch.compile's wrapper.
    if isinstance(model, torch.jit.ScriptModule):
        raise _core.Unsupported("Balun cannot export TorchScript: pass the original module")
    if isinstance(example_inputs, Mapping):
        example_inputs, kwargs = (), {**example_inputs, **kwargs}
    elif not isinstance(example_inputs, list | tuple):
        example_inputs = (example_inputs,)
    flat, names = Flat(model, example_inputs, kwargs), Names()
    input_names = [names.fresh(*keys) for keys in flat.input_paths]
    dims = variable_axes(axes, input_names, flat.examples())
    with tracing():
        exported, ranges = trace(flat, dims)
        size_names = {name: names.fresh(name) for name in ranges}
        sizes = [{axis: size_names[dim.__name__] for axis, dim in own.items()} for own in dims]
        writer = Writer(names)
        writer.lines += [f"size {name}" for name in size_names.values()]
        writer.add_graph(exported, list(zip(input_names, sizes, strict=True)))
    norms = torch.nn.modules.batchnorm._BatchNorm
    if any(isinstance(m, norms) and m.training and m.track_running_stats for m in flat.modules()):
        warnings.warn(
            "the model is in training mode, so its batch norms will use each batch's own "
            "statistics. Call model.eval() before exporting for inference",
            stacklevel=3,
        )
    output_names, switches = Names(), cuda_switches()
    _core.save(
        "\n".join(writer.lines),
        os.fsencode(path),
        [(name, x.data_ptr(), x.nbytes) for name, x in writer.weights.items()],
        [(size_names[name], *ends) for name, ends in ranges.items()],
        list(targets) or default_targets(flat.examples()),
        list(threads),
        [
            output_names.fresh(*keys if keys and isinstance(keys[0], str) else [f"output{i}"])
            for i, keys in enumerate(flat.output_paths())
        ],
        bool(switches & TF32_MATMUL),
        bool(switches & TF32_CONVOLUTION),
        json.dumps({"arguments": flat.input_paths, "results": flat.output_paths()}, default=str),
    )
