"""Draws the size sweep and the other cases' speed-ups. Importing this needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, StrMethodFormatter

from distcomm.bench.results import Result

OURS, PEER, SLOWER = "#1b6ca8", "#d9822b", "#c0392b"
SWEEP_INCHES, BAR_INCHES = 3.6, 0.2


def draw(results: Sequence[Result], machine: dict[str, Any], path: Path) -> None:
    sweep = [row for row in results if row.suite == "sweep" and row.seconds]
    compared = [row for row in results if row.suite != "sweep" and row.speedup]
    panels = [(_sweep, sweep, SWEEP_INCHES), (_speedups, compared, 0.9 + BAR_INCHES * len(compared))]
    panels = [panel for panel in panels if panel[1]] or panels[1:]
    heights = [height for _, _, height in panels]
    figure = Figure((11, 0.4 + sum(heights)), layout="constrained")
    figure.suptitle("{ranks} ranks, {mpi}, ".format_map(machine) + machine.get("gpu", machine["cpu"]))
    parts = figure.subfigures(len(panels), squeeze=False, height_ratios=heights)
    for part, (paint, rows, _) in zip(parts.flat, panels, strict=True):
        paint(part, rows)
    figure.savefig(path, dpi=110)


def _sweep(part: Any, rows: Sequence[Result]) -> None:
    curves: dict[str, list[Result]] = {}
    for row in rows:
        curves.setdefault(row.name.split()[-1], []).append(row)
    charts = part.subplots(1, len(curves), sharey=True, squeeze=False)[0]
    for chart, (collective, curve) in zip(charts, curves.items(), strict=True):
        sizes = [row.bytes for row in curve]
        chart.loglog(sizes, [row.seconds for row in curve], "o-", color=OURS, markersize=3, label="distcomm")
        chart.loglog(sizes, [row.peer_seconds for row in curve], "s-", color=PEER, markersize=3, label="best peer")
        chart.loglog(sizes, [row.floor_seconds for row in curve], ":", color="grey", label="memory copy")
        chart.set_title(collective)
        chart.xaxis.set_major_formatter(EngFormatter("B"))
        chart.yaxis.set_major_formatter(EngFormatter("s"))
        chart.grid(alpha=0.25)
    charts[0].set_ylabel("time per call")
    charts[0].legend(frameon=False)


def _speedups(part: Any, rows: Sequence[Result]) -> None:
    chart, speedups = part.subplots(), [row.speedup or 1.0 for row in rows]
    names = [f"{row.suite}/{row.name}" for row in rows]
    bars = chart.barh(names, [x - 1 for x in speedups], left=1, color=[OURS if x >= 1 else SLOWER for x in speedups])
    chart.bar_label(bars, [f"{x:.2f}" for x in speedups], padding=3, fontsize=8)
    chart.axvline(1, color="black", linewidth=0.8)
    chart.set(xscale="log", xlabel="speed-up over the best peer", ylim=(len(rows) - 0.4, -0.6))
    chart.set_xlim(min(1, *speedups) / 1.4, max(1, *speedups) * 1.4)
    chart.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    chart.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    chart.xaxis.set_minor_formatter(NullFormatter())
    chart.tick_params(axis="y", labelsize=8)
    chart.grid(axis="x", alpha=0.25)
    chart.set_axisbelow(True)
