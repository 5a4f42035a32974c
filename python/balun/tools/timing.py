"""The two protocols: KernelBench's on CUDA, and interleaved sampling on CPU. Times are seconds."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from balun.tools.settings import CUDA_TRIALS, CUDA_WARM_UPS

Call = Callable[[], Any]

L2_FLUSH_BYTES = 256 << 20
REST_SECONDS = 1.0  # So that no contender inherits a clock that earlier work has throttled.
FEWEST_SAMPLES = 3
MOST_SAMPLES = 10_000


class HiddenWorkError(Exception):
    """A call left work running that the events around it did not see."""


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def time_once(device: str, call: Call) -> float:
    if device == "cuda":
        return cuda_trial(call, flush=None)[0]
    start = time.perf_counter()
    result = call()
    elapsed = time.perf_counter() - start
    del result  # Freeing the output is outside the time, as it is on CUDA.
    return elapsed


def cuda_trial(call: Call, flush: torch.Tensor | None) -> tuple[float, float]:
    """A call's time on the current stream, and how long after it the whole device fell idle."""
    start, end, idle = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    torch.cuda.synchronize()
    if flush is not None:
        flush.fill_(42)
    start.record()
    result = call()
    end.record()
    torch.cuda.synchronize()
    idle.record()
    idle.synchronize()
    del result
    return start.elapsed_time(end) / 1e3, end.elapsed_time(idle) / 1e3


def time_on_cuda(call: Call, trials: int = CUDA_TRIALS) -> list[float]:
    flush = torch.empty(L2_FLUSH_BYTES // 8, dtype=torch.int64, device="cuda")
    time.sleep(REST_SECONDS)
    for _ in range(CUDA_WARM_UPS):
        cuda_trial(call, flush)
    times, waits = zip(*(cuda_trial(call, flush) for _ in range(trials)), strict=True)
    # Waking the host takes time too, so the wait is set against that of a call that does nothing.
    # Hidden work shows in every trial and a late host does not, hence the minimum.
    hidden = min(waits) - statistics.median(cuda_trial(lambda: None, flush)[1] for _ in range(9))
    mean = statistics.fmean(times)
    if hidden > 30e-6 + 0.05 * mean:
        raise HiddenWorkError(
            f"work ran on another stream for {hidden * 1e3:.3g} ms after the {mean * 1e3:.3g} timed"
        )
    return list(times)


def time_interleaved(calls: Mapping[str, Call], budget: float) -> dict[str, list[float]]:
    """Spend `budget` on each warm call. Whichever has had least goes next, so drift hits all."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    spent = dict.fromkeys(calls, 0.0)
    while spent:
        name = min(spent, key=spent.__getitem__)
        samples[name].append(time_once("cpu", calls[name]))
        spent[name] += samples[name][-1]
        count = len(samples[name])
        if count >= MOST_SAMPLES or (count >= FEWEST_SAMPLES and spent[name] >= budget):
            del spent[name]
    return samples


def summarise(device: str, samples: list[float]) -> dict[str, Any]:
    """`seconds` is the figure to quote: KernelBench's mean, or on a busier CPU the median."""
    mean, median = statistics.fmean(samples), statistics.median(samples)
    return {
        "seconds": mean if device == "cuda" else median,
        "samples": len(samples),
        "mean": mean,
        "median": median,
        "std": statistics.pstdev(samples),
        "minimum": min(samples),
        "maximum": max(samples),
    }
