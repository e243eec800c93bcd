"""A run is one strided copy. Every kernel, pack and unpack is a table of them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcomm.dtypes import element_size
from distcomm.tensors.view import View, dense_strides

Dim = tuple[int, int, int]  # extent, source stride, destination stride; in bytes
SRC, DST = 1, 2  # the sides, as indices into a Dim


class NotOneTable(Exception):
    """These layouts cannot be linked by a short table of runs, so the plan needs a dense intermediate."""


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

    def end(self, side: int) -> int:
        """The end of the last element, on a side that has no negative stride."""
        return self.offset(side) + _span(self.dims, side, self.size(side))

    def moved(self, side: int, slot: int, distance: int) -> "Run":
        if side == SRC:
            return Run(slot, self.dst, self.src_offset + distance, *self[3:])
        return Run(self.src, slot, self.src_offset, self.dst_offset + distance, *self[4:])


class Sum(NamedTuple):
    """Adds up `run`'s source at each index of `lines` and then `line`, in row-major order and in the element `partial`.

    The copies are cut into `parts`, whose sums are added in order. Each part is an even share of the lines or, if the
    parts outnumber those, of one line's turns. In a turn, each of the `subtotals` takes the next copy. The copies that
    a line has left over get one more subtotal each. A part's sum is that of its subtotals, in order.
    """

    run: Run
    lines: tuple[Dim, ...]
    line: tuple[Dim, ...]
    partial: int
    subtotals: int = 1
    parts: int = 1


def merge(dims: Iterable[Dim]) -> tuple[Dim, ...]:
    """The same walk in the same order, over as few axes as possible."""
    merged: list[Dim] = []
    for extent, src, dst in dims:
        if merged and merged[-1][1] == src * extent and merged[-1][2] == dst * extent:
            merged[-1] = (merged[-1][0] * extent, src, dst)
        elif extent != 1:
            merged.append((extent, src, dst))
    return tuple(merged)


def link(src: View, dst: View, dims: Sequence[Dim], src_offset: int = 0, dst_offset: int = 0) -> list[Run]:
    """The run with these axes between two placed tensors; none if it is empty."""
    for extent, _, _ in dims:
        if not extent:
            return []
    src_offset += src.offset
    return [Run(src.slot, dst.slot, src_offset, dst.offset + dst_offset, src.element, dst.element, merge(dims))]


def link_whole(src: View, dst: View) -> list[Run]:
    return link(src, dst, list(zip(src.shape, src.strides, dst.strides, strict=True)))


def link_slice(piece: View, whole: View, axis: int | None, start: int) -> list[Run]:
    """From `piece` into the stretch of `whole` that begins at `start` along `axis`, or by numel."""
    if axis is not None:
        dims = list(zip(piece.shape, piece.strides, whole.strides, strict=True))
        return link(piece, whole, dims, 0, start * whole.strides[axis])
    if (step := whole.flat_stride()) is not None:
        dims = list(zip(piece.shape, piece.strides, dense_strides(piece.shape, step), strict=True))
        return link(piece, whole, dims, 0, start * step)
    if (step := piece.flat_stride()) is None:
        raise NotOneTable
    # Walk `whole` with the source counting elements, then scale that count to the piece's step.
    counted = merge(zip(whole.shape, dense_strides(whole.shape, 1), whole.strides, strict=True))
    runs = []
    for at, offset, box in _boxes(counted, SRC, 1, -start, 0, piece.numel):
        runs += link(piece, whole, [(extent, src * step, dst) for extent, src, dst in box], at * step, offset)
    return runs


def reverse(runs: Iterable[Run]) -> list[Run]:
    """The copies in the other direction."""
    return [
        Run(
            *(run.dst, run.src, run.dst_offset, run.src_offset, run.dst_element, run.src_element),
            tuple((extent, dst, src) for extent, src, dst in run.dims),
            run.pieces and run.pieces._replace(side=SRC + DST - run.pieces.side),
        )
        for run in runs
    ]


def in_order(run: Run, side: int) -> Run:
    """The same copy, walked so that one side's addresses rise."""
    return run if len(run.dims) < 2 else run._replace(dims=merge(sorted(run.dims, key=lambda dim: -abs(dim[side]))))


