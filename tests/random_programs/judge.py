"""Runs a program in eager and on each of Balun's engines, through one torch.compile."""

import contextlib
import os
import re
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from unittest import mock

import torch
from program import EQUAL, SAME_BITS
from torch._dynamo.exc import TorchRuntimeError, Unsupported
from torch.utils._python_dispatch import TorchDispatchMode

import balun
from balun._core import infer
from balun.segment import TF32_CONVOLUTION, TF32_MATMUL, Segment
from balun.tools.correctness import Reference, identical

SIMULATOR = Path(balun._core.__file__).parents[2] / "tests/simulator/libbalun_simulator.so"
ENGINES = ("cpu", "reference", "cuda")
AMBIGUOUS = "eager disagrees with itself about NaN and Inf, and Balun gives one of its answers"
OVERFLOW = "a sum overflows, to Inf in one and to NaN in the other"
# The rule's yardstick is eager's error on the same device, and there is only the CPU's to be had.
GPU_MARGIN = 4
ROUNDS_AS_A_GPU = f"CUDA's error is up to {GPU_MARGIN} times what the rule allows the CPU"
MOST_SLOW_WORK = 30e6  # Operations and bytes that the interpreter and the simulator are given.
EXCUSES = (AMBIGUOUS, OVERFLOW, ROUNDS_AS_A_GPU)  # Counted apart from the programs that differ.


class NoProgram(Exception):
    """Eager or Dynamo refuses it."""


class SegmentOnEachEngine(Segment):
    """The simulated GPU takes the host's memory for its own, so its tensors are the CPU's."""

    engine, tf32 = "cpu", False

    @cached_property
    def dispatch(self):
        @cache
        def on(engine):
            twin = Segment(self.options, self.device)
            twin.nodes, twin.inputs, twin.outputs = self.nodes, self.inputs, self.outputs
            twin.compile = partial(compile_for, engine, twin)
            return twin.dispatch

        def compile_for(engine, twin, arguments, _, *rest):
            twin.target = engine if self.has_its_types_on(engine, arguments) else "cpu"
            switches = (TF32_MATMUL | TF32_CONVOLUTION) * self.tf32
            return Segment.compile(twin, arguments, switches, *rest)

        def segment(*arguments):
            return on(self.engine)(*arguments)

        return segment

    def has_its_types_on(self, engine, arguments):
        """It was traced on the CPU, and a few operators save other things for a GPU's gradients."""
        sizes = self.sizes_from(arguments)
        with contextlib.suppress(balun.Invalid):
            return infer(self.text, engine, sizes) == infer(self.text, "cpu", sizes)


