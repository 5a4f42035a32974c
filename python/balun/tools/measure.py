"""`balun bench` and `balun check` on one problem, inside that problem's process."""

import gc
import hashlib
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

import balun
from balun.tools import machine, timing
from balun.tools.contenders import make_contender, start_tracer, version_of
from balun.tools.correctness import Function, Reference, call_seeded, state_of, storage_of
from balun.tools.instance import Instance, instantiate
from balun.tools.settings import INDUCTOR_MODES
from balun.tools.suite import Job

Entry = dict[str, Any]  # One contender's part of a result.

# How `check` changes floating-point inputs, which are usually uniform in [0, 1).
INPUT_CHANGES = {
    "given": lambda x: x,
    "signed": lambda x: x * 2 - 1,
    "large": lambda x: (x * 2 - 1) * 255,
    "offset": lambda x: x + 100,
}


def set_up(job: Job) -> Instance:
    job.stage("building")
    machine.set_tf32(job.settings.tf32)
    instance = instantiate(job.problem, job.settings)
    job.result |= {
        "source_sha256": hashlib.sha256(job.problem.path.read_bytes()).hexdigest(),
        "dtype": job.settings.dtype,
        "precision": machine.precision(instance.device),
        "freeze": job.settings.freeze,
        "eager_work": instance.needs and asdict(instance.needs),
        "batch_size": instance.batch_size,
        "shrunk_from": instance.shrunk_from,
        "inputs": shapes_of(instance.inputs),
        "machine": machine.describe(instance.device),
    }
    return instance


def shapes_of(tree: Any) -> list[dict[str, Any]]:
    tensors = (leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor))
    return [{"shape": list(t.shape), "dtype": str(t.dtype).removeprefix("torch.")} for t in tensors]


