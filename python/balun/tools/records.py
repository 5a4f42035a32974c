"""Results as KernelIndex records: one file for each contender on each problem."""

import hashlib
import json
import math
import re
from pathlib import Path
from typing import Any

import rfc8785

from balun.tools.problems import WORKLOADS
from balun.tools.settings import CUDA_TRIALS, CUDA_WARM_UPS, SEED
from balun.tools.suite import Result

Document = dict[str, Any]

API_VERSION = "kernelindex.dev/v1alpha1"
COMPARATOR = "eager_then_float64"
DTYPES = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def digest(document: Document) -> str:
    content = {key: document[key] for key in ("apiVersion", "kind", "spec")}
    return "sha256:" + hashlib.sha256(rfc8785.dumps(content)).hexdigest()


def confidence95(mean: float, std: float, count: int, least: float, most: float) -> list[int]:
    margin = 1.96 * std / math.sqrt(count)
    return [round(max(least, mean - margin)), round(min(most, mean + margin))]


def slug(text: str, separator: str = "-") -> str:
    return separator.join(re.findall("[a-z0-9]+", text.lower()))[:100] or "unnamed"


def document(kind: str, title: str, spec: Document, **metadata: Any) -> Document:
    metadata = {"name": slug(title), "title": title[:200]} | metadata
    return {"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": spec}


def tensors(role: str, shapes: list[Document]) -> Document:
    return {
        f"{role}_{number}": {
            "shape": t["shape"] or [1],
            "dtype": DTYPES.get(t["dtype"], t["dtype"]),
        }
        for number, t in enumerate(shapes, 1)
    }


def operation_of(result: Result) -> Document:
    source = f"sha256:{result['source_sha256']}"
    spec: Document = {
        "family": slug(result["problem"]),
        "axes": {},
        "semantics": {
            "mutation": "in_place" if result["mutates"] else "none",
            "determinism": "unspecified",
        },
        "reference": {"language": "python", "artifact": {"uri": f"urn:{source}", "digest": source}},
    }
    for role in ("input", "output"):
        listed = [{"name": n, "tensor": t} for n, t in tensors(role, result[f"{role}s"]).items()]
        spec[f"{role}s"] = listed or [{"name": "none"}]
    return document("OperationSpec", result["problem"], spec)


def workload_of(result: Result, operation: Document) -> Document:
    data = {"data": {"generator": "get_inputs", "seed": SEED}}
    policies = {"nanPolicy": "exact_match", "infinityPolicy": "exact_match"}
    spec = {
        "operationSpecDigest": digest(operation),
        "axes": {"batch_size": result["batch_size"]} if result["batch_size"] else {},
        "tensors": {name: t | data for name, t in tensors("input", result["inputs"]).items()},
        "correctness": {"comparator": COMPARATOR} | policies,
    }
    return document("WorkloadCase", result["problem"], spec)


def implementation_of(result: Result, name: str, operation: Document) -> Document:
    spec = {
        "projectRevision": {"version": result["contenders"][name].get("version", "unknown")},
        "operation": {"specDigest": digest(operation)},
        "callable": {"language": "python", "symbol": name + "_frozen" * result.get("freeze", 0)},
        "support": {
            "hardwareArchitectures": [result["machine"]["architecture"]],
            "dtypes": [DTYPES[result["dtype"]]],
        },
        "licensing": {},
    }
    return document("ImplementationRevision", f"{name} · {result['problem']}", spec)


def precision_of(result: Result) -> str:
    return ", ".join(f"{operator} {value}" for operator, value in result["precision"].items())


def protocol_of(result: Result) -> Document:
    machine = result["machine"]
    measurement: Document
    if machine["device"] == "cuda":
        measurement = {"timer": "cuda_events", "primaryStatistic": "mean", "samples": CUDA_TRIALS}
        measurement |= {"warmupIterations": CUDA_WARM_UPS, "synchronization": "device"}
        method = "KernelBench's protocol: L2 flushed before each trial, other streams watched"
    else:
        measurement = {"timer": "monotonic_clock", "primaryStatistic": "median"}
        method = f"Warm contenders interleaved for a time budget, on {machine['threads']} threads"
    spec = {
        "harness": {"name": "balun bench", "version": machine["balun"]},
        "measurement": measurement | {"compileIncluded": False, "setupIncluded": False},
        "correctness": {"reference": "PyTorch eager, then float64", "comparator": COMPARATOR},
        "comparability": {
            "family": f"balun_{machine['device']}",
            "notes": f"{method}. Float32 precision: {precision_of(result)}.",
        },
    }
    return document("BenchmarkProtocol", f"Balun timing on {machine['device']}", spec)