def _span(dims: Sequence[Dim], side: int, size: int) -> int:
    return size + sum((dim[0] - 1) * dim[side] for dim in dims)


def _boxes(
    dims: tuple[Dim, ...], side: int, size: int, src: int, dst: int, limit: int
) -> Iterator[tuple[int, int, tuple[Dim, ...]]]:
    """Covers the elements whose offsets on `side` lie in [0, limit): a partial row, whole rows, a partial row."""
    start = src if side == SRC else dst
    end = start + _span(dims, side, size)
    if start >= limit or end <= 0 or not limit:
        return
    if start >= 0 and end <= limit:
        yield src, dst, dims
        return
    (extent, src_step, dst_step), inner = dims[0], dims[1:]
    step = dims[0][side]
    first = max(0, -(start // step))
    last = min(extent, max(0, (limit - start - _span(inner, side, size)) // step + 1))
    if first > 0:
        yield from _boxes(inner, side, size, src + (first - 1) * src_step, dst + (first - 1) * dst_step, limit)
    if first < last:
        yield src + first * src_step, dst + first * dst_step, ((last - first, src_step, dst_step), *inner)
    if first <= last < extent:
        yield from _boxes(inner, side, size, src + last * src_step, dst + last * dst_step, limit)


def clip(run: Run, side: int, begin: int, end: int) -> list[Run]:
    """What a run that is in order does within bytes [begin, end) of one side, whose offsets now count from `begin`."""
    src, dst = run.src_offset - begin * (side == SRC), run.dst_offset - begin * (side == DST)
    return [
        Run(run.src, run.dst, src_offset, dst_offset, run.src_element, run.dst_element, merge(dims))
        for src_offset, dst_offset, dims in _boxes(run.dims, side, run.size(side), src, dst, end - begin)
    ]


def chunked(runs: Iterable[Run], side: int, chunk_bytes: int, count: int) -> list[list[Run]]:
    """Runs that are in order, cut at every multiple of `chunk_bytes` on one side."""
    chunks: list[list[Run]] = [[] for _ in range(count)]
    for run in runs:
        for at in range(run.offset(side) // chunk_bytes, -(-run.end(side) // chunk_bytes)):
            chunks[at] += clip(run, side, at * chunk_bytes, (at + 1) * chunk_bytes)
    return chunks


def narrow(run: Run, side: int, row: int, extent: int, begin: int, end: int) -> list[Run]:
    """One side is a dense array of (any, `extent`, `row` bytes). Keeps [:, begin:end], as a dense array of its own."""
    block, other = row * extent, SRC + DST - side
    dims = _split_at(_split_at(run.dims, side, block), side, row)
    outer, along, inner = (
        [dim for dim in dims if low <= dim[side] < high] for low, high in ((block, 1 << 63), (row, block), (0, row))
    )
    blocks, within = divmod(run.offset(side), block)
    if (
        any(dim[side] % block for dim in outer)
        or any(dim[side] % row for dim in along)
        or within % row + _span(inner, side, run.size(side)) > row
        or within + _span(along + inner, side, run.size(side)) > block
    ):
        raise NotOneTable
    kept = (end - begin) * row

    def on_sides(count: int, wire: int, memory: int) -> Dim:
        return (count, wire, memory) if side == SRC else (count, memory, wire)

    outer = [on_sides(dim[0], dim[side] // block * kept, dim[other]) for dim in outer]
    first_block = run._replace(dims=(*along, *inner)).moved(side, -1, -blocks * block)
    return [
        box._replace(dims=merge((*outer, *box.dims))).moved(side, -1, blocks * kept)
        for box in clip(first_block, side, begin * row, end * row)
    ]


def _split_at(dims: Iterable[Dim], side: int, boundary: int) -> list[Dim]:
    """Factors an axis that steps across `boundary` bytes into one above it and one below."""
    split = []
    for dim in dims:
        extent, src, dst = dim
        below = boundary // dim[side] if 0 < dim[side] < boundary < dim[side] * extent else 0
        if below and extent % below == 0:
            split += [(extent // below, src * below, dst * below), (below, src, dst)]
        else:
            split.append(dim)
    return split
