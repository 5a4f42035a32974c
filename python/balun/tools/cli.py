"""The `balun` command."""

import argparse
import io
import json
import re
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from rich.progress import MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from balun.tools import results as figures
from balun.tools import tables
from balun.tools.errors import UsageError, one_line
from balun.tools.problems import WORKLOADS, find_problems
from balun.tools.settings import INPUT_KINDS, PEERS, Settings
from balun.tools.suite import Result, run_suite


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def some_of(choices: Sequence[str]) -> Callable[[str], tuple[str, ...]]:
    def parse(text: str) -> tuple[str, ...]:
        names = tuple(dict.fromkeys(name.strip() for name in text.split(",")))
        for name in set(names) - set(choices):
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(choices)}")
        return names

    return parse


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) <= 1e6:
            raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most 1000000")
        return kind(text)

    return number


def variable_axis(text: str) -> tuple[str | None, int, str, int | None]:
    found = re.fullmatch(r"(?:(\w+):)?(-?\d+)=([A-Za-z_]\w*)(?::(\d+))?", text)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 0=batch or x:1=tokens:512")
    return found[1], int(found[2]), found[3], int(found[4]) if found[4] else None


def make_parser() -> Parser:
    problems = Parser(add_help=False, argument_default=argparse.SUPPRESS)
    add = problems.add_argument
    add(
        "targets",
        nargs="*",
        metavar="TARGET",
        default=list(WORKLOADS),
        help=f"a problem file, a folder of them, or (by default all of) {', '.join(WORKLOADS)}",
    )
    add("--device", choices=["auto", "cpu", "cuda"], help="default: cuda if there is one")
    add("--dtype", choices=["float32", "float16", "bfloat16"])
    add("--tf32", choices=["default", "on", "off"], help="for CUDA convolutions and matmuls")
    add("--strict", action="store_true", help="fail instead of falling back to PyTorch")
    add("--freeze", action="store_true", help="let Balun and Inductor prepare the weights once")
    add("--batch", type=positive(int), help="in place of each problem's batch_size")
    add("--shrink", action="store_true", help="halve batch_size down to 30 GFLOP and 500 MB")
    add("--fit", action="store_true", help="halve batch_size until the problem fits in memory")
    add("--timeout", type=positive(float), metavar="SECONDS", help="for each problem (900)")
    add("--json", action="store_true", default=False, help="print a line of JSON for each problem")
    add("--verbose", action="store_true", help="show the problems' own output, and tracebacks")

    judged = Parser(add_help=False, argument_default=argparse.SUPPRESS)
    judged.add_argument("--backend", help="the torch.compile backend under test (balun)")

    outputs = Parser(add_help=False)
    add = outputs.add_argument
    add("--records", type=Path, metavar="DIR", help="write a KernelIndex record for each run")
    add("--plot", type=Path, metavar="FILE", help="draw speed-ups and a roofline")

    parser = Parser(
        prog="balun", description="Measure, check, explain and export what Balun compiles."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, about: str, *parents: Parser) -> Callable[..., argparse.Action]:
        return commands.add_parser(
            name, help=about, description=about, parents=parents, argument_default=argparse.SUPPRESS
        ).add_argument

    add = command("bench", "check and time problems beside peers", problems, judged, outputs)
    add(
        "--against",
        type=some_of(PEERS),
        metavar="PEERS",
        help=f"some of {','.join(PEERS)} (the first two)",
    )
    add("--budget", type=positive(float), metavar="SECONDS", help="for each contender on CPU (2)")
    add("--jobs", type=positive(int), help="problems that compile at once; timing is never shared")
    add("--keep-caches", action="store_true", help="use the compilers' caches: quicker, not cold")
    add = command("check", "compare eager, Balun and float64", problems, judged)
    add("--inputs", type=some_of(INPUT_KINDS), help=f"some of {','.join(INPUT_KINDS)} (all)")
    add = command("explain", "show kernels, rewrites and fallbacks", problems)
    add("--ir", action="store_true", help="add the program and its IR")
    add("--source", action="store_true", help="add the generated source")
    add("--time", action="store_true", help="add a time for each kernel")
    add = command("export", "write a model as a folder that runs without Python")
    add("file", metavar="FILE", help="a problem file, or a built-in workload")
    add("-o", "--output", type=Path, required=True, metavar="FOLDER", help="such as model.balun")
    add("--weights", type=Path, metavar="FILE", help="a state_dict that torch.save wrote")
    add("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    add(
        "--axis",
        type=variable_axis,
        action="append",
        default=[],
        metavar="[INPUT:]AXIS=SIZE[:MOST]",
        help="one that varies, as in 0=batch:64",
    )
    add("--target", action="append", default=[], help="x86-64-v3, sm_90a, ... (this processor)")
    add("--threads", type=positive(int), action="append", default=[], help="to ship kernels for")
    add = command("report", "make tables, records and plots from `bench --json`", outputs)
    add("files", nargs="+", type=Path, metavar="FILE")
    add = command("compare", "rank records and KernelBench baselines, like with like")
    add("files", nargs="+", type=Path, metavar="FILE")
    command("doctor", "test this installation, and say how to mend it")
    return parser


