"""A run of nodes as one Balun program, compiled anew for each set of sizes and layouts."""

import json
import math
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._C import _get_cudnn_enabled, _get_fp32_precision_getter
from torch._C._dynamo.guards import (  # type: ignore[attr-defined]
    _empty_strided_cpu,
    _empty_strided_cuda,
)

from balun import _core, pool, recording
from balun.options import Options
from balun.sessions import Sessions, is_frozen, is_watched
from balun.translate import DTYPES, UPDATE, statement, traced_size

TF32_MATMUL, TF32_CONVOLUTION = 1, 2
ALLOCATOR_ALIGNMENT = 64  # Bytes; the least that PyTorch's CPU and CUDA allocators give.

_core.use_tensor_type(torch.Tensor)


def cuda_switches() -> int:
    matmul = _get_fp32_precision_getter("cuda", "matmul") == "tf32"
    convolution = _get_fp32_precision_getter("cuda", "conv") == "tf32" and _get_cudnn_enabled()
    return TF32_MATMUL * matmul + TF32_CONVOLUTION * convolution


def dense_strides(shape: Sequence[int], traced: torch.Tensor) -> tuple[int, ...]:
    """Strides without gaps for ``shape``, with its axes in the order of the traced tensor's."""
    order = [
        (traced_size(stride), size != 1)
        for stride, size in zip(traced.stride(), shape, strict=True)
    ]
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (order[axis], -axis)):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    if device.type == "cpu":
        size = math.prod(shape) * dtype.itemsize
        if pool.takes(size):
            return partial(pool.tensor, size, shape, strides, dtype)
        return partial(_empty_strided_cpu, shape, strides, dtype)
    if torch.cuda.device_count() == 1:  # This quicker call can only use the current device.
        return partial(_empty_strided_cuda, shape, strides, dtype)
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


class Specialisation(NamedTuple):
    """python/extension/call.c reads the first three fields by position."""

    executable: object  # The C library's, or else a Python function of the same arguments.
    allocators: tuple[Callable[[], torch.Tensor], ...] = ()  # The outputs', then the workspace's.
    cuda_index: int = -1
    report: str = ""
    has_sources: bool = False
    fallback: recording.Fallback | None = None


