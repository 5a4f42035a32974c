"""Cuts an ATen graph into segments for Balun, joined by a graph that PyTorch runs.

Runs of supported nodes become segments, in graph order. Views and size arithmetic belong to no
run: they float, and are repeated wherever they are used. So a segment only ever returns tensors
that own their memory, and PyTorch's own views of those give exactly eager's aliasing.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import _size_of
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import unset_fake_temporarily

from balun import _core
from balun.options import Options
from balun.recording import Fallback, active, compiling, note_fallbacks
from balun.repairs import weigh_both_pixels
from balun.segment import Segment, dense_strides
from balun.sessions import mark_frozen
from balun.translate import UPDATE, Prober, traced_size

# A segment allocates all its results first and frees its inputs last. So a large backward graph
# runs in a few parts, and the later ones reuse the memory of what was saved.
MOST_PARTS, LEAST_PART_BYTES = 8, 16 << 20


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload) and node.target.is_view


def is_random(node: fx.Node) -> bool:
    """Attention and recurrent layers are tagged as random, but are so only with dropout."""
    target = node.target
    if not isinstance(target, OpOverload) or torch.Tag.nondeterministic_seeded not in target.tags:
        return False
    defaults = {argument.name: argument.default_value for argument in target._schema.arguments}
    given = defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)
    return all(given.get(name) != 0 for name in ("dropout", "dropout_p"))


def belongs_to_pytorch(node: fx.Node) -> str | None:
    """Why an operator runs in PyTorch even when strict, if it does."""
    if "c10d" in getattr(node.target, "namespace", ""):
        return "it communicates with other processes"
    return "it draws random numbers" if is_random(node) else None


def is_vendor_routine(node: fx.Node) -> bool:
    """PyTorch's flash and cuDNN attention, for half types, which are tuned for each GPU."""
    aten = torch.ops.aten
    forms = aten._scaled_dot_product_flash_attention, aten._scaled_dot_product_cudnn_attention
    backward = (
        aten._scaled_dot_product_flash_attention_backward,
        aten._scaled_dot_product_cudnn_attention_backward,
    )
    if getattr(node.target, "overloadpacket", None) not in forms + backward:
        return False
    return bool(node.all_input_nodes[0].meta["val"].is_cuda)


def base_of(node: fx.Node) -> fx.Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def replaces_its_base(view: fx.Node) -> bool:
    """Whether a view is the only use of a tensor and covers it, so that it can own the memory."""
    base, value = view.all_input_nodes[0], view.meta["val"]
    if len(base.users) > 1 or not isinstance(value, torch.Tensor):
        return False
    shape = [traced_size(size) for size in value.shape]
    whole = math.prod(shape) == math.prod(map(traced_size, base.meta["val"].shape))
    return whole and dense_strides(shape, value) == tuple(map(traced_size, value.stride()))


def ends_of_parts(graph: fx.Graph) -> set[fx.Node]:
    """The gradients after which a backward graph starts another segment."""
    results = {base_of(node) for node in graph.output_node().all_input_nodes}
    last_use = {base_of(x): node for node in graph.nodes for x in node.all_input_nodes}
    at_stake: Counter[fx.Node] = Counter()  # Bytes that a node allocates, or is the last to need.
    for node in graph.nodes:
        if not isinstance(node.meta.get("val"), torch.Tensor):
            continue
        if node in results:
            at_stake[node] += _size_of(node)
        elif node.op == "placeholder" and node in last_use and "primals" not in node.name:
            at_stake[last_use[node]] += _size_of(node)
    limit, ends, pending = max(LEAST_PART_BYTES, at_stake.total() / MOST_PARTS), set(), 0
    for node in graph.nodes:
        pending += at_stake[node]
        if pending >= limit and node in results:
            ends.add(node)
            pending = 0
    return ends


