"""Tables on host memory."""

from distcomm import _native
from distcomm.plan.runs import Run, Sum

Table = _native.CopyTable | _native.SumTable


def table(runs: list[Run] | Sum) -> Table:
    return _native.SumTable(*runs) if isinstance(runs, Sum) else _native.CopyTable(runs)
