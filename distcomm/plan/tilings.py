"""A layout applied to one tensor: the cells that the tensor is cut into, where each lies, and who holds it."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise, product
from math import prod
from typing import NamedTuple

import numpy as np

from distcomm.errors import MismatchError
from distcomm.tensors.layout import COPY, Layout
from distcomm.tensors.view import Shape, even_lengths

Cell = tuple[int, ...]  # its place along each axis; by numel, its one place


class Span(NamedTuple):
    """Elements `begin` to `end` along one axis of the whole tensor, which start at `local` in a piece."""

    begin: int
    end: int
    local: int


Region = tuple[Span, ...]  # by axis


class Grid:
    """A layout for tensors with so many axes. A cut by numel takes them to have one."""

    def __init__(self, layout: Layout, ndim: int, size: int) -> None:
        ranks = np.arange(size) if layout.ranks is None else np.array(layout.ranks)
        if ranks.max() >= size:
            raise ValueError(f"has rank {ranks.max()}, but the group's ranks are 0 to {size - 1}")
        self.by_numel = None in layout.axes
        self.ndim = ndim = 1 if self.by_numel else ndim
        self.halo, self.periodic = [0] * ndim, [False] * ndim
        cutters: list[list[int]] = [[] for _ in range(ndim)]  # For each axis, these dimensions of the grid cut it.
        for dimension, cut in enumerate(layout.axes):
            if cut == COPY:
                continue
            axis = int(cut or 0)
            if not -ndim <= axis < ndim:
                raise ValueError(f"cuts axis {axis}, which is out of range for {ndim} dimension(s)")
            cutters[axis].append(dimension)
            self.halo[axis] += layout.halo[dimension]
            self.periodic[axis] = layout.periodic[dimension]
            if self.halo[axis] and len(cutters[axis]) > 1:
                raise ValueError(f"cuts axis {axis} twice, so that cannot have a halo")
        self.parts = [[ranks.shape[dimension] for dimension in each] for each in cutters]  # by axis, then by cut
        cutting = [dimension for each in cutters for dimension in each]
        copying = [dimension for dimension in range(ranks.ndim) if dimension not in cutting]
        by_cell = ranks.transpose(cutting + copying).reshape(-1, prod(ranks.shape[each] for each in copying))
        cells = product(*(range(prod(parts)) for parts in self.parts))
        self.holders: dict[Cell, list[int]] = dict(zip(cells, by_cell.tolist(), strict=True))
        self.cell_of = {rank: cell for cell, holders in self.holders.items() for rank in holders}

    def lengths(self, pieces: Mapping[int, Shape], what: str) -> list[dict[int, int]]:
        """For each axis, the cells' lengths that follow from the shapes of some ranks' pieces, less their halos."""
        witnesses: list[dict[int, int]] = [{} for _ in range(self.ndim)]  # The first rank at each place.
        shapes = {rank: (prod(shape),) if self.by_numel else shape for rank, shape in pieces.items()}
        for rank, shape in shapes.items():
            if len(shape) != self.ndim:
                raise MismatchError(f"{what} has shape {shape} on rank {rank}, but must have {self.ndim} dimension(s)")
            for axis, place in enumerate(self.cell_of[rank]):
                first = witnesses[axis].setdefault(place, rank)
                if shape[axis] != shapes[first][axis]:
                    found = f"rank {first} has {pieces[first]} and rank {rank} has {pieces[rank]}"
                    rule = "as many elements" if self.by_numel else f"the same length on axis {axis}"
                    raise MismatchError(f"the pieces of {what} do not tile it: {found}, but they need {rule}")
                if shape[axis] < 2 * self.halo[axis]:
                    raise MismatchError(f"{what} has shape {shape} on rank {rank}, which is too short for its halos")
        return [
            {place: shapes[rank][axis] - 2 * self.halo[axis] for place, rank in ranks.items()}
            for axis, ranks in enumerate(witnesses)
        ]

    def even_lengths(self, axis: int, extent: int) -> list[int]:
        """Each cut is as in `np.array_split`."""
        lengths = [extent]
        for parts in self.parts[axis]:
            lengths = [part for length in lengths for part in even_lengths(length, parts)]
        return lengths


grid_for = lru_cache(maxsize=256)(Grid)


class Tiling:
    """`lengths` are those of the cells, by axis. `shape` is the whole tensor's."""

    def __init__(self, grid: Grid, lengths: Sequence[Sequence[int]], shape: Shape, with_halos: bool) -> None:
        self.grid, self.shape = grid, shape
        self._bounds = [list(accumulate(each, initial=0)) for each in lengths]
        self.spans = [
            [_spans(begin, end, bounds[-1], halo, periodic, with_halos) for begin, end in pairwise(bounds)]
            for bounds, halo, periodic in zip(self._bounds, grid.halo, grid.periodic, strict=True)
        ]

    def piece_shape(self, cell: Cell) -> Shape:
        places = zip(self._bounds, cell, self.grid.halo, strict=True)
        return tuple(bounds[at + 1] - bounds[at] + 2 * halo for bounds, at, halo in places)

    def frame(self, cell: Cell) -> tuple[Shape, int] | None:
        """A piece by numel is addressed as the whole tensor, of which it lacks the first so many elements."""
        return (self.shape, self._bounds[0][cell[0]]) if self.grid.by_numel else None

    def regions(self, cell: Cell) -> list[Region]:
        """The boxes of the whole tensor that a cell has."""
        if self.grid.by_numel:
            return list(_flat_boxes(self.shape, *self._bounds[0][cell[0] : cell[0] + 2]))
        return list(product(*(spans[place] for spans, place in zip(self.spans, cell, strict=True))))

    def cells_near(self, regions: Iterable[Region]) -> list[Cell]:
        """All that meet any of the regions. They are found axis by axis, with no look at the other cells."""
        found: set[Cell] = set()
        for region in regions:
            if self.grid.by_numel:
                first, last = (_flat_index(self.shape, [span[end] - end for span in region]) for end in (0, 1))
                region = (Span(first, last + 1, 0),)
            found.update(product(*(self._places(axis, span) for axis, span in enumerate(region))))
        return sorted(found)

    def _places(self, axis: int, span: Span) -> Sequence[int]:
        if self.grid.halo[axis]:
            return [at for at, spans in enumerate(self.spans[axis]) if any(overlap(span, each) for each in spans)]
        bounds = self._bounds[axis]
        return range(bisect_right(bounds, span.begin) - 1, bisect_left(bounds, span.end))

    def shares(self, axis: int, spans: Iterable[Span]) -> dict[int, int]:
        """How many of the spans' elements lie at each place along an axis."""
        counts: dict[int, int] = defaultdict(int)
        for span in spans:
            for place in self._places(axis, span):
                counts[place] += sum(overlap(span, each) for each in self.spans[axis][place])
        return counts

    def largest_piece(self) -> int:
        longest = (max(end - begin for begin, end in pairwise(bounds)) for bounds in self._bounds)
        return prod(length + 2 * halo for length, halo in zip(longest, self.grid.halo, strict=True))


