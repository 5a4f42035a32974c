"""`balun compare`: ranks times that were taken alike, and says what sets the others apart."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

from balun.tools.errors import UsageError
from balun.tools.records import API_VERSION, Document, digest
from balun.tools.tables import duration, ratio, say, table

# How KernelBench's baselines were taken, which neither its files nor their records state.
KERNELBENCH_DEFAULTS = {
    "protocol": "cuda_events mean",
    "dtype": "float32",
    "precision": "conv tf32, matmul ieee",
    "sizes": "as defined",
}

OPENING = r'\{\s*"(run|protocol|environment|workload|implementation|operation|apiVersion|level\d+)"'


@dataclass
class Run:
    problem: str
    contender: str
    file: str
    seconds: float | None  # None unless it passed.
    conditions: dict[str, str]  # One that a source does not state is absent.
    environment: str = ""

    def differences(self, other: "Run") -> dict[str, str]:
        return {
            key: f"{value} against {other.conditions[key]}"
            for key, value in self.conditions.items()
            if other.conditions.get(key, value) != value
        }


def nanoseconds(value: Any) -> float:
    """KernelIndex spells a duration as an integer, or as a number and a unit."""
    if not isinstance(value, str):
        return float(value)
    number = value.rstrip("numµs")
    return (
        float(number) * {"ns": 1, "us": 1e3, "µs": 1e3, "ms": 1e6, "s": 1e9}[value[len(number) :]]
    )


def checked_time(time: float, least: float, most: float) -> float:
    if not all(isinstance(value, int | float) for value in (time, least, most)):
        raise ValueError(f"one of the times {time!r}, {least!r} and {most!r} is not a number")
    if not 0 < time < 1e18 or not least <= time <= most:
        raise ValueError("a time is not positive, or is outside its own minimum and maximum")
    return time


def run_of_record(record: Document, file: str) -> Run:
    spec, metadata = record["run"]["spec"], record["run"]["metadata"]
    if record["run"]["apiVersion"] != API_VERSION:
        raise ValueError(f"its apiVersion is not {API_VERSION}")
    for part in ("protocol", "environment", "workload", "implementation"):
        if part in record and digest(record[part]) != spec[f"{part}Digest"]:
            raise ValueError(f"its {part} does not match its digest")
    labels, native = dict(metadata.get("labels", {})), spec.get("sourceNative", {})
    if native.get("source") == "kernelbench":
        _, contender, problem = native["externalId"].removesuffix(".py").split("/", 2)
        labels = KERNELBENCH_DEFAULTS | {"problem": problem, "contender": contender}
    hardware, method = (
        record["environment"]["spec"]["hardware"],
        record["protocol"]["spec"]["measurement"],
    )
    conditions = {
        "hardware": f"{hardware['product']} {hardware.get('formFactor', '')}".strip(),
        "protocol": f"{method['timer']} {method['primaryStatistic']}",
    }
    conditions |= {
        k: str(labels[k]) for k in ("dtype", "precision", "sizes", "threads") if labels.get(k)
    }
    if "workload" in record:
        tensors = record["workload"]["spec"]["tensors"].values()
        conditions["inputs"] = " ".join(str(tensor["shape"]) for tensor in tensors)
    # A KernelBench problem is known by its name, wherever it is written down; others by their text.
    problem = str(labels.get("problem", spec["workloadDigest"]))
    if "operation" in record and not re.match(r"level\d+/", problem):
        conditions["source"] = record["operation"]["spec"]["reference"]["artifact"]["digest"][:19]
    seconds = None
    if spec["status"] == "passed":
        times = {
            k: nanoseconds(v) for k, v in spec["timing"]["latencyNs"].items() if k != "confidence95"
        }
        time = times[spec["timing"]["primaryStatistic"]]
        seconds = checked_time(time, times.get("minimum", time), times.get("maximum", time)) / 1e9
    contender = str(labels.get("contender", metadata["name"]))
    return Run(problem, contender, file, seconds, conditions, spec["environmentDigest"])


def runs_of_baseline(levels: Document, file: str) -> Iterator[Run]:
    for level, problems in levels.items():
        for name, stats in problems.items():
            if stats is not None:  # KernelBench writes null for a problem that failed.
                time = checked_time(stats["mean"], stats["min"], stats["max"]) / 1e3
                conditions = {"hardware": str(stats["hardware"])} | KERNELBENCH_DEFAULTS
                yield Run(f"{level}/{name.removesuffix('.py')}", "baseline", file, time, conditions)


def read_runs(path: Path) -> list[Run]:
    """Each record or baseline in a file, whatever text surrounds it."""
    data = path.read_bytes()
    # Text copied from a browser has no-break spaces for plain ones.
    text = data.decode(json.detect_encoding(data), "replace").replace("\xa0", " ")
    runs: list[Run] = []
    end = 0
    try:
        for opening in re.finditer(OPENING, text):
            if opening.start() >= end:
                value, end = json.JSONDecoder().raw_decode(text, opening.start())
                is_baseline = opening[1].startswith("level")
                runs += (
                    runs_of_baseline(value, path.name)
                    if is_baseline
                    else [run_of_record(value, path.name)]
                )
    except KeyError as error:
        raise UsageError(f"{path} is damaged: it lacks {error}") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is damaged: {error}") from error
    if not runs:
        raise UsageError(f"{path} holds no KernelIndex record and no KernelBench baseline")
    return runs


def alike_groups(runs: list[Run]) -> list[list[Run]]:
    groups: list[list[Run]] = []
    for run in runs:
        for group in groups:
            if not any(run.differences(other) for other in group):
                group.append(run)
                break
        else:
            groups.append([run])
    return sorted(groups, key=len, reverse=True)


def files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    entries = [entry for entry in sorted(path.glob("[!.]*")) if entry.suffix or entry.is_dir()]
    return [file for entry in entries for file in files_under(entry)]


def compare(console: Console, paths: list[Path]) -> int:
    """Exits with 1 if nothing could be ranked."""
    files = [file for path in paths for file in files_under(path)]
    by_problem = defaultdict(list)
    for file in dict.fromkeys(files):
        for run in read_runs(file):
            by_problem[run.problem].append(run)
    # Beside a record, the rest of a baseline's hundreds of problems are of no interest.
    recorded = {p: runs for p, runs in by_problem.items() if any(run.environment for run in runs)}
    rows: list[list[object]] = []
    notes: list[str] = []
    for problem, runs in (recorded or by_problem).items():
        notes += [
            f"{problem}: {r.contender} ({r.file}) did not pass" for r in runs if not r.seconds
        ]
        groups = alike_groups([run for run in runs if run.seconds])
        for group in groups:
            if len(group) > 1:
                rows += ranking(group)
                if len({run.environment for run in group}) > 1:
                    notes.append(
                        "Some ranked times are from other hosts or software, on like hardware."
                    )
            if group is not groups[0]:
                apart = next(d for a in group for b in groups[0] if (d := a.differences(b)))
                why = "; ".join(f"{key} is {values}" for key, values in apart.items())
                who = f"{group[0].contender} ({group[0].file}, {duration(group[0].seconds)})"
                notes.append(f"{problem}: {who} is not ranked with {groups[0][0].file}: {why}")
        if len(runs) == 1 and recorded:
            notes.append(f"{problem}: no other run is of this problem")
    if rows:
        headers = ["problem", "hardware", "contender", "file", "rank", "time", "slower by"]
        console.print(table(headers, rows, 4))
    for note in dict.fromkeys(notes) or ([] if rows else ["No two runs are of one problem."]):
        say(console, note)
    return 0 if rows else 1


def ranking(group: list[Run]) -> Iterator[list[object]]:
    times = sorted((run.seconds or 0, index) for index, run in enumerate(group))
    for place, (time, index) in enumerate(times):
        run, rank = group[index], 1 + sum(other < time for other, _ in times)
        heading = ["", ""] if place else [run.problem, run.conditions["hardware"]]
        yield [*heading, run.contender, run.file, rank, duration(time), ratio(time / times[0][0])]
