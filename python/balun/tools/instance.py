"""A problem made real: sized to the limits, then built on its device."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from balun.tools import machine
from balun.tools.correctness import cast, state_of
from balun.tools.errors import UsageError
from balun.tools.problems import Problem
from balun.tools.settings import SEED, Settings

Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]

SHRUNK_FLOPS = 30e9
SHRUNK_BYTES = 500e6
SMALLEST_BATCH = 2


@dataclass
class Needs:
    """What eager takes to run a model once."""

    flops: int
    convolves: bool
    peak_bytes: int
    output_bytes: int
    read_only: bool  # It writes to no input or parameter.

    @property
    def bytes_to_check(self) -> float:
        """Eager's answer is kept while a contender runs."""
        return 1.1 * (self.peak_bytes + self.output_bytes)


@dataclass
class Instance:
    model: torch.nn.Module
    inputs: list[Any]
    device: str
    needs: Needs | None
    batch_size: int | None
    shrunk_from: int | None

    @property
    def read_only(self) -> bool:
        return self.needs is not None and self.needs.read_only


def instantiate(problem: Problem, settings: Settings) -> Instance:
    device, dtype = machine.choose_device(settings.device), getattr(torch, settings.dtype)
    memory = machine.usable_memory(device)

    def within_limits(needs: Needs) -> bool:
        too_big = settings.shrink and (
            needs.flops > SHRUNK_FLOPS or needs.peak_bytes > SHRUNK_BYTES
        )
        return not too_big and not (settings.fit and needs.bytes_to_check > memory)

    module = problem.load(settings.batch)
    given = getattr(module, "batch_size", None)
    batch = given = given if isinstance(given, int) else None
    if settings.batch and given != settings.batch:
        raise UsageError("it has no batch_size for --batch to set")
    needs = survey(module, dtype)
    too_large = needs and given and given > SMALLEST_BATCH and not within_limits(needs)
    # One that does not run with a smaller batch_size stays as it is.
    least = survey(problem.load(SMALLEST_BATCH), dtype) if too_large else None
    if least and needs and given:
        batch = largest_batch(least, needs, given, within_limits)
        module = problem.load(batch)
        needs = interpolate(least, needs, given, batch)
    if needs and needs.bytes_to_check > memory:
        remedy = "" if settings.fit or not given else "; --fit lowers its batch_size"
        raise UsageError(
            f"out of memory: it needs {needs.bytes_to_check / 1e9:.1f} GB "
            f"and {device} has {memory / 1e9:.1f} GB{remedy}"
        )
    model, inputs = build(module, device, dtype)
    return Instance(model, inputs, device, needs, batch, given if batch != given else None)


def interpolate(least: Needs, most: Needs, given: int, batch: int) -> Needs:
    """Needs between two batch sizes. They grow at least linearly, so this errs high."""

    def between(low: int, high: int) -> int:
        return low + (high - low) * (batch - SMALLEST_BATCH) // (given - SMALLEST_BATCH)

    return Needs(
        between(least.flops, most.flops),
        most.convolves,
        between(least.peak_bytes, most.peak_bytes),
        between(least.output_bytes, most.output_bytes),
        most.read_only,
    )


def largest_batch(least: Needs, most: Needs, batch: int, fits: Callable[[Needs], bool]) -> int:
    given = batch
    while batch > SMALLEST_BATCH and not fits(interpolate(least, most, given, batch)):
        batch = max(SMALLEST_BATCH, batch // 2)
    return batch


def build(module: ModuleType, device: str, dtype: torch.dtype) -> tuple[torch.nn.Module, list[Any]]:
    """The model and its inputs, made on the device: the host is slow to draw gigabytes."""
    torch.manual_seed(SEED)
    with torch.device(device):
        inputs = list(module.get_inputs())
    try:
        with torch.device(device):
            model = module.Model(*module.get_init_inputs())
    except (RuntimeError, TypeError):  # The constructor reads values, so it needs the host.
        model = module.Model(*module.get_init_inputs())
    inputs = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), inputs)
    return model.to(device, dtype), cast(inputs, dtype)


@torch.no_grad()
def survey(module: ModuleType, dtype: torch.dtype) -> Needs | None:
    """Run on tensors that have no data. None if the model's code needs values."""
    try:
        model, inputs = build(module, "meta", dtype)
        state = state_of(model, inputs)
        versions = {n: t._version for n, t in state.items() if not n.startswith("buffer")}
        meter = Meter()
        meter.hold(state)
        with meter:
            outputs = pytree.tree_leaves(model(*inputs))
    except Exception:  # A real error happens again, and is reported, with real tensors.
        return None
    output_bytes = sum(output.nbytes for output in outputs if isinstance(output, Tensor))
    read_only = all(state[name]._version == version for name, version in versions.items())
    return Needs(meter.flops, meter.convolves, meter.peak, output_bytes, read_only)


def layout(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.dtype


class Meter(TorchDispatchMode):
    """Counts the FLOPs of contractions, and the most bytes alive at once."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = self.peak = self.live = 0
        self.convolves = False
        self.layouts: dict[str, Layout] = {}
        self.held: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.infer(op, args, kwargs or {})
        if count := flop_registry.get(op.overloadpacket):
            self.flops += count(*args, **(kwargs or {}), out_val=result)
        self.convolves |= op is torch.ops.aten.convolution.default
        self.hold(result)
        return result

    def infer(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Shape inference is slow, and a recurrent layer asks the same thing thousands of times."""
        if torch.Tag.pointwise in op.tags and op.overloadpacket.__name__.endswith("_"):
            return args[0]
        if any(result.alias_info for result in op._schema.returns):
            return op(*args, **kwargs)
        key = repr((op, [layout(a) if isinstance(a, Tensor) else a for a in args], kwargs))
        if known := self.layouts.get(key):
            return torch.empty_strided(*known[:2], dtype=known[2], device="meta")
        result = op(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta and "view" not in str(op):
            self.layouts[key] = layout(result)
        return result

    def hold(self, tree: Any) -> None:
        for leaf in pytree.tree_leaves(tree):
            if isinstance(leaf, Tensor) and (storage := leaf.untyped_storage()) not in self.held:
                self.held.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self.release, storage.nbytes())
        self.peak = max(self.peak, self.live)

    def release(self, size: int) -> None:
        self.live -= size
