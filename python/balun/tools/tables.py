"""Results as tables."""

import statistics
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Column, Table

from balun.tools import results as figures
from balun.tools.suite import Result

WORST_ROWS = 10


def plain(text: object) -> str:
    """Text from a user's file, with nothing that a terminal would act on."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def make_console(file: TextIO | None = None) -> Console:
    file = file or sys.stdout
    width = None if file.isatty() else 200
    return Console(file=file, width=width, markup=False, emoji=False, highlight=False)


def say(console: Console, line: str) -> None:
    console.print(plain(line), soft_wrap=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]], text_columns: int = 1) -> Table:
    columns = [
        Column(plain(header), justify="left" if index < text_columns else "right", overflow="fold")
        for index, header in enumerate(headers)
    ]
    made = Table(*columns, box=SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        made.add_row(*map(plain, row))
    return made


def scaled(value: float | None, units: dict[str, float]) -> str:
    if value is None:
        return ""
    unit = max((u for u in units if value >= units[u] * 0.9995), key=units.__getitem__, default="")
    unit = unit or next(iter(units))
    number = value / units[unit]
    return f"{number:.3g} {unit}" if number < 999.5 else f"{number:.0f} {unit}"


def duration(seconds: float | None) -> str:
    return scaled(seconds, {"us": 1e-6, "ms": 1e-3, "s": 1})


def amount(count: float | None, unit: str = "B") -> str:
    return scaled(count, {p + unit: 1e3**i for i, p in enumerate(["", "k", "M", "G", "T"])})


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def title(result: Result) -> str:
    shrunk = result.get("shrunk_from")
    mark = f" (batch {shrunk} -> {result['batch_size']})" if shrunk else ""
    return f"{result['problem']}{mark}"


def headline(result: Result) -> str:
    ratios = ((peer, figures.speedup(result, peer)) for peer in figures.peers([result]))
    facts = [duration(figures.seconds(result, result.get("subject", "")))]
    facts += [f"{ratio(value)} {peer}" for peer, value in ratios if value]
    outcome = "failed" if figures.failed(result) else ", ".join(facts) or "done"
    return f"{title(result)}: {outcome}{' (from the interrupted run)' * ('resumed' in result)}"


def plain_check(verdict: dict[str, Any]) -> str:
    return {True: "pass", False: "fail", None: ""}[verdict.get("passes_kernelbench")]


def caveat(entry: dict[str, Any]) -> str:
    if entry.get("fallbacks"):
        return f" ({len(entry['fallbacks'])} fell back)"
    return " (nothing compiled)" if entry.get("reports") == [] else ""


def bench_rows(result: Result) -> Iterable[list[str]]:
    label, floor = title(result), figures.floor_seconds(result)
    if "contenders" not in result:
        yield [label, "", result["failure"]["status"]]
    for name, entry in reversed(result.get("contenders", {}).items()):
        ours, timing = name == result["subject"], entry.get("timing")
        if timing:
            time, first = timing["seconds"], entry.get("first_call_seconds")
            own = entry.get("own_compile_seconds")
            yield [
                label,
                name + caveat(entry),
                duration(time),
                f"{timing['std'] / time:.1%}",
                "" if ours else ratio(figures.speedup(result, name)),
                f"{floor / time:.0%}" if ours and floor else "",
                duration(first) + (" cached" if first and not entry.get("cold") else ""),
                duration(first and max(0, first - time)) + (f" ({duration(own)})" if own else ""),
                amount(entry.get("peak_bytes")),
                plain_check(entry.get("check", {})),
            ]
        else:
            status = entry if "reason" in entry else result.get("failure", entry)
            yield [label, name, status["status"]]
        label = ""


def print_bench(console: Console, results: list[Result]) -> None:
    headers = ["problem", "contender", "time", "std", "speed-up", "of floor", "first call"]
    headers += ["compile (own)", "memory", "plain check"]
    console.print(table(headers, (row for result in results for row in bench_rows(result)), 2))
    if len(results) > 1:
        print_summary(console, results)
    for line in dict.fromkeys(line for r in results if r.get("ceilings") for line in setting(r)):
        say(console, line)


def setting(result: Result) -> Iterable[str]:
    machine = result["machine"]
    threads = f", {machine['threads']} threads" if "threads" in machine else ""
    precision = ", ".join(f"{op} {value}" for op, value in result["precision"].items())
    software = f"PyTorch {machine['torch']}; {result['dtype']}; {precision}"
    yield f"{machine['product']}{threads}; {software}{'; frozen' * result.get('freeze', False)}"
    yield "Ceilings: " + ", ".join(
        f"{name} {amount(rate, 'B/s' if name in ('copy', 'fill', 'read') else 'FLOP/s')}"
        for name, rate in result["ceilings"].items()
    )


def class_rows(results: list[Result]) -> Iterable[list[str]]:
    timed = [result for result in results if figures.worst_speedup(result)]
    kinds = sorted({figures.kind_of(result) for result in timed} - {""})
    groups = {kind: [r for r in timed if figures.kind_of(r) == kind] for kind in kinds}
    groups["not shortened by algebra"] = [r for r in timed if not figures.shortened_by_algebra(r)]
    for name, group in (groups | {"all": timed}).items():
        if not group:
            continue
        floors = [figures.floor_seconds(r) / figures.subject(r)["timing"]["seconds"] for r in group]
        compiles = [figures.subject(r).get("own_compile_seconds", 0) for r in group]
        yield [
            name,
            str(len(group)),
            ratio(figures.scores(group, figures.FASTEST)[0]),
            ratio(min(map(figures.worst_speedup, group))),
            f"{statistics.median(filter(None, floors)):.0%}" if any(floors) else "",
            duration(statistics.median(compiles) or None),
        ]


def print_summary(console: Console, results: list[Result]) -> None:
    levels = sorted({result["level"] for result in results} - {""})
    groups = {level: [r for r in results if r["level"] == level] for level in levels}
    rows, peers = [], figures.peers(results)
    for level, group in (groups | {"all": results}).items():
        right = sum(not figures.failed(result) for result in group)
        for peer in peers + [figures.FASTEST] * (len(peers) > 1):
            mean, *fast = figures.scores(group, peer)
            rows.append(
                [level, peer, f"{right}/{len(group)}", ratio(mean), *map("{:.0%}".format, fast)]
            )
    console.print(
        table(["level", "against", "right", "geometric mean", "fast_1", "fast_2"], rows, 2)
    )
    if len(results) > WORST_ROWS:
        headers = ["class", "problems", "over the fastest peer", "least", "median of floor"]
        console.print(table([*headers, "median own compile"], class_rows(results)))
        worst = sorted(results, key=figures.worst_speedup)[:WORST_ROWS]
        rows = [[title(r), ratio(figures.worst_speedup(r) or None) or "no time"] for r in worst]
        console.print(table(["worst rows", "against the fastest peer"], rows))


def print_checks(console: Console, results: list[Result]) -> None:
    def error(value: float | None) -> str:
        return "" if value is None else f"{value:.2g}"

    rows = [
        [
            title(result),
            kind,
            {"passed": "right", "invalid_reference": "eager refuses"}.get(v["status"], v["status"]),
            *(error(v.get(key)) for key in ("error", "float64_error", "eager_float64_error")),
            plain_check(v),
        ]
        for result in results
        for kind, v in (result.get("checks") or {"": result["failure"]}).items()
    ]
    headers = ["problem", "inputs", "verdict", "from eager", "from float64", "eager from float64"]
    console.print(table([*headers, "plain check"], rows, 3))
