"""The progress bar and the tables."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from distcomm.bench.results import Result


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    scale, unit = next(
        (s, u) for s, u in ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")) if abs(seconds) >= s or u == "ns"
    )
    return f"{_number(seconds / scale)}\N{NO-BREAK SPACE}{unit}"


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def _speedup(row: Result) -> Text:
    if row.speedup is None:
        return Text()
    return Text(_number(row.speedup), "green" if row.speedup >= 1 else "red")


def _table(suite: str, rows: Sequence[Result]) -> Table:
    unit = next((row.reading_unit for row in rows if row.reading_unit), "")
    columns: dict[str, Callable[[Result], str | Text]] = {
        suite: lambda row: row.name,
        "distcomm": lambda row: Text("failed", "red") if row.seconds is None else duration(row.seconds),
        "per tensor": lambda row: duration(
            row.seconds / row.tensors if suite == "scaling" and row.seconds and row.tensors else None
        ),
        "bus GB/s": lambda row: _number(row.bus_bandwidth and row.bus_bandwidth / 1e9),
        unit: lambda row: _number(row.reading("distcomm")),
        "best peer": lambda row: row.peer or "",
        "its time": lambda row: duration(row.peer_seconds),
        f"its {unit}": lambda row: _number(row.reading(row.peer)),
        "speed-up": _speedup,
        "floor": lambda row: duration(row.floor_seconds),
    }
    filled = {title: cells for title, cell in columns.items() if any(cells := [cell(row) for row in rows])}
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in filled:
        words = title in (suite, "best peer")
        table.add_column(title, justify="left" if words else "right", no_wrap=not words, overflow="fold")
    for line in zip(*filled.values(), strict=True):
        table.add_row(*line)
    return table


class Report:
    """Tables go to standard output, progress and problems to standard error. Only one rank `speaks`."""

    def __init__(self, cases: int, *, speaks: bool, tables: bool) -> None:
        self._out = Console(markup=False, highlight=False, quiet=not (speaks and tables))
        self._err = Console(markup=False, highlight=False, quiet=not speaks, stderr=True)
        if not self._out.is_terminal:
            self._out.width = 200  # a log has no margin to wrap at
        # Drawn between cases only: a thread that refreshed it would disturb the timings.
        self._progress = Progress(
            BarColumn(20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._err,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            disable=not self._err.is_terminal,
        )
        self._task = self._progress.add_task("", total=cases, completed=-1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._hide_progress()

    def _hide_progress(self) -> None:
        self._progress.live.stop()

    def show_machine(self, machine: dict[str, Any]) -> None:
        line = "{ranks} rank(s) on {hosts} host(s), {mpi}, {cpu} with {cores} core(s)".format_map(machine)
        self._out.print(line + (f", {machine['gpu']}" if "gpu" in machine else ""))

    def begin_case(self, name: str) -> None:
        self._progress.update(self._task, advance=1, description=name)
        self._progress.start()
        self._progress.refresh()

    def show_suite(self, suite: str, rows: Sequence[Result]) -> None:
        self._hide_progress()
        if ran := [row for row in rows if not row.skipped]:
            self._out.line()
            self._out.print(_table(suite, ran))
        for row in rows:
            if row.skipped:
                self._out.print(f"{suite}/{row.name} is skipped: it {row.skipped}.", style="dim")
            for problem in row.problems:
                self._err.print(f"{suite}/{row.name}: {problem}", style="red", soft_wrap=True)

    def show_notes(self, notes: Sequence[str]) -> None:
        for note in notes:
            self._out.print(note)
