"""The one rule that says whether a result is right.

A floating-point result passes if it is close to eager's: rtol = t and atol = t x min(1, its RMS),
where t is 1e-4, or 1e-2 for half types. Failing that, it passes if its largest error against a
float64 run is at most twice eager's, eager's being taken as no less than what a few ulps of noise
on the inputs do to that run. Integers, dtypes, shapes, strides, aliasing, mutations and the
positions of NaN and Inf match eager, except an index between near-ties and a finite value that
float64 confirms.

Tensors may fill most of memory, so they are compared in pieces and float64 runs only on demand.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

Function = Callable[..., Any]

NOISE_EPSILONS = 2
TIE_DRAWS = 8
INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def assert_right(model: Function, compiled: Function, *inputs: Any) -> None:
    """Raise AssertionError unless `compiled(*inputs)` is right for `model(*inputs)`.

    Both run under no_grad from one seed and one state: whatever they do to the inputs or to the
    module's parameters and buffers is compared and then undone.
    """
    verdict = Reference(model, inputs).judge(compiled)
    if not verdict.right:
        raise AssertionError(verdict.reason)


@dataclass
class Verdict:
    status: str = "passed"  # In KernelIndex's vocabulary.
    reason: str = ""
    passes_kernelbench: bool = True  # allclose(atol=t, rtol=t), on the outputs alone.
    error: float = 0.0  # The outputs' largest difference from eager's.
    float64_error: float | None = None
    eager_float64_error: float | None = None

    @property
    def right(self) -> bool:
        return self.status == "passed"

    def as_json(self) -> dict[str, Any]:
        """JSON has no Inf, so the error that a misplaced NaN makes is left out."""
        return {key: value for key, value in vars(self).items() if value not in (None, math.inf)}


@dataclass
class Observation:
    """All that a call did: its outputs, then the state that it left, by name."""

    values: dict[str, Any]
    layouts: dict[str, dict[str, Any]]
    drew_random: bool
    mutated: bool


class Reference:
    """Eager's answer, against which any number of contenders can be judged.

    `read_only` promises that the model writes to no input or parameter. They are then guarded by
    checksums instead of copies.
    """

    def __init__(self, model: Function, inputs: Sequence[Any], read_only: bool = False) -> None:
        self.model, self.inputs = model, inputs
        self.state = state_of(model, inputs)
        self.checksums = {
            name: checksum(tensor)
            for name, tensor in self.state.items()
            if read_only and not name.startswith("buffer")
        }
        self.saved = {
            n: t.detach().clone() for n, t in self.state.items() if n not in self.checksums
        }
        self.expected = self.observe(model)

    @torch.no_grad()
    def observe(self, function: Function) -> Observation:
        """Call `function` on the inputs, and put the state back as it was."""
        outputs, drew_random = call_seeded(function, self.inputs, self.state)
        layouts = layouts_of(self.state | outputs)
        changed = [n for n, saved in self.saved.items() if not same_bits(self.state[n], saved)]
        overwritten = {storage_of(self.state[name]) for name in changed}
        values = {n: v.clone() if storage_of(v) in overwritten else v for n, v in outputs.items()}
        values |= self.saved | {name: self.state[name].clone() for name in changed}
        self.restore()
        return Observation(values, layouts, drew_random, bool(changed))

    @torch.no_grad()
    def restore(self) -> None:
        for name, saved in self.saved.items():
            if not same_bits(self.state[name], saved):
                self.state[name].copy_(saved)

    def judge(self, function: Function) -> Verdict:
        return self.compare(self.observe(function))

    @torch.no_grad()
    def compare(
        self, seen: Observation, *, outputs_only: bool = False, always_float64: bool = False
    ) -> Verdict:
        """Apply the rule. `outputs_only` is for runtimes that have no strides and no state."""
        if seen.values.keys() != self.expected.values.keys():
            return Verdict("incorrect_shape", "the outputs differ in number or nesting", False)
        verdict = Verdict()
        for name, want in self.expected.values.items():
            got, is_output = seen.values[name], name.startswith("output")
            if got is want or (outputs_only and not is_output):
                continue
            for aspect, wanted in self.expected.layouts[name].items():
                found = seen.layouts[name].get(aspect)
                if found != wanted and not (outputs_only and aspect in ("strides", "storage")):
                    status = "incorrect_dtype" if aspect == "dtype" else "incorrect_shape"
                    return Verdict(status, f"{name} has {aspect} {found}, not {wanted}", False)
            if isinstance(want, Tensor):
                error, close, plain = closeness(got, want)
                if is_output:
                    verdict.error = max(verdict.error, error)
                    verdict.passes_kernelbench &= plain
                if not close or always_float64:
                    doubt = self.second_opinion(name, got, verdict, decisive=not close)
                    if doubt and not close and verdict.right:
                        verdict.status = "incorrect_numerical"
                        verdict.reason = f"{name} is off by {error:.3g} from eager{doubt}"
        for name, expected in self.checksums.items():
            if checksum(self.state[name]) != expected:
                return Verdict("incorrect_numerical", f"{name} was overwritten", False)
        return verdict

    def second_opinion(self, name: str, got: Tensor, verdict: Verdict, decisive: bool) -> str:
        """Why float64 does not excuse a difference from eager, or "" if it does."""
        want = self.expected.values[name]
        try:
            if not (want.is_floating_point() or want.is_complex()):
                return "" if not decisive or self.near_ties(name, got) else ", and it is an integer"
            exact = self.exact[name]
            error, allowed = float64_errors(got, want, exact)
            if name.startswith("output"):
                verdict.float64_error = max(verdict.float64_error or 0, error)
                verdict.eager_float64_error = max(verdict.eager_float64_error or 0, allowed)
            if decisive and 2 * allowed < error < math.inf:
                noisy = self.float64_run(noise=1)[name]
                allowed = max(allowed, float64_errors(noisy, noisy, exact)[1])
        except RuntimeError as failure:
            return f", and the model does not run in float64 ({failure})"
        if error == math.inf:
            return ": its NaN and Inf are in other places"
        if error > 2 * allowed:
            return f" and by {error:.3g} from float64, where {2 * allowed:.3g} is allowed"
        return ""

    def near_ties(self, name: str, got: Tensor) -> bool:
        """Whether a few indices differ, each being float64's choice under some rounding noise."""
        unexplained = got != self.expected.values[name]
        if got.dtype != torch.int64 or unexplained.sum() > max(2, got.numel() // 100):
            return False
        for draw in range(TIE_DRAWS + 1):
            unexplained &= got != self.float64_run(noise=draw)[name]
            if not unexplained.any():
                return True
        return False

    @cached_property
    def exact(self) -> dict[str, Any]:
        return self.float64_run(noise=0)

    def float64_run(self, noise: int) -> dict[str, Any]:
        """Outputs and state in float64. Each `noise` but 0 is one way to disturb the inputs."""
        wide = {id(tensor): widen(tensor, noise) for tensor in self.state.values()}
        inputs = pytree.tree_map_only(Tensor, lambda tensor: wide[id(tensor)], self.inputs)
        model = self.model
        if isinstance(model, torch.nn.Module):
            model = copy.deepcopy(model, wide)
        state = state_of(model, inputs)
        floats = (t.dtype for t in self.state.values() if t.is_floating_point())
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            with (
                NarrowRandom(next(floats, default)) if self.expected.drew_random else nullcontext()
            ):
                return call_seeded(model, inputs, state)[0] | state
        finally:
            torch.set_default_dtype(default)


class NarrowRandom(TorchDispatchMode):
    """Draws random numbers in eager's type, so that a float64 run sees the same ones."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        takes_dtype = any(argument.name == "dtype" for argument in op._schema.arguments)
        if takes_dtype and kwargs.get("dtype") in (None, torch.float64):
            kwargs = kwargs | {"dtype": self.dtype}
        result = op(*cast(args, self.dtype), **kwargs)
        return args[0].copy_(result) if op._schema.is_mutable else cast(result, torch.float64)


def cast(tree: Any, dtype: torch.dtype) -> Any:
    return pytree.tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, tree)


def widen(tensor: Tensor, noise: int) -> Tensor:
    if not tensor.is_floating_point():
        wide = tensor.detach().clone()
    else:
        wide = tensor.detach().to(torch.float64, copy=True)
        amplitude = NOISE_EPSILONS * torch.finfo(tensor.dtype).eps
        # The noise is a function of the value, so that exact ties stay ties.
        for (piece,) in pieces(wide) if noise else ():
            piece *= 1 + amplitude * (bits(piece) % 1_000_003 * noise).double().sin()
    return torch.nn.Parameter(wide, False) if isinstance(tensor, torch.nn.Parameter) else wide


def named_leaves(prefix: str, tree: Any) -> dict[str, Any]:
    return {prefix + pytree.keystr(path): leaf for path, leaf in pytree.tree_leaves_with_path(tree)}


def state_of(model: Function, inputs: Sequence[Any]) -> dict[str, Tensor]:
    state = {n: v for n, v in named_leaves("input", inputs).items() if isinstance(v, Tensor)}
    if isinstance(model, torch.nn.Module):
        state |= {f"parameter {name}": tensor for name, tensor in model.named_parameters()}
        state |= {f"buffer {name}": tensor for name, tensor in model.named_buffers()}
    return state


def call_seeded(
    function: Function, inputs: Sequence[Any], state: dict[str, Tensor]
) -> tuple[dict[str, Any], bool]:
    """The named outputs of a call from a fixed seed, and whether it drew random numbers."""
    gpus = sorted({tensor.device.index for tensor in state.values() if tensor.is_cuda})
    generators = [torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)]
    with torch.random.fork_rng(gpus):
        before = [generator.manual_seed(0).get_state() for generator in generators]
        outputs = named_leaves("output", function(*inputs))
        after = [generator.get_state() for generator in generators]
    return outputs, not all(map(torch.equal, before, after))


def storage_of(value: Any) -> int | None:
    return (
        value.untyped_storage().data_ptr() if isinstance(value, Tensor) and value.numel() else None
    )


def layouts_of(values: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """What must equal eager's exactly, for each value."""
    owners: dict[int | None, str] = {}
    layouts: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        if not isinstance(value, Tensor):
            layouts[name] = {"value": repr(value)}
            continue
        layouts[name] = {"shape": list(value.shape), "dtype": value.dtype, "device": value.device}
        if value.numel():
            owner = owners.setdefault(storage_of(value), name)
            offset = value.data_ptr() - values[owner].data_ptr()
            steps = zip(value.stride(), value.shape, strict=True)
            layouts[name]["strides"] = [stride if size > 1 else 0 for stride, size in steps]
            layouts[name]["storage"] = "of its own" if owner == name else f"at {owner}{offset:+}"
    return layouts


def pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching views of tensors of one shape, small enough that temporaries cost nothing."""
    first = tensors[0]
    limit = 1 << (25 if first.is_cuda else 18)
    if first.numel() > limit:
        axis = max(range(first.dim()), key=lambda a: (first.shape[a] > 1, first.stride(a)))
        rows = max(1, limit * first.shape[axis] // first.numel())
        for parts in zip(*(tensor.split(rows, axis) for tensor in tensors), strict=True):
            yield from pieces(*parts)
    elif first.numel():
        yield tensors


def bits(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return (
        tensor.detach().resolve_neg().view(INTEGER_OF_SIZE.get(tensor.element_size(), torch.int64))
    )


def same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(bits(a), bits(b))


def checksum(tensor: Tensor) -> int:
    integers = bits(tensor)
    return int(integers.sum(dtype=integers.dtype))


def tolerance(dtype: torch.dtype) -> float:
    return 1e-2 if dtype.itemsize <= 2 else 1e-4


def identical(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def closeness(got: Tensor, want: Tensor) -> tuple[float, bool, bool]:
    """The largest difference, and whether it passes the first test and KernelBench's."""
    if not (want.is_floating_point() or want.is_complex()):
        if torch.equal(got, want):
            return 0.0, True, True
        gaps = (float((a.double() - b.double()).abs().max()) for a, b in pieces(got, want))
        return max(gaps), False, False
    rtol, working = tolerance(want.dtype), torch.promote_types(want.dtype, torch.float32)
    largest = excess = squares = 0.0
    # Reused, since the system takes longer to map a fresh temporary than we take to fill it.
    gap, magnitude = (want.new_empty(0, dtype=working) for _ in range(2))
    for a, b in pieces(got, want):
        difference = torch.sub(a, b.to(working), out=gap.resize_(a.shape))
        size = magnitude.resize_(a.shape).copy_(b)
        difference, size = (t.abs() if t.is_complex() else t.abs_() for t in (difference, size))
        if not math.isfinite(worst := float(difference.max())):
            difference = difference.nan_to_num(math.inf, math.inf).masked_fill(identical(a, b), 0)
            size, worst = size.nan_to_num(0, 0), float(difference.max())
        largest = max(largest, worst)
        excess = max(excess, float(difference.sub_(size, alpha=rtol).max()))
        squares += float(size.square_().sum())
    rms = math.sqrt(squares / max(1, want.numel()))
    return largest, excess <= rtol * min(1, rms), excess <= rtol


def float64_errors(got: Tensor, want: Tensor, exact: Tensor) -> tuple[float, float]:
    """The largest errors of `got` and of eager. The first is Inf for a misplaced NaN or Inf."""
    ours = eagers = 0.0
    for a, b, truth in pieces(got, want, exact):
        truth = torch.where(truth.isfinite(), truth, b)
        error = (a - truth).abs().nan_to_num(math.inf, math.inf)
        confirmed = a.isfinite() & truth.isfinite() & (error <= tolerance(b.dtype) * truth.abs())
        excused = ~b.isfinite() & (identical(a, b) | confirmed)
        ours = max(ours, float(error.masked_fill(excused, 0).max()))
        eagers = max(eagers, float((b - truth).abs().nan_to_num(0, 0).max()))
    return ours, eagers
