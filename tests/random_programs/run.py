"""Compares seeded random programs with eager, on the interpreter, the CPU and a simulated GPU.

One that differs is shrunk and printed, in the form that finds.py keeps.
"""

import os

os.environ["OMP_WAIT_POLICY"] = "passive"  # There are more threads than cores.

import argparse
import multiprocessing
import re
import signal
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from itertools import takewhile
from threading import Event

from finds import FINDS
from generator import random_program
from judge import ENGINES, EXCUSES, Outcome, judge
from shrink import shrunk

BATCH, MOST_SECONDS = 200, 600
PROCESSES = multiprocessing.get_context("spawn")


def drawn(program):
    return random_program(program) if isinstance(program, int) else program


def judge_in_time(program, **options):
    signal.alarm(MOST_SECONDS)
    warnings.simplefilter("ignore")
    return judge(drawn(program), **options)


def kind_of(outcome):
    """The complaint without its names and numbers."""
    return re.sub(r"\S*(\d|inf|nan)\S*", "", outcome.complaint)[:40]


class Worker:
    """A process that judges programs, and is replaced if one crashes it or hangs."""

    def __init__(self, cache):
        self.cache, self.pool = cache, None

    def judge(self, program, **options):
        self.pool = self.pool or ProcessPoolExecutor(
            1, PROCESSES, os.putenv, ("BALUN_CACHE_DIR", self.cache)
        )
        try:
            return self.pool.submit(judge_in_time, program, **options).result()
        except BrokenProcessPool:
            self.pool = None
            return Outcome("process", "it crashed or hung")

    def report(self, program, outcome):
        engines = (outcome.engine,) if outcome.engine in ENGINES else ENGINES

        def fails(simpler):
            return kind_of(self.judge(simpler, engines=engines)) == kind_of(outcome)

        program = shrunk(program, fails)
        lines = [f"{e}: {self.judge(program, engines=(e,)).complaint or 'right'}" for e in ENGINES]
        traced = self.judge(program, engines=("cpu",), backend="aot_eager").complaint
        return "\n  ".join([*lines, f"PyTorch's tracing alone: {traced or 'right'}", repr(program)])


def run_batch(options, stop, programs):
    tally = Counter()
    with tempfile.TemporaryDirectory() as cache:
        worker = Worker(options.cache or cache)
        for name, program in takewhile(lambda _: not stop.is_set(), programs):
            outcome = worker.judge(program, engines=options.engines)
            tally.update(["programs", *outcome.reached])
            if outcome.complaint:
                tally["wrong"] += 1
                print(f"{name}: {outcome.engine}: {outcome.complaint}", flush=True)
                print(f"{name} shrinks:\n  {worker.report(drawn(program), outcome)}", flush=True)
                if options.first:
                    stop.set()
        if worker.pool:
            worker.pool.shutdown()
    return tally


def seeds(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end or int(first) + 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=seeds, metavar="FIRST[:END]")
    parser.add_argument("--finds", action="store_true", help="run the programs of finds.py too")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--first", action="store_true", help="stop at the first find")
    parser.add_argument("--cache", help="a folder in which to keep the kernels")
    parser.add_argument("--coverage", action="store_true", help="count each variant and rewrite")
    options = parser.parse_args()
    programs = [(f"seed {seed}", seed) for some in options.seeds for seed in some]
    programs += FINDS.items() if options.finds else []
    batches = [programs[i : i + BATCH] for i in range(0, len(programs), BATCH)]
    with ThreadPoolExecutor(options.jobs) as threads:
        tally = sum(threads.map(partial(run_batch, options, Event()), batches), Counter())
    for name in sorted(tally) if options.coverage else ():
        print(f"{tally[name]:6} {name}")
    counts = ", ".join(f"{tally[engine]} on {engine}" for engine in ENGINES)
    print(f"{tally['programs']} programs ({counts}): {tally['wrong']} differ from eager")
    for excuse in EXCUSES:
        print(f"In {tally[excuse]} others, {excuse}")
    return bool(tally["wrong"])


if __name__ == "__main__":
    sys.exit(main())
