"""Runs each problem in a process of its own, so that a crash or a time-out costs one row.

A result is a JSON object that the process fills in and sends with each change of stage, so
whatever it had learnt survives it. Results are described in docs/measuring.md.
"""

import hashlib
import json
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Generator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import balun
from balun.tools.errors import is_out_of_memory, one_line
from balun.tools.problems import Problem
from balun.tools.settings import Settings

Result = dict[str, Any]

WAITING, DONE = "waiting", "done"
LONG_SUITE = 8


@dataclass
class Job:
    """One command on one problem, as its process sees it."""

    command: str
    problem: Problem
    settings: Settings
    pipe: Connection
    result: Result = field(default_factory=dict)

    def stage(self, doing: str) -> None:
        self.pipe.send((doing, self.result))

    def wait_for_turn(self) -> None:
        """Block until the machine is ours alone, and learn its ceilings if they are known."""
        self.stage(WAITING)
        self.result["ceilings"] = self.pipe.recv()

    def failure(self, error: Exception, status: str) -> dict[str, str]:
        traceback.print_exception(error)  # Seen under --verbose.
        status = "resource_exceeded" if is_out_of_memory(error) else status
        return {"status": status, "reason": one_line(error)}

    def main(self, scratch: str) -> None:
        os.setsid()  # Compilers that it starts can then be stopped with it.
        if not self.settings.verbose:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        os.dup2(2, 1)
        if self.command == "bench" and not self.settings.keep_caches:
            for variable in (
                "BALUN_CACHE_DIR",
                "TORCHINDUCTOR_CACHE_DIR",
                "TRITON_CACHE_DIR",
                "CUDA_CACHE_PATH",
            ):
                os.environ[variable] = tempfile.mkdtemp(dir=scratch)
        try:
            from balun.tools import measure  # Only this process pays for importing torch.

            getattr(measure, self.command)(self)
        except Exception as error:
            self.result["failure"] = self.failure(error, "runtime_error")
        self.stage(DONE)
        self.pipe.poll(None)  # The parent ends the group, which is quicker than an orderly exit.


class Worker:
    """A job, as the parent sees it."""

    def __init__(
        self, context: Any, command: str, problem: Problem, settings: Settings, stack: ExitStack
    ) -> None:
        self.pipe, theirs = context.Pipe()
        self.stage, self.limit, self.spent = "starting", settings.timeout, 0.0
        self.result: Result = {
            "problem": problem.name,
            "level": problem.level,
            "observed_at": datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.000Z"),
        }
        scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        job = Job(command, problem, settings, theirs, self.result)
        self.process = context.Process(target=job.main, args=(scratch,))
        self.process.start()
        stack.callback(self.stop)
        theirs.close()

    def advance(self, show: Callable[[str], None]) -> None:
        """Follow the job until it waits for its turn or ends."""
        start = time.monotonic() - self.spent
        while self.stage not in (WAITING, DONE):
            show(f"{self.result['problem']}: {self.stage}")
            try:
                if self.pipe.poll(max(0, start + self.limit - time.monotonic())):
                    self.stage, self.result = self.pipe.recv()
                else:
                    self.fail("timeout", f"no result after {self.limit:g} s")
            except (EOFError, OSError):
                self.process.join(5)
                code = self.process.exitcode or 0
                if code == -signal.SIGKILL:
                    self.fail("resource_exceeded", "killed, probably for lack of memory,")
                else:
                    cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
                    self.fail("runtime_error", f"crashed ({cause})")
        self.spent = time.monotonic() - start

    def take_turn(self, ceilings: Any, show: Callable[[str], None]) -> Result:
        if self.stage == WAITING:
            self.stage = "resuming"
            with suppress(OSError):  # If it has died, advance finds out how.
                self.pipe.send(ceilings)
            self.advance(show)
        self.stop()
        return self.result

    def fail(self, status: str, reason: str) -> None:
        self.result["failure"] = {"status": status, "reason": f"{reason} while {self.stage}"}
        self.stage = DONE

    def stop(self) -> None:
        if self.process.pid and not self.pipe.closed:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()
            self.process.join()
            self.pipe.close()


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "balun"
    return Path(os.environ.get("BALUN_CACHE_DIR") or default)


def journal_for(command: str, problems: list[Problem], settings: Settings) -> Path:
    """Where an unfinished run keeps its results. Any change to it, or to Balun, starts afresh."""
    package = (file for folder in balun.__path__ for file in Path(folder).rglob("*.*"))
    files = [p.path for p in problems] + sorted(f for f in package if f.suffix in (".py", ".so"))
    key = repr((command, settings, [(file, file.stat().st_mtime_ns) for file in files]))
    cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    return cache_folder() / f"unfinished-{hashlib.sha256(key.encode()).hexdigest()[:16]}.jsonl"


def process_context(problems: list[Problem], settings: Settings) -> Any:
    """A long suite on CPU imports PyTorch once, and forks. CUDA does not survive a fork."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages: PyTorch's best on CPU.
    # Each problem's process is killed, and leaves its semaphores for the tracker to remove.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker:UserWarning")
    if settings.device != "cpu" or len(problems) < LONG_SUITE:
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    compilers = ["torch._inductor.compile_fx"] * settings.keep_caches  # Else part of a first call.
    # Not Balun, which would stop sharing PyTorch's threads once it had been forked.
    context.set_forkserver_preload(["torch._dynamo", "torch._inductor.config", *compilers])
    return context


def run_suite(
    command: str, problems: list[Problem], settings: Settings, show: Callable[[str], None]
) -> Generator[Result, None, None]:
    """Results in order. `jobs` problems compile side by side, then are measured one at a time."""
    journal = journal_for(command, problems, settings)
    journal.touch()
    finished = journal.read_text().split("\n")[:-1]  # The last line is empty, or was cut short.
    journal.write_text("".join(line + "\n" for line in finished))
    context, ceilings = process_context(problems, settings), None
    for line in finished:
        result = json.loads(line)
        ceilings = result.get("ceilings") or ceilings
        yield result | {"resumed": True}
    for first in range(len(finished), len(problems), settings.jobs):
        with ExitStack() as stack:
            group = problems[first : first + settings.jobs]
            workers = [Worker(context, command, problem, settings, stack) for problem in group]
            for worker in workers:
                worker.advance(show)
            for worker in workers:
                result = worker.take_turn(ceilings, show)
                ceilings = result.get("ceilings") or ceilings
                with journal.open("a") as file:
                    print(json.dumps(result), file=file)
                yield result
    journal.unlink(missing_ok=True)
