"""What Balun makes of a model: its kernels, rewrites and fallbacks."""

import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import balun
from balun.tools.tables import amount, duration, plain

KERNEL_TRIALS = 10
KERNEL_BUDGET_SECONDS = 0.2


@dataclass(repr=False)
class Explanation:
    """Print it, or read the reports: one for each run of operators that Balun compiled."""

    reports: list[dict[str, Any]]
    fallbacks: list[dict[str, str]]
    compile_seconds: float

    def __repr__(self) -> str:
        return "\n".join(map(plain, self.lines()))

    def lines(self) -> Iterator[str]:
        kernels = [kernel for report in self.reports for kernel in report["kernels"]]
        usual = [kernel for kernel in kernels if not kernel["conditional"]]
        yield (
            f"kernels: {len(kernels)}, fallbacks: {len(self.fallbacks)}, "
            f"moved: {amount(sum(kernel['bytes'] for kernel in usual))}, "
            f"compiled in {duration(self.compile_seconds)}"
        )
        for number, report in enumerate(self.reports, 1):
            yield ""
            workspace = amount(report["workspace_bytes"])
            yield f"segment {number} on {report['device']}, workspace {workspace}"
            for index, kernel in enumerate(report["kernels"], 1):
                yield from kernel_lines(index, kernel)
            yield from section("rewrites and declined fusions", counted(report["notes"]))
            yield from section("program", report.get("program", "").splitlines())
            yield from section("IR", report.get("ir", "").splitlines())
        reasons = [f"{fallback['operator']}: {fallback['reason']}" for fallback in self.fallbacks]
        yield from section("run by PyTorch", counted(reasons))


def counted(lines: list[str]) -> list[str]:
    return [line + (f" (x{count})" if count > 1 else "") for line, count in Counter(lines).items()]


def section(heading: str, lines: list[str]) -> Iterator[str]:
    if lines:
        yield from ("", f"{heading}:", *(f"  {line}" for line in lines))


def kernel_lines(index: int, kernel: dict[str, Any]) -> Iterator[str]:
    facts = [amount(kernel["bytes"])]
    facts += [amount(kernel["flops"], "FLOP")] if kernel["flops"] else []
    facts += ["TF32"] if kernel["tf32"] else []
    facts += ["runs only if a guard trips"] if kernel["conditional"] else []
    if seconds := kernel.get("seconds"):
        rates = [amount(kernel[k] / seconds, u) for k, u in RATE_UNITS.items() if kernel[k]]
        facts += [duration(seconds), *([] if kernel["conditional"] else rates)]
    variants = ", ".join(launch["variant"] for launch in kernel["launches"])
    yield f"{index:3} {kernel['family']} [{variants}]: {', '.join(facts)}"
    if kernel["fused"]:
        yield f"      {kernel['fused']}"
    for launch in kernel["launches"]:
        yield from section(f"source of {launch['variant']}", launch.get("source", "").splitlines())


RATE_UNITS = {"bytes": "B/s", "flops": "FLOP/s"}


def explain(
    model: Any,
    *inputs: Any,
    strict: bool = False,
    freeze: bool = False,
    ir: bool = False,
    source: bool = False,
    time: bool = False,
) -> Explanation:
    """Run `model(*inputs)` under Balun, without gradients, and describe what was compiled.

    `ir`, `source` and `time` add the IR, the generated code and a time for each kernel.
    The model's buffers are left as they were.
    """
    import torch
    from torch._dynamo.utils import counters

    from balun.tools.contenders import compile_with_balun

    buffers = list(model.buffers()) if isinstance(model, torch.nn.Module) else []
    earlier_breaks = counters["graph_break"].copy()
    with torch.no_grad(), balun.record(sources=ir or source, timing=time) as recording:
        saved = [buffer.clone() for buffer in buffers]
        compile_with_balun(model, strict, freeze)(*inputs)
        for buffer, value in zip(buffers, saved, strict=True):
            buffer.copy_(value)
    for segment in recording.segments:
        if not ir:
            segment.report.pop("program", None)
            segment.report.pop("ir", None)
        for index, kernel in enumerate(segment.report["kernels"]):
            for launch in [] if source else kernel["launches"]:
                launch.pop("source", None)
            if segment.run_kernel:
                kernel["seconds"] = time_kernel(
                    segment.report["device"], partial(segment.run_kernel, index)
                )
    fallbacks = [asdict(fallback) for fallback in recording.fallbacks] + [
        {"operator": "graph break", "reason": reason.partition("\n")[0]}
        for reason in counters["graph_break"] - earlier_breaks
    ]
    reports = [segment.report for segment in recording.segments]
    return Explanation(reports, fallbacks, recording.compile_seconds)


def time_kernel(device: str, run: Any) -> float:
    from balun.tools import timing

    if device == "cuda":
        return statistics.median(timing.time_on_cuda(run, KERNEL_TRIALS))
    return statistics.median(timing.time_interleaved({"": run}, KERNEL_BUDGET_SECONDS)[""])
