"""The picture of a benchmark: speed-ups, and a roofline."""

from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from balun.tools import results as figures
from balun.tools.suite import Result
from balun.tools.tables import plain, title

MOST_NAMED_ROWS = 10
PEER_COLOURS = ("#9aa5b1", "#1f6fb2", "#e08e2b", "#3f9b6d", "#8e5ea2")
STYLE: Any = {
    "text.parse_math": False,  # Names from users' files stay text.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "legend.frameon": False,
    "font.size": 9,
}


def plot(results: list[Result], path: Path) -> None:
    timed = [result for result in results if figures.worst_speedup(result)]
    with mpl.rc_context(STYLE):
        figure = Figure(figsize=(11, 4.2), layout="constrained")
        left, right = figure.subplots(1, 2)
        (draw_bars if len(timed) <= MOST_NAMED_ROWS else draw_curves)(left, timed)
        if counted := [result for result in timed if figures.kernels(result)]:
            draw_roofline(right, counted)
        else:
            right.remove()
        machines = dict.fromkeys(f"{r['machine']['product']}, {r['dtype']}" for r in timed)
        figure.suptitle(plain("; ".join(machines)), x=0.01, ha="left", weight="bold")
        figure.savefig(path, dpi=150)


def draw_bars(axes: Axes, results: list[Result]) -> None:
    peers = figures.peers(results)
    for index, peer in enumerate(peers):
        height = 0.8 / len(peers)
        rows = [row for row, result in enumerate(results) if peer in result["contenders"]]
        places = [row - 0.4 + (index + 0.5) * height for row in rows]
        ratios = [figures.speedup(results[row], peer) for row in rows]
        lengths = [ratio - 1 if ratio else 0 for ratio in ratios]
        colour = PEER_COLOURS[index % 5]
        bars = axes.barh(places, lengths, height, left=1, label=f"over {peer}", color=colour)
        axes.bar_label(
            bars, [f"{ratio:.1f}x" if ratio else "no time" for ratio in ratios], padding=3
        )
        axes.legend()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(results)), [plain(title(result))[:60] for result in results])
    axes.invert_yaxis()
    axes.set(title="Speed-up", xscale="log")
    axes.margins(x=0.12)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(which="minor", labelbottom=False)


def draw_curves(axes: Axes, results: list[Result]) -> None:
    for index, peer in enumerate(figures.peers(results)):
        ratios = sorted(filter(None, (figures.speedup(result, peer) for result in results)))
        axes.plot(ratios, ".-", label=f"over {peer}", color=PEER_COLOURS[index % 5])
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(title="Speed-up", xlabel="problems, from worst to best", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.tick_params(which="minor", labelleft=False)
    axes.legend()


def draw_roofline(axes: Axes, results: list[Result]) -> None:
    """A problem with no contraction counts one operation for each four bytes that it moves."""
    intensities, roofs = [], {}
    for result, marker in zip(results, cycle("osD^vP")):
        kernels, seconds = figures.kernels(result), figures.seconds(result, result["subject"])
        moved = max(1, sum(kernel["bytes"] for kernel in kernels))
        flops = sum(kernel["flops"] for kernel in kernels) or moved / 4
        point = flops / moved, flops / (seconds or 1) / 1e9
        intensities.append(point[0])
        if len(results) <= MOST_NAMED_ROWS:
            axes.plot(*point, marker, markersize=7, zorder=3, label=plain(result["problem"])[:40])
        else:
            axes.plot(*point, ".", color=PEER_COLOURS[1], zorder=3)
        for tf32 in {kernel["tf32"] for kernel in kernels}:
            roofs["TF32" if tf32 else result["dtype"]] = figures.flop_rate(result, tf32) / 1e9
    bandwidth = figures.bandwidth(results[0]["ceilings"]) / 1e9
    for (name, peak), style in zip(roofs.items(), ("-", "--", ":", "-."), strict=False):
        ridge = peak / bandwidth
        span = [min(*intensities, ridge) / 2, ridge, max(*intensities, ridge) * 6]
        label = f"{name}: {peak:,.0f} GFLOP/s, {bandwidth:,.0f} GB/s"
        axes.plot(span, [span[0] * bandwidth, peak, peak], style, color="black", lw=1, label=label)
    axes.set(title="Roofline, after rewrites", xlabel="FLOPs per byte", ylabel="GFLOP/s")
    axes.set(xscale="log", yscale="log")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,g}")
    axes.tick_params(which="minor", labelleft=False, labelbottom=False)
    axes.legend(loc="lower right", fontsize=7.5)