def run_problems(options: argparse.Namespace) -> list[Result]:
    given = {f.name: getattr(options, f.name) for f in fields(Settings) if f.name in options}
    problems, results = find_problems(options.targets), []
    log = tables.make_console(sys.stderr)
    columns = (
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(
        *columns, console=log, transient=True, redirect_stdout=False, disable=not log.is_terminal
    ) as progress:
        task = progress.add_task("", total=len(problems))

        def show(stage: str) -> None:
            progress.update(task, description=tables.plain(stage))
            if "verbose" in options:
                tables.say(log, f"{progress.tasks[task].elapsed:6.1f} s  {stage}")

        with closing(run_suite(options.command, problems, Settings(**given), show)) as suite:
            for result in suite:
                results.append(result)
                progress.advance(task)
                if options.json:
                    print(json.dumps(result), flush=True)
                if len(problems) > 1:
                    tables.say(log, f"[{len(results)}/{len(problems)}] {tables.headline(result)}")
    return results


def check_outputs(options: argparse.Namespace) -> None:
    """Fail before the measuring, not after it."""
    if getattr(options, "records", None):
        if not find_spec("rfc8785"):
            raise UsageError(
                "records need rfc8785; or save --json, and run `balun report` elsewhere"
            )
        options.records.mkdir(parents=True, exist_ok=True)
    if getattr(options, "plot", None):
        if not find_spec("matplotlib"):
            raise UsageError("plots need matplotlib; run `pip install matplotlib`")
        if options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise UsageError(f"{options.plot} should end in .png, .svg or .pdf")
        options.plot.parent.mkdir(parents=True, exist_ok=True)


def present(options: argparse.Namespace, results: list[Result]) -> None:
    console = tables.make_console(sys.stderr if getattr(options, "json", False) else sys.stdout)
    if options.command == "explain":
        from balun.tools.explain import Explanation

        for result in results:
            if "explanation" in result and not options.json:
                explanation = Explanation(**result["explanation"])
                print(f"{tables.plain(tables.title(result))}: {explanation}\n")
    elif options.command == "check":
        if any(result.get("checks") for result in results):
            tables.print_checks(console, results)
    elif any("contenders" in result for result in results):
        tables.print_bench(console, results)
        if options.records:
            from balun.tools.records import write_records

            write_records(results, options.records)
        if options.plot:
            from balun.tools.plot import plot

            plot(results, options.plot)
    for result in results:
        for complaint in figures.complaints(result):
            print(f"balun: {tables.plain(complaint)}", file=sys.stderr)


def run(options: argparse.Namespace) -> int:
    if options.command == "doctor":
        from balun.tools.doctor import doctor

        return doctor(tables.make_console())
    if options.command == "compare":
        from balun.tools.compare import compare

        return compare(tables.make_console(), options.files)
    if options.command == "export":
        from balun.tools.export import export_problem

        return export_problem(options)
    check_outputs(options)
    if options.command == "report":
        results = [result for file in options.files for result in figures.read_results(file)]
        try:
            present(options, results)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise UsageError(f"these are not the results of `balun bench` ({error!r})") from error
        return 0
    results = run_problems(options)
    present(options, results)
    return int(any(map(figures.failed, results)))


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' names, in an ASCII locale.
    # Being terminated is an interruption too: the problems' processes must be stopped.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return run(make_parser().parse_args(arguments))
    except (UsageError, OSError) as error:
        print(f"balun: {tables.plain(one_line(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("balun: interrupted; the same command resumes", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