def overlap(first: Span, second: Span) -> int:
    return max(0, min(first.end, second.end) - max(first.begin, second.begin))


def _spans(begin: int, end: int, extent: int, halo: int, periodic: bool, with_halos: bool) -> list[Span]:
    """A periodic halo may wrap round several times."""
    low, high = (begin - halo, end + halo) if with_halos else (begin, end)
    turns = range(low // extent, (high - 1) // extent + 1) if periodic and extent else [0]
    clipped = ((max(low, turn * extent), min(high, (turn + 1) * extent), turn * extent) for turn in turns)
    return [Span(first - shift, last - shift, first - begin + halo) for first, last, shift in clipped if first < last]


def _flat_index(shape: Shape, index: Sequence[int]) -> int:
    return sum(at * prod(shape[axis + 1 :]) for axis, at in enumerate(index))


def _flat_boxes(shape: Shape, begin: int, end: int) -> Iterator[Region]:
    """Elements `begin` to `end` in row-major order are a partial row, whole rows, and a partial row."""
    if begin >= end:
        return
    if not shape:
        yield ()
        return
    row = prod(shape[1:])
    first, last = -(-begin // row), end // row

    def partial(index: int) -> Iterator[Region]:
        for box in _flat_boxes(shape[1:], max(begin - index * row, 0), min(end - index * row, row)):
            yield (Span(index, index + 1, index), *box)

    if begin % row:
        yield from partial(first - 1)
    if first < last:
        yield (Span(first, last, first), *(Span(0, extent, 0) for extent in shape[1:]))
    if end % row and first <= last:
        yield from partial(last)
