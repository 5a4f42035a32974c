"""Checks and times the rows of shapes.py or features.py, with their tile choices, on a GPU.

It gives a line of JSON each, and a table. Each shape has a process, so that they compile side by
side and a hang costs one row. They take turns on the GPU. Times are medians,
by KernelBench's protocol otherwise.
"""

import argparse
import fcntl
import json
import multiprocessing.connection
import os
import re
import signal
import statistics
import tempfile
from contextlib import contextmanager
from functools import partial

import torch
from features import GROUPS
from shapes import PORTABLE, SHAPES, workload

import balun
from balun.tools.correctness import Reference
from balun.tools.problems import find_problems
from balun.tools.timing import L2_FLUSH_BYTES, cuda_trial

SECONDS_A_TURN = 30


@contextmanager
def turn_on_gpu(lock_path):
    with open(lock_path) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        signal.alarm(SECONDS_A_TURN)
        try:
            yield
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        finally:
            signal.alarm(0)


def milliseconds(call, flush):
    first = cuda_trial(call, flush)[0]
    trials = 1 if first > 0.1 else 5 if first > 0.005 else 15
    return 1e3 * statistics.median(cuda_trial(call, flush)[0] for _ in range(trials))


def choose(choice):
    os.environ["BALUN_CUDA_TIER"] = "sm_80" if PORTABLE in choice else ""
    os.environ["BALUN_CUDA_TUNE"] = choice


def forget_kernels(segments):
    """So that the next call compiles under the next choice, without being traced again."""
    for segment in segments:
        sessions = segment.run_kernel.segment.sessions
        for addresses in list(sessions.by_addresses):
            sessions.end(addresses)


def sweep(name, shape, defaults_only, lock_path, results_path):
    torch.set_grad_enabled(False)
    balun.allow_rnn()
    precision = "tf32" if shape.tf32 else "ieee"
    torch.backends.cudnn.conv.fp32_precision = torch.backends.cudnn.rnn.fp32_precision = precision
    with torch.device("cuda"):
        model, inputs = shape.build()
        flush = torch.empty(L2_FLUSH_BYTES // 8, dtype=torch.int64)
    compiled = shape.contender(model, inputs)
    with turn_on_gpu(lock_path):
        reference = Reference(model, inputs, read_only=True)
        eager = milliseconds(partial(model, *inputs), flush)
        reference.restore()

    for choice in ["", *([] if defaults_only else shape.choices.split())]:
        choose(choice)
        with balun.record(timing=True) as recording:
            compiled(*inputs)
        segments = recording.segments  # An exported model has none.
        kernels = [kernel for segment in segments for kernel in segment.report["kernels"]]
        with turn_on_gpu(lock_path):
            reference.restore()
            verdict = reference.compare(
                reference.observe(compiled), outputs_only=shape.outputs_only
            )
            row = {"shape": name, "choice": choice, "eager_ms": eager} | verdict.as_json()
            row["ms"] = milliseconds(partial(compiled, *inputs), flush)
            row["kernel_ms"] = [
                milliseconds(partial(segment.run_kernel, i), flush)
                for segment in segments[:1]
                for i in range(len(segment.report["kernels"]))[:6]
            ]
            forget_kernels(segments)
            del recording, segments
        row["bytes"] = sum(kernel["bytes"] for kernel in kernels if not kernel["conditional"])
        row["variants"] = [launch["variant"] for kernel in kernels for launch in kernel["launches"]]
        with open(results_path, "a") as results:
            print(json.dumps(row), file=results)


def print_table(rows):
    print(f"{'ms':>8} {'eager':>8} {'TB/s':>5}")
    for row in rows:
        eager = f"{row['eager_ms']:8.3f}" if not row["choice"] else " " * 8
        label = f"  {row['choice']}" if row["choice"] else row["shape"]
        parts = " ".join(f"{ms:.3f}" for ms in row["kernel_ms"]) if row["kernel_ms"][1:] else ""
        doubts = row["reason"] or ("" if row["passes_kernelbench"] else "(fails the plain check)")
        rate = row["bytes"] / row["ms"] / 1e9
        print(f"{row['ms']:8.3f} {eager} {rate:5.2f} {label} {parts} {doubts}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", help="the file of JSON lines to write")
    parser.add_argument("--group", choices=GROUPS, help="of features.py, in place of shapes.py")
    parser.add_argument("--only", default="", help="a regular expression for the shapes' names")
    parser.add_argument("--defaults", action="store_true", help="try no other tile choices")
    parser.add_argument("--jobs", type=int, default=min(8, os.cpu_count()))
    parser.add_argument("--problems", help="a folder of KernelBench files, to join the shapes")
    options = parser.parse_args()
    shapes = GROUPS.get(options.group, SHAPES)
    for problem in find_problems([options.problems] if options.problems else []):
        shapes[problem.name] = workload(str(problem.path))
    names = [name for name in shapes if re.search(options.only, name)]
    open(options.results, "w").close()

    # Forked before CUDA starts, so PyTorch is imported once.
    import torch._dynamo.backends.common  # noqa: F401

    context, running, crashed = multiprocessing.get_context("fork"), {}, []
    with tempfile.NamedTemporaryFile() as lock:
        waiting = names[::-1]
        while waiting or running:
            while waiting and len(running) < options.jobs:
                name = waiting.pop()
                arguments = (name, shapes[name], options.defaults, lock.name, options.results)
                process = context.Process(target=sweep, name=name, args=arguments)
                process.start()
                running[process.sentinel] = process
            for sentinel in multiprocessing.connection.wait(running):
                process = running.pop(sentinel)
                process.join()
                crashed += [process.name] * bool(process.exitcode)

    with open(options.results) as results:
        rows = sorted(map(json.loads, results), key=lambda row: names.index(row["shape"]))
    print_table(rows)
    for name in crashed:
        print(f"{name}: crashed or hung")
    return bool(crashed) or any(row["status"] != "passed" for row in rows)


if __name__ == "__main__":
    raise SystemExit(main())
