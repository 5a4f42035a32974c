"""What Balun compiled and ran inside a ``with balun.record()`` block."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Fallback:
    """One node that PyTorch runs."""

    operator: str  # "aten.gather.default"
    reason: str


@dataclass
class Segment:
    """A run of operators that Balun compiled for one set of sizes.

    ``report`` is the C library's (docs/c-api.md)::

        {"device": "cpu" | "cuda", "workspace_bytes", "binaries_compiled", "binaries_cached",
         "compile_seconds", "notes": [str],
         "kernels": [{"family", "fused", "flops", "bytes", "tf32", "conditional",
                      "launches": [{"variant", "source"}]}],
         "program": str, "ir": str}

    "source", "program" and "ir" are there only under ``record(sources=True)``.
    """

    report: dict[str, Any]
    # run_kernel(i) runs report["kernels"][i] alone, without synchronising, on a copy of the state
    # that the segment's first recorded call saw. Only under ``record(timing=True)``.
    run_kernel: Callable[[int], None] | None = None


@dataclass
class Recording:
    """Each segment and fallback appears once, in the order first run, however often it runs."""

    sources: bool = False
    timing: bool = False
    segments: list[Segment] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    # Balun's own share of the compiles made in the block: all but Dynamo and aot_autograd.
    compile_seconds: float = 0.0
    seen: set[object] = field(default_factory=set, repr=False)


active: list[Recording] = []


@contextmanager
def record(*, sources: bool = False, timing: bool = False) -> Iterator[Recording]:
    """Collect what Balun runs, on any thread. Calls are slower meanwhile: do not time them."""
    recording = Recording(sources, timing)
    active.append(recording)
    try:
        yield recording
    finally:
        active[:] = [other for other in active if other is not recording]


def unseen_by(token: object) -> list[Recording]:
    """The active recordings that have not met ``token`` before."""
    fresh = [recording for recording in active if token not in recording.seen]
    for recording in fresh:
        recording.seen.add(token)
    return fresh


def note_fallbacks(token: object, fallbacks: list[Fallback]) -> None:
    for recording in unseen_by(token):
        recording.fallbacks += fallbacks


@contextmanager
def compiling() -> Iterator[None]:
    """Count the block's time as Balun's share of a compile."""
    start = time.perf_counter()
    yield
    for recording in active:
        recording.compile_seconds += time.perf_counter() - start
