"""Figures derived from the results of `balun bench`."""

import json
import statistics
from pathlib import Path
from typing import Any

from balun.tools.errors import UsageError
from balun.tools.suite import Result

# On tensor cores, a product of full float32 operands takes six products of bfloat16 pieces.
BFLOAT16_PRODUCTS = 6
FASTEST = "the fastest"  # Of each problem's peers.


def read_results(path: Path) -> list[Result]:
    """The lines that `balun bench --json` printed."""
    data, results = path.read_bytes(), []
    for number, line in enumerate(
        data.decode(json.detect_encoding(data), "replace").split("\n"), 1
    ):
        try:
            results += [json.loads(line)] if line.strip() else []
        except ValueError as error:
            raise UsageError(f"{path}: line {number} is not from `balun bench --json`") from error
    if not results:
        raise UsageError(f"{path} is empty")
    return results


def seconds(result: Result, name: str) -> float | None:
    time: float | None = result.get("contenders", {}).get(name, {}).get("timing", {}).get("seconds")
    return time


def subject(result: Result) -> dict[str, Any]:
    entry: dict[str, Any] = result.get("contenders", {}).get(result.get("subject"), {})
    return entry


def peers(results: list[Result]) -> list[str]:
    names = (n for r in results for n in r.get("contenders", ()) if n != r["subject"])
    return list(dict.fromkeys(names))


def speedup(result: Result, peer: str) -> float | None:
    if peer == FASTEST:
        return worst_speedup(result) or None
    ours, theirs = seconds(result, result.get("subject", "")), seconds(result, peer)
    return theirs / ours if ours and theirs else None


def worst_speedup(result: Result) -> float:
    """Against the fastest peer; 0 if there is no figure."""
    return min(filter(None, (speedup(result, peer) for peer in peers([result]))), default=0)


def complaints(result: Result) -> list[str]:
    entries = [("", result["failure"])] if "failure" in result else []
    for part in ("contenders", "checks"):
        entries += [(f"{name}: ", entry) for name, entry in result.get(part, {}).items()]
    problem = result["problem"]
    return [f"{problem}: {who}{e['reason']}" for who, e in entries if e.get("reason")]


def failed(result: Result) -> bool:
    """A peer's failure, or inputs that eager refuses, are reported but are not ours."""
    verdicts = [subject(result), *result.get("checks", {}).values()]
    fine = ("passed", "invalid_reference")
    return "failure" in result or any(v.get("status", "passed") not in fine for v in verdicts)


def kernels(result: Result) -> list[dict[str, Any]]:
    """The kernels that normally run. Empty if PyTorch does part of the work, which is uncounted."""
    entry = subject(result)
    reports = (
        [] if entry.get("fallbacks") or not result.get("ceilings") else entry.get("reports", [])
    )
    return [
        kernel for report in reports for kernel in report["kernels"] if not kernel["conditional"]
    ]


def bandwidth(ceilings: dict[str, float]) -> float:
    return max(ceilings["copy"], ceilings["fill"], ceilings["read"])


def flop_rate(result: Result, tf32: bool) -> float:
    ceilings: dict[str, float] = result["ceilings"]
    if result["machine"]["device"] == "cpu":
        return max(ceilings["float32"], ceilings[result["dtype"]])
    if result["dtype"] != "float32":
        return ceilings[result["dtype"]]
    split = ceilings["bfloat16"] / BFLOAT16_PRODUCTS
    return ceilings["tf32"] if tf32 else max(ceilings["float32"], split)


def floor_seconds(result: Result) -> float:
    """The time if each kernel ran at the ceiling that binds it; 0 if unknown."""
    return sum(
        max(k["flops"] / flop_rate(result, k["tf32"]), k["bytes"] / bandwidth(result["ceilings"]))
        for k in kernels(result)
    )


def kind_of(result: Result) -> str:
    """What bounds the problem as it was written; "" if that is not known."""
    work, counted = result.get("eager_work"), kernels(result)
    if not work or work["convolves"] or not counted:
        return "convolution" if work and work["convolves"] else ""
    moving = sum(kernel["bytes"] for kernel in counted) / bandwidth(result["ceilings"])
    return "matmul-bound" if work["flops"] / flop_rate(result, False) > moving else "memory-bound"


def shortened_by_algebra(result: Result) -> bool:
    """Whether rewrites removed most of its products."""
    work, counted = result.get("eager_work"), kernels(result)
    return bool(work and counted and 2 * sum(k["flops"] for k in counted) < work["flops"])


def scores(results: list[Result], peer: str) -> tuple[float | None, float, float]:
    """The geometric mean over the rows that have a ratio; fast_1 and fast_2 over all rows."""
    ratios = [ratio for result in results if (ratio := speedup(result, peer))]
    fast_1, fast_2 = (sum(ratio > bar for ratio in ratios) / len(results) for bar in (1, 2))
    return statistics.geometric_mean(ratios) if ratios else None, fast_1, fast_2