def environment_of(machine: Document) -> Document:
    hardware = {
        "vendor": slug(machine["vendor"], "_"),
        "product": machine["product"],
        "architecture": machine["architecture"],
        "memoryBytes": machine["memory_bytes"],
    }
    optional = {"driver": "driver", "cudaToolkit": "cuda", "compiler": "compiler"}
    software = {
        field: machine[key][:100] for field, key in optional.items() if machine.get(key)
    } | {
        "operatingSystem": machine["system"],
        "framework": {"name": "pytorch", "version": machine["torch"]},
        "libraries": {key: machine[key] for key in ("balun", "python", "cudnn") if key in machine},
    }
    settings = {"environmentVariables": machine["variables"]}
    spec = {"hardware": hardware, "software": software, "settings": settings}
    return document("ExecutionEnvironment", machine["product"], spec)


def outcome_of(result: Result, entry: Document) -> Document:
    """The part of a run's spec that was measured."""
    check, timing = entry.get("check", {}), entry.get("timing", {})
    spec: Document = {"status": entry["status"], "observedAt": result["observed_at"]}
    if "error" in check:
        spec["correctness"] = {"comparator": COMPARATOR, "maximumAbsoluteError": check["error"]}
    ns = {key: round(value * 1e9) for key, value in timing.items()}
    if timing:
        latency: Document = {key: ns[key] for key in ("mean", "median", "minimum", "maximum")}
        count = timing["samples"]
        latency["confidence95"] = confidence95(
            ns["mean"], ns["std"], count, ns["minimum"], ns["maximum"]
        )
        statistic = protocol_of(result)["spec"]["measurement"]["primaryStatistic"]
        spec["timing"] = {"samples": count, "latencyNs": latency, "primaryStatistic": statistic}
    first_call = "cold_first_call" if entry.get("cold") else "cached_first_call"
    measurements = [
        ("latency", "ns", "std", ns.get("std")),
        (first_call, "s", "single", entry.get("first_call_seconds")),
        ("own_compile_time", "s", "single", entry.get("own_compile_seconds")),
        ("memory", "bytes", "max", entry.get("peak_bytes")),
        ("error_from_float64", "absolute", "max", check.get("float64_error")),
        ("eager_error_from_float64", "absolute", "max", check.get("eager_float64_error")),
        (
            "kernelbench_check_passed",
            "boolean",
            "single",
            check and int(check["passes_kernelbench"]),
        ),
    ]
    spec["measurements"] = [
        {"metric": metric, "unit": unit, "statistic": statistic, "value": value}
        for metric, unit, statistic, value in measurements
        if isinstance(value, int | float)
    ]
    return spec


def record_of(result: Result, name: str) -> Document:
    operation = operation_of(result)
    parts = {
        "protocol": protocol_of(result),
        "environment": environment_of(result["machine"]),
        "workload": workload_of(result, operation),
        "implementation": implementation_of(result, name, operation),
    }
    spec = outcome_of(result, result["contenders"][name])
    spec |= {f"{key}Digest": digest(part) for key, part in parts.items()}
    labels = {
        "problem": (WORKLOADS.get(result["problem"]) or result["problem"])[:200],
        "contender": name,
        "dtype": result["dtype"],
        "precision": precision_of(result),
        "sizes": f"batch_size {result['batch_size']}" if result["shrunk_from"] else "as defined",
        "threads": str(result["machine"].get("threads", "")),
    }
    run = document("BenchmarkRun", f"{result['problem']} · {name}", spec, labels=labels)
    return {"run": run, **parts, "operation": operation}


def write_records(results: list[Result], folder: Path) -> None:
    """A problem that eager itself could not run has no outputs to describe, and gets no record."""
    records = [record_of(r, name) for r in results if "outputs" in r for name in r["contenders"]]
    for record in records:
        path = folder / f"{record['run']['metadata']['name']}-{digest(record['run'])[7:19]}.json"
        draft = path.with_name(f".{path.name}.part")
        try:
            draft.write_text(json.dumps(record, indent=2) + "\n")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