class Partition:
    def __init__(self, options: Options, graph: fx.Graph, backward: bool) -> None:
        self.options = options
        self.steps: list[Segment | fx.Node] = []
        self.owner: dict[fx.Node, Segment] = {}
        self.floating: set[fx.Node] = set()
        self.fallbacks: list[Fallback] = []
        self.outer = fx.Graph()
        self.placed: dict[fx.Node | Segment, fx.Node] = {}
        self.prober = Prober()
        self.ends = ends_of_parts(graph) if backward else set()
        self.ended: set[Segment] = set()
        for node in graph.nodes:
            self.assign(node)
        # Emptying the list of arguments lets a backward graph free each saved tensor after use.
        arguments = self.outer.placeholder("arguments")
        for index, node in enumerate(graph.find_nodes(op="placeholder")):
            self.placed[node] = self.outer.call_function(operator.getitem, (arguments, index))
        self.outer.call_method("clear", (arguments,))
        for step in self.steps:
            self.place(step)

    def assign(self, node: fx.Node) -> None:
        if node.op == "get_attr":  # A constant is fetched where it is first used, and ends no run.
            return
        if node.op != "call_function":
            self.steps.append(node)
        elif node.target is operator.getitem:
            source = node.all_input_nodes[0]
            if source in self.owner:
                self.join(node, self.owner[source])
            elif source in self.floating:
                self.floating.add(node)
        elif is_vendor_routine(node):  # Allowed even when strict.
            reason = "it is a vendor routine, which Balun prefers to its own kernel"
            self.fallbacks.append(Fallback(str(node.target), reason))
            self.steps.append(node)
        else:
            self.assign_call(node)

    def assign_call(self, node: fx.Node) -> None:
        is_number = isinstance(node.meta.get("val"), (int, float, *torch.types.py_sym_types))
        try:
            device = self.prober.device_for(node)
        except _core.Unsupported as error:
            if reason := belongs_to_pytorch(node):
                self.fallbacks.append(Fallback(str(node.target), reason))
            elif not is_number or isinstance(node.target, OpOverload):
                self.fallbacks.append(self.options.allow(Fallback(str(node.target), str(error))))
            self.steps.append(node)
            return
        last = self.steps[-1] if self.steps else None
        running = last if isinstance(last, Segment) and last.device == device else None
        if is_number:
            self.floating.add(node)
        elif not is_view(node):
            if running is None or running in self.ended:
                self.steps.append(running := Segment(self.options, device))
            self.join(node, running)
        elif (
            running
            and self.owner.get(node.all_input_nodes[0]) is running
            and replaces_its_base(node)
        ):
            self.join(node, running)
        else:
            self.floating.add(node)

    def join(self, node: fx.Node, segment: Segment) -> None:
        self.owner[node] = segment
        segment.nodes.append(node)
        if node in self.ends:
            self.ended.add(segment)

    def place(self, step: Segment | fx.Node) -> fx.Node:
        """The node of the outer graph that stands for a segment or a node, added on first use."""
        if step not in self.placed:
            if isinstance(step, Segment):
                self.placed[step] = self.call(step)
            elif step in self.owner and step.target is UPDATE:
                self.placed[step] = self.place(step.all_input_nodes[0])
            elif step in self.owner:
                segment = self.owner[step]
                item = (self.placed[segment], len(segment.outputs))
                segment.outputs.append(step)
                with self.outer.inserting_after(item[0]):
                    self.placed[step] = self.outer.call_function(operator.getitem, item)
            else:
                self.copy_with_operands(step)
        return self.placed[step]

    def copy_with_operands(self, wanted: fx.Node) -> None:
        """Without recursion, since a loop can make a chain of thousands of views."""
        pending = [wanted]
        while pending:
            node = pending.pop()
            missing = [
                x for x in node.all_input_nodes if x not in self.placed and x not in self.owner
            ]
            if missing:
                pending += [node, *missing[::-1]]
            elif node not in self.placed:
                self.placed[node] = self.outer.node_copy(node, self.place)

    def call(self, segment: Segment) -> fx.Node:
        segment.gather(self.floating)
        arguments = []
        for node in segment.inputs:
            argument = self.place(node)
            if is_view(node) and base_of(node) in segment.updated:  # It must keep the old contents.
                argument = self.outer.call_function(torch.clone, (argument,))
            arguments.append(argument)
        return self.outer.call_function(segment.dispatch, tuple(arguments))


def move_literals(module: fx.GraphModule) -> None:
    """``x[i] = 7`` makes the 7 a CPU tensor, wherever x is. It becomes a fill on x's device."""
    aten = torch.ops.aten
    for node in module.graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        source, traced = node.args[0], node.meta["val"]
        devices = {getattr(user.meta.get("val"), "device", traced.device) for user in node.users}
        if source.op != "get_attr" or traced.dim() or len(devices) != 1 or traced.device in devices:
            continue
        with unset_fake_temporarily():
            value = getattr(module, source.target).item()
        node.target, node.args = aten.full.default, ([], value)
        node.kwargs = {"dtype": traced.dtype, "device": devices.pop()}
        node.meta["val"] = traced.new_empty((), **node.kwargs)


def compile_graph(
    options: Options, module: fx.GraphModule, _: Any, backward: bool = False
) -> Callable[[list[Any]], Any]:
    with compiling():
        move_literals(module)
        weigh_both_pixels(module.graph)
        if options.freeze:
            mark_frozen(module.graph)
        partition = Partition(options, module.graph, backward)
        forward = fx.GraphModule(module, partition.outer).forward
    fallbacks = partition.fallbacks

    def run(arguments: list[Any]) -> Any:
        if active:
            note_fallbacks(run, fallbacks)
        return forward(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