class RoundedToTf32(TorchDispatchMode):
    """Eager as it is on a GPU that is allowed TF32."""

    OPERANDS = {"convolution": (0, 1), "mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2)}  # noqa: RUF012

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        args = list(args)
        for i in self.OPERANDS.get(op.overloadpacket.__name__, ()):
            if args[i].dtype == torch.float32:
                rounded = ((args[i].view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
                args[i] = args[i].clone().copy_(rounded.where(args[i].isfinite(), args[i]))
        return op(*args, **kwargs or {})


class WithGradients(torch.nn.Module):
    def __init__(self, model, compile_model=lambda model: model):
        super().__init__()
        self.model, self.compile_model = model, compile_model

    @torch.enable_grad()
    def forward(self, *arguments):
        arguments = [x.detach().requires_grad_(x.is_floating_point()) for x in arguments]
        weights = [w.requires_grad_() for w in self.model.parameters() if w.is_floating_point()]
        results = [y for y in self.compile_model(self.model)(*arguments) if y.requires_grad]
        loss = sum((y * (torch.arange(y.numel()) % 5 - 1.5).view(y.shape)).sum() for y in results)
        wanted = [x for x in (*arguments, *weights) if x.requires_grad]
        found = torch.autograd.grad(loss, wanted, allow_unused=True, materialize_grads=True)
        # As one tensor, with a 1 for scale, since some are zero but for rounding.
        found += (torch.ones(1),)
        dtype = min((x.dtype for x in wanted), key=lambda dtype: -torch.finfo(dtype).eps)
        return torch.cat([gradient.flatten().to(dtype) for gradient in found])


@dataclass
class Outcome:
    engine: str = ""  # The first that was wrong.
    complaint: str = ""
    reached: set = field(default_factory=set)  # Engines, kernel variants, rewrites and fallbacks.


def inexactness(program, reference, seen):
    """Where no line rounds differently, the answer must be eager's to the bit."""
    for i, closeness in enumerate(program.outputs.values()):
        got, want = seen.values[f"output[{i}]"], reference.expected.values[f"output[{i}]"]
        if closeness >= EQUAL and not identical(got, want).all():
            return f"output[{i}] is not exactly eager's"
        if closeness >= SAME_BITS and ((got.signbit() != want.signbit()) & (want == 0)).any():
            return f"output[{i}] has a zero of the wrong sign"
    return ""


def rounds_as_a_gpu(verdict):
    found = re.search(r"by (\S+) from float64, where (\S+) is allowed", verdict.reason)
    is_near = found and float(found[1]) <= GPU_MARGIN * float(found[2])
    return SegmentOnEachEngine.engine == "cuda" and is_near


def follows_another_eager(reference, seen):
    """Eager's routines disagree about some NaN and Inf. A convolution skips its padding under
    oneDNN and otherwise multiplies it by the weights, and gelu(inf) is NaN only in float32."""
    with torch.backends.mkldnn.flags(enabled=False):
        other = Reference(reference.model, reference.inputs)
    verdict = other.compare(seen, outputs_only=True)
    if verdict.right or rounds_as_a_gpu(verdict):
        return True
    usual = other.expected.values
    other.expected.values = {name: other.exact[name].to(x.dtype) for name, x in usual.items()}
    return other.compare(seen, outputs_only=True).right


def differs_only_by_overflow(reference, seen):
    """Whether a sum that overflows ends as Inf or as NaN depends on the order of its terms."""
    values = dict(seen.values)
    for name, want in reference.expected.values.items():
        overflowed = ~want.isfinite() & ~values[name].isfinite() & reference.exact[name].isfinite()
        values[name] = want.where(overflowed, values[name])
    return reference.compare(replace(seen, values=values)).right


def complaint_of(program, reference, compiled, outcome):
    torch.set_num_threads(program.threads)
    try:
        seen = reference.observe(compiled)
    except (TorchRuntimeError, Unsupported):  # Dynamo refuses it before any backend sees it.
        raise NoProgram from None
    except Exception as error:
        reference.restore()
        return " ".join(f"{type(error).__name__}: {error}".split())[:400]
    finally:
        torch.set_num_threads(1)
    verdict = reference.compare(seen)
    for excuse, holds in ((AMBIGUOUS, follows_another_eager), (OVERFLOW, differs_only_by_overflow)):
        if "NaN and Inf" in verdict.reason and holds(reference, seen):
            outcome.reached.add(excuse)
            return ""
    if rounds_as_a_gpu(verdict):
        outcome.reached.add(ROUNDS_AS_A_GPU)
        return ""
    rounds_as_eager = SegmentOnEachEngine.engine != "reference" and not program.gradients
    return verdict.reason or (inexactness(program, reference, seen) if rounds_as_eager else "")


def reached_in(recording, engine):
    reached = {engine, *(f"in PyTorch: {fallback.operator}" for fallback in recording.fallbacks)}
    for report in (segment.report for segment in recording.segments):
        notes = [note for note in report["notes"] if not note.startswith("declined")]
        reached |= {"note: " + re.sub(r"\d+", "N", note)[:70] for note in notes}
        launches = [launch for kernel in report["kernels"] for launch in kernel["launches"]]
        reached |= {f"{engine}: {launch['variant'].partition(':')[0]}" for launch in launches}
    return reached


def work_in(recording):
    kernels = [kernel for segment in recording.segments for kernel in segment.report["kernels"]]
    return sum(kernel["flops"] + 10 * kernel["bytes"] for kernel in kernels)


def eager_reference(model, arguments, tf32):
    try:
        with RoundedToTf32() if tf32 else contextlib.nullcontext():
            return Reference(model, arguments)
    except Exception:
        raise NoProgram from None


def run_on_engines(program, engines, backend, outcome):
    def compile_model(model):
        options = {"freeze": program.freeze} if backend == "balun" else None
        return torch.compile(model, backend=backend, options=options, fullgraph=True)

    model = program.model()
    compiled = compile_model(model)
    if program.gradients:
        model, compiled = WithGradients(model), WithGradients(model, compile_model)
    varying = {size for change in program.sizes for pair in change.items() for size in pair}
    for sizes in ({}, *program.sizes):
        arguments = program.arguments(sizes)
        for x in arguments:
            torch._dynamo.maybe_mark_dynamic(x, [a for a, n in enumerate(x.shape) if n in varying])
        reference_for = cache(partial(eager_reference, model, arguments))
        for engine in engines:
            tf32 = program.tf32 and engine == "cuda" and not program.gradients
            SegmentOnEachEngine.engine, SegmentOnEachEngine.tf32 = engine, tf32
            with balun.record() as recording:
                complaint = complaint_of(program, reference_for(tf32), compiled, outcome)
            outcome.reached |= reached_in(recording, engine)
            if complaint:
                outcome.engine, outcome.complaint = engine, complaint
                return
            if work_in(recording) > MOST_SLOW_WORK:
                break


def judge(program, engines=ENGINES, backend="balun"):
    settings = {
        "BALUN_CPU_TARGET": program.cpu,
        "BALUN_CUDA_DRIVER": str(SIMULATOR),
        "BALUN_NVRTC": str(SIMULATOR),
        "BALUN_SIMULATOR": f"host_memory=1,capability={program.gpu},seed={program.seed}",
    }
    torch.compiler.reset()
    torch.set_num_threads(1)
    outcome = Outcome()
    with (
        mock.patch.dict(os.environ, settings),
        mock.patch("balun.partition.Segment", SegmentOnEachEngine),
        contextlib.suppress(NoProgram),
    ):
        run_on_engines(program, engines, backend, outcome)
    return outcome