class Bench:
    """Compiles, checks and times the contenders. One that fails a step takes no further part."""

    def __init__(self, job: Job) -> None:
        self.job, self.instance = job, set_up(job)
        self.functions: dict[str, Function] = {}
        # The backend under test goes last: its pool of buffers would crowd the peers' checks.
        names = [*job.settings.against, job.settings.backend]
        self.entries: dict[str, Entry] = {name: {"status": "incomplete_evidence"} for name in names}
        job.result |= {"subject": job.settings.backend, "contenders": self.entries}
        # Inductor's modes share their caches, so only the first of them compiles cold.
        cached = [name for name in names if name in ("inductor", *INDUCTOR_MODES)][1:]
        for name, entry in self.entries.items():
            entry["cold"] = not job.settings.keep_caches and name not in cached

    @torch.no_grad()
    def run(self) -> None:
        instance = self.instance
        start_tracer()
        if self.job.settings.jobs > 1:
            state = state_of(instance.model, instance.inputs)
            random = call_seeded(instance.model, instance.inputs, state)[1]
            for name in self.entries:
                self.compile(name, random)
        self.release_memory()
        self.job.wait_for_turn()
        self.check_all()
        self.release_memory()
        self.time_all()
        if self.job.result["ceilings"] is None:
            self.job.stage("measuring the ceilings")
            dtype = self.job.settings.dtype
            self.job.result["ceilings"] = machine.measure_ceilings(instance.device, dtype)

    def release_memory(self) -> None:
        gc.collect()
        if self.instance.device == "cuda":
            torch.cuda.empty_cache()

    @contextmanager
    def step(self, name: str, doing: str, failure: str) -> Iterator[Entry]:
        self.job.stage(f"{doing} {name}")
        try:
            yield self.entries[name]
        except Exception as error:
            hidden = isinstance(error, timing.HiddenWorkError)
            self.entries[name] |= self.job.failure(error, "policy_violation" if hidden else failure)
            self.functions.pop(name, None)

    def compile(self, name: str, random: bool) -> None:
        instance = self.instance
        with self.step(name, "compiling", "compile_error") as entry:
            make = partial(make_contender, name, instance, self.job.settings)
            start = time.perf_counter()
            function = self.functions[name] = make(random=random)
            entry["version"] = version_of(name)
            if name == "eager":
                return
            if name != "onnxruntime":  # The others compile in their first call.
                start = time.perf_counter()
            with balun.record() as recording:
                outputs = function(*instance.inputs)
                timing.synchronize(instance.device)
            entry["first_call_seconds"] = time.perf_counter() - start
            self.poison(outputs)
            if name == "balun":
                entry["own_compile_seconds"] = recording.compile_seconds
                entry["reports"] = [segment.report for segment in recording.segments]
                entry["fallbacks"] = [asdict(fallback) for fallback in recording.fallbacks]

    def poison(self, outputs: Any) -> None:
        """Spoil outputs before they are freed. Allocators hand the same memory to the next call,
        so a kernel that skips an element, or a remembered result, cannot pass."""
        model = self.instance.model
        attributes = [list(vars(module).values()) for module in model.modules()]
        kept = {storage_of(leaf) for leaf in pytree.tree_leaves([attributes, self.instance.inputs])}
        kept |= {storage_of(tensor) for tensor in state_of(model, ()).values()}
        for output in pytree.tree_leaves(outputs):
            if isinstance(output, Tensor) and storage_of(output) not in kept:
                output.fill_(math.nan if output.is_floating_point() else 85)

    def check_all(self) -> None:
        instance, measured = self.instance, partial(machine.with_peak_memory, self.instance.device)
        self.job.stage("running eager")
        reference, eager_peak = measured(
            partial(Reference, instance.model, instance.inputs, instance.read_only)
        )
        outputs = [v for name, v in reference.expected.values.items() if name.startswith("output")]
        self.job.result["outputs"] = shapes_of(outputs)
        self.job.result["mutates"] = reference.expected.mutated
        output_bytes = sum(output.nbytes for output in outputs if isinstance(output, Tensor))
        for name, entry in self.entries.items():
            compiled_earlier = self.job.settings.jobs > 1
            if not compiled_earlier:
                self.compile(name, reference.expected.drew_random)
            if name == "eager":
                entry["peak_bytes"] = eager_peak
            elif name in self.functions:
                with self.step(name, "checking", "runtime_error"):
                    function = self.functions[name]
                    if compiled_earlier:
                        self.poison(function(*instance.inputs))
                    reference.restore()
                    seen, peak = measured(partial(reference.observe, function))
                    verdict = reference.compare(seen, outputs_only=name == "onnxruntime")
                    del seen
                    # Memory that a pool kept from the first call does not show as growth.
                    workspaces = [report["workspace_bytes"] for report in entry.get("reports", ())]
                    entry["peak_bytes"] = max(peak or 0, output_bytes + max(workspaces, default=0))
                    entry["check"] = verdict.as_json()
                    if not verdict.right:
                        entry |= {"status": verdict.status, "reason": verdict.reason}
                        del self.functions[name]
            reference.restore()

    def time_all(self) -> None:
        device, inputs = self.instance.device, self.instance.inputs
        calls = {name: partial(function, *inputs) for name, function in self.functions.items()}
        samples = {}
        if device == "cuda":
            for name, call in calls.items():
                with self.step(name, "timing", "runtime_error"):
                    samples[name] = timing.time_on_cuda(call)
        else:
            self.job.stage("timing")
            samples = timing.time_interleaved(calls, self.job.settings.budget)
        for name, times in samples.items():
            self.entries[name] |= {"status": "passed", "timing": timing.summarise(device, times)}


def bench(job: Job) -> None:
    Bench(job).run()


@torch.no_grad()
def check(job: Job) -> None:
    instance, settings = set_up(job), job.settings
    checks = job.result["checks"] = {}
    function = None
    for kind in settings.inputs:
        job.stage(f"checking {kind} inputs")
        inputs = pytree.tree_map_only(
            lambda leaf: isinstance(leaf, Tensor) and leaf.is_floating_point(),
            INPUT_CHANGES[kind],
            instance.inputs,
        )
        try:
            reference = Reference(instance.model, inputs, instance.read_only)
        except Exception as error:  # A loss may refuse what is not a probability, for instance.
            if kind == "given":
                raise
            checks[kind] = job.failure(error, "invalid_reference")
            continue
        if function is None:
            random = reference.expected.drew_random
            function = make_contender(settings.backend, instance, settings, random=random)
        checks[kind] = reference.compare(reference.observe(function), always_float64=True).as_json()
        del reference


def explain(job: Job) -> None:
    from balun.tools.explain import explain

    instance, settings = set_up(job), job.settings
    job.stage("compiling")
    wanted = {
        name: getattr(settings, name) for name in ("strict", "freeze", "ir", "source", "time")
    }
    job.result["explanation"] = asdict(explain(instance.model, *instance.inputs, **wanted))
