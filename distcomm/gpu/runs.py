"""The copies and sums of a plan, as the planner exports them for the GPU's tables. A run is one strided copy."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcomm.dtypes import element_size

Dim = tuple[int, int, int]  # extent, source stride, destination stride; in bytes
SRC, DST = 1, 2  # the sides, as indices into a Dim


class Pieces(NamedTuple):
    """Cuts a run's first axis at `offsets`. On one `side`, each piece is moved along that axis by its shift."""

    offsets: NDArray[np.int64]
    shifts: NDArray[np.int64]
    side: int


class Run(NamedTuple):
    src: int  # slots
    dst: int
    src_offset: int
    dst_offset: int
    src_element: int
    dst_element: int
    dims: tuple[Dim, ...]
    pieces: Pieces | None = None

    def offset(self, side: int) -> int:
        return self.src_offset if side == SRC else self.dst_offset

    def size(self, side: int) -> int:
        return element_size(self.src_element if side == SRC else self.dst_element)


class Sum(NamedTuple):
    """As in native/copy/sum_table.h."""

    run: Run
    lines: tuple[Dim, ...]
    line: tuple[Dim, ...]
    partial: int
    subtotals: int
    parts: int


def read_run(fields: tuple[Any, ...]) -> Run:
    run = Run._make(fields)
    if fields[-1] is None:
        return run
    packed, side = fields[-1]
    pieces = np.frombuffer(packed, np.int64).reshape(-1, 3)  # Each is laid out like a Dim, with offsets for strides.
    offsets = np.concatenate([[0], pieces[:, 0].cumsum()])
    shifts = pieces[:, side] // (run.dims[0][side] or 1) - offsets[:-1]
    return run._replace(pieces=Pieces(offsets, shifts, side))


def merge(dims: Iterable[Dim]) -> tuple[Dim, ...]:
    """The same walk in the same order, over as few axes as possible."""
    merged: list[Dim] = []
    for extent, src, dst in dims:
        if merged and merged[-1][1] == src * extent and merged[-1][2] == dst * extent:
            merged[-1] = (merged[-1][0] * extent, src, dst)
        elif extent != 1:
            merged.append((extent, src, dst))
    return tuple(merged)


def in_order(run: Run, side: int) -> Run:
    """The same copy, walked so that one side's addresses rise."""
    return run if len(run.dims) < 2 else run._replace(dims=merge(sorted(run.dims, key=lambda dim: -abs(dim[side]))))