class Segment:
    def __init__(self, options: Options, device: torch.device) -> None:
        self.options = options
        self.device = device
        self.target = "reference" if options.reference and device.type == "cpu" else device.type
        self.nodes: list[fx.Node] = []
        self.inputs: list[fx.Node] = []
        self.outputs: list[fx.Node] = []
        self.sessions = Sessions()
        self.locks: dict[int, threading.Lock] = {}  # By process: a fork leaves its holder behind.

    @cached_property
    def dispatch(self) -> Callable[..., Any]:
        switches = cuda_switches if self.device.type == "cuda" else None
        frozen = bytes(map(is_frozen, self.inputs))
        return _core.dispatcher(
            self.sessions.cache, self.prepare, switches, recording.active, frozen
        )

    def gather(self, floating: set[fx.Node]) -> None:
        """Take in the floating nodes that the segment uses. Whatever else it uses is an input."""
        members, pending = set(self.nodes), self.nodes[::-1]
        while pending:
            for operand in pending.pop().all_input_nodes:
                if operand not in members:
                    members.add(operand)
                    (pending if operand in floating else self.inputs).append(operand)
        self.nodes = sorted(members.difference(self.inputs))

    @cached_property
    def updated(self) -> set[fx.Node]:
        return {node.all_input_nodes[0] for node in self.nodes if node.target is UPDATE}

    @cached_property
    def text(self) -> str:
        lines = ["balun 1"]
        for node in self.inputs:
            traced = node.meta["val"]
            if not isinstance(traced, torch.Tensor):
                lines.append(f"size {node}")
                continue
            sizes = [
                size if isinstance(size, int) else f"{node}_size{axis}"
                for axis, size in enumerate(traced.shape)
            ]
            lines += [f"size {size}" for size in sizes if isinstance(size, str)]
            lines.append(f"input {node}: {DTYPES[traced.dtype]}[{', '.join(map(str, sizes))}]")
        lines += [statement(node, node.name, str) for node in self.nodes]
        lines += [f"output {node}" for node in self.outputs]
        return "\n".join(lines)

    def sizes_from(self, arguments: tuple[Any, ...]) -> dict[str, int]:
        sizes = {}
        for node, given in zip(self.inputs, arguments, strict=True):
            traced = node.meta["val"]
            if not isinstance(traced, torch.Tensor):
                sizes[node.name] = given
                continue
            # An operator that ran in PyTorch may not have given what its tracing promised.
            matches = (given.dtype, given.device, given.ndim) == (
                traced.dtype,
                self.device,
                traced.ndim,
            )
            for axis, (size, actual) in enumerate(zip(traced.shape, given.shape, strict=False)):
                if isinstance(size, int):
                    matches &= size == actual
                else:
                    sizes[f"{node}_size{axis}"] = actual
            if not matches or given.is_neg():
                raise _core.Unsupported(f"{node} is not of the type that was traced")
        return sizes

    def compile(
        self, arguments: tuple[Any, ...], switches: int, sources: bool, session: object
    ) -> Specialisation:
        on_cuda = self.device.type == "cuda"
        sizes = self.sizes_from(arguments)
        traced = [node.meta["val"] for node in self.outputs]
        if sizes:
            shapes = [shape for _, shape in _core.infer(self.text, self.target, sizes)]
        else:
            shapes = [tuple(map(traced_size, value.shape)) for value in traced]
        strides = list(map(dense_strides, shapes, traced))
        tensors = {
            node: x
            for node, x in zip(self.inputs, arguments, strict=True)
            if isinstance(x, torch.Tensor)
        }
        frozen = [
            x.data_ptr() if is_frozen(node) and is_watched(x) else 0 for node, x in tensors.items()
        ]
        executable, workspace, report = _core.compile(
            self.text,
            self.target,
            sizes,
            [
                (x.stride(), 16 if self.target == "cuda" and x.data_ptr() % 16 == 0 else 0)
                for x in tensors.values()
            ],
            [(layout, ALLOCATOR_ALIGNMENT) for layout in strides],
            device_index=self.device.index or 0,
            tf32_matmul=bool(switches & TF32_MATMUL),
            tf32_convolution=bool(switches & TF32_CONVOLUTION),
            sources=sources,
            session=session,
            frozen=frozen if any(frozen) else None,
        )
        if '"cache_problem": ' in report:
            warnings.warn(f"Balun: {json.loads(report)['cache_problem']}", stacklevel=1)
        written = list(zip(shapes, strides, [value.dtype for value in traced], strict=True))
        allocators = tuple(allocator(*buffer, self.device) for buffer in written)
        if not on_cuda and pool.takes(workspace):
            allocators += (partial(pool.workspace, workspace),)
        elif workspace:
            allocators += (allocator((workspace,), (1,), torch.uint8, self.device),)
        return Specialisation(
            executable, allocators, self.device.index if on_cuda else -1, report, sources
        )

    def in_pytorch(self) -> Callable[..., Any]:
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in self.inputs}
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in self.outputs])
        return fx.GraphModule({}, graph).forward

    def prepare(self, key: bytes, switches: int, arguments: tuple[Any, ...]) -> Specialisation:
        """Find or make the specialisation for a call, and tell any recordings of it."""
        sources = any(watcher.sources for watcher in recording.active)
        with self.locks.setdefault(os.getpid(), threading.Lock()):
            found: Specialisation | None = self.sessions.cache.get(key)
            if found is None or (sources and found.report and not found.has_sources):
                weights = [x for n, x in zip(self.inputs, arguments, strict=True) if is_frozen(n)]
                with recording.compiling():
                    session = self.sessions.for_weights(weights)
                    try:
                        found = self.compile(arguments, switches, sources, session.handle)
                    except _core.Unsupported as error:
                        fallback = self.options.allow(recording.Fallback("segment", str(error)))
                        found = Specialisation(self.in_pytorch(), fallback=fallback)
                session.add(key, found)
        for watcher in recording.unseen_by((self, key)):
            if found.fallback:
                watcher.fallbacks.append(found.fallback)
            else:
                timer = KernelRunner(self, found, arguments) if watcher.timing else None
                watcher.segments.append(recording.Segment(json.loads(found.report), timer))
        return found


class KernelRunner:
    """Runs a specialisation's kernels one at a time, each on what those before it produce."""

    def __init__(
        self, segment: Segment, compiled: Specialisation, arguments: tuple[Any, ...]
    ) -> None:
        self.segment = segment
        self.compiled = compiled
        self.read = [
            x.new_empty_strided(x.shape, x.stride()).copy_(x.detach())
            if node in segment.updated
            else x
            for node, x in zip(segment.inputs, arguments, strict=True)
            if isinstance(x, torch.Tensor)
        ]
        self.latest = -1

    @cached_property
    def written(self) -> list[torch.Tensor]:
        return [allocate() for allocate in self.compiled.allocators]

    def __call__(self, kernel: int) -> None:
        for earlier in range(self.latest + 1 if kernel >= self.latest else 0, kernel):
            _core.run_kernel(self.compiled, earlier, self.read, self.written)
        _core.run_kernel(self.compiled, kernel, self.read, self.written)
        self.latest = kernel
