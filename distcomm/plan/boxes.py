"""Lowers one tensor of a `reshard` to boxes: what this rank sends, receives, and copies by itself."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

from distcomm.errors import MismatchError
from distcomm.plan.steps import Box, Boxes
from distcomm.plan.tilings import Cell, Grid, Region, Tiling, grid_for, overlap
from distcomm.schedules.steps import arrival_lanes
from distcomm.tensors.layout import Layout
from distcomm.tensors.view import Shape

_MOST_WRAPS = 64  # Each is a box of its own, so a mistaken halo could fill the memory with them.


class Pieces(NamedTuple):
    """One side of a tensor's move: its layout, and the shapes of the pieces that ranks have passed, by rank."""

    layout: Layout
    shapes: Mapping[int, Shape]


def lower(path: str, source: Pieces, target: Pieces, rank: int, host_of: Sequence[int], turn: int = 0) -> Boxes:
    """`path` follows "x" or "out" in messages. All ranks raise the same errors, since all know all shapes.

    `turn` rotates the choice among ranks that hold the same piece.
    """
    held, wanted = _tilings(path, source, target, len(host_of))
    own_source, own_target = held.grid.cell_of.get(rank), wanted.grid.cell_of.get(rank)
    sent, kept, copied = [], [], []
    if own_source is not None:
        regions = held.regions(own_source)
        for cell in wanted.cells_near(regions):
            holders = wanted.grid.holders[cell]
            receivers = [
                receiver
                for copy, receiver in enumerate(holders)
                if _sender(held.grid, own_source, receiver, turn + copy + sum(cell), host_of) == rank
            ]
            for read, written in _common(regions, wanted.regions(cell)) if receivers else ():
                sent += [(receiver, read) for receiver in receivers if receiver != rank]
                copied += [(read, written)] if rank in receivers else []
    if own_target is not None:
        regions, lanes = wanted.regions(own_target), arrival_lanes(rank, len(host_of))
        own_turn = turn + wanted.grid.holders[own_target].index(rank) + sum(own_target)
        for cell in held.cells_near(regions):
            if (sender := _sender(held.grid, cell, rank, own_turn, host_of)) != rank:
                kept += [(lanes[sender], written) for _, written in _common(held.regions(cell), regions)]

    shape = None if own_target is None else wanted.piece_shape(own_target)
    filled = sum(prod(box.extents) for _, box in kept + copied)
    return Boxes(
        shape,
        None if own_source is None else held.frame(own_source),
        None if own_target is None else wanted.frame(own_target),
        sent,
        kept,
        copied,
        _longest(held, wanted),
        has_gaps=shape is not None and filled < prod(shape),
        stays=own_source is not None and own_source == own_target and _stay(held, wanted, own_source),
    )


def whole_shape(source: Pieces, size: int) -> Shape:
    """That of a tensor whose pieces are known to tile it, and are not cut by numel."""
    grid = grid_for(source.layout, len(next(iter(source.shapes.values()))), size)
    return tuple(sum(lengths.values()) for lengths in grid.lengths(source.shapes, "x"))


def _tilings(path: str, source: Pieces, target: Pieces, size: int) -> tuple[Tiling, Tiling]:
    def grid(name: str, layout: Layout, ndim: int) -> Grid:
        try:
            return grid_for(layout, ndim, size)
        except ValueError as error:
            raise ValueError(f"the {name} of x{path}, {layout}, {error}") from None

    held = grid("source", source.layout, len(next(iter(source.shapes.values()))))
    for rank in sorted(source.shapes.keys() ^ held.cell_of.keys())[:1]:
        found = "None, though it is in" if rank in held.cell_of else "a tensor, though it is not in"
        raise MismatchError(f"for x{path} rank {rank} passes {found} the source, {source.layout}")
    lengths = [[each[place] for place in range(len(each))] for each in held.lengths(source.shapes, f"x{path}")]
    shape = _checked_shape(path, tuple(map(sum, lengths)), source.layout, target.layout)

    wanted = grid("target", target.layout, len(shape))
    extents = (prod(shape),) if wanted.by_numel else shape
    _check_halos(f"the target of x{path}, {target.layout},", wanted, extents)
    # An `out` on a rank that gets nothing is that rank's own error, which it finds later.
    outs = wanted.lengths({rank: each for rank, each in target.shapes.items() if rank in wanted.cell_of}, f"out{path}")
    cuts = [
        [given.get(place, even) for place, even in enumerate(wanted.even_lengths(axis, extent))]
        for axis, (extent, given) in enumerate(zip(extents, outs, strict=True))
    ]
    if (total := tuple(map(sum, cuts))) != extents:
        raise MismatchError(f"the pieces of out{path} do not tile it: they add up to {total}, not to {extents}")
    shape = extents if held.by_numel and wanted.by_numel else shape
    return Tiling(held, lengths, shape, with_halos=False), Tiling(wanted, cuts, shape, with_halos=True)


def _check_halos(name: str, grid: Grid, extents: Shape) -> None:
    for extent, halo, periodic in zip(extents, grid.halo, grid.periodic, strict=True):
        if periodic and extent and halo > _MOST_WRAPS * extent:
            raise ValueError(f"{name} wraps round an axis of {extent} more than {_MOST_WRAPS} times")
    if any(grid.halo) and prod(extent + 2 * halo or 1 for extent, halo in zip(extents, grid.halo, strict=True)) >> 62:
        raise ValueError(f"{name} has halos that no array could hold")


def _checked_shape(path: str, total: Shape, source: Layout, target: Layout) -> Shape:
    """`total` is what the source's pieces add up to."""
    shape = total
    if None in source.axes:
        shape = next((layout.shape for layout in (source, target) if layout.shape is not None), total)
        if source.shape is None and target.shape is None and None not in target.axes:
            raise ValueError(f"x{path} is cut by numel, so its source needs the whole tensor's shape")
    for layout in (source, target):
        if layout.shape not in (None, shape) or prod(shape) != prod(total):
            raise MismatchError(
                f"the pieces of x{path} add up to {total}, but its layout has shape {layout.shape or shape}"
            )
    return shape


def _sender(grid: Grid, cell: Cell, receiver: int, turn: int, host_of: Sequence[int]) -> int:
    """The nearest of the ranks that hold a cell. Neighbouring receivers have other turns, which spreads the load."""
    holders = grid.holders[cell]
    if grid.cell_of.get(receiver) == cell:
        return receiver
    nearest = [holder for holder in holders if host_of[holder] == host_of[receiver]] or holders
    return nearest[turn % len(nearest)]


def _common(sources: Sequence[Region], targets: Sequence[Region]) -> Iterator[tuple[Box, Box]]:
    """Each intersection, as a box of the source's piece and one of the target's. Both sides find the same order."""
    for source in sources:
        for target in targets:
            extents = tuple(map(overlap, source, target))
            if all(extents):
                corner = [max(ours.begin, theirs.begin) for ours, theirs in zip(source, target, strict=True)]
                read, written = (
                    tuple(at - span.begin + span.local for at, span in zip(corner, region, strict=True))
                    for region in (source, target)
                )
                yield Box(read, extents), Box(written, extents)


def _stay(held: Tiling, wanted: Tiling, cell: Cell) -> bool:
    """Whether each element of this rank's source has the same place in its target, as in a halo exchange."""
    if held.frame(cell) != wanted.frame(cell) or held.piece_shape(cell) != wanted.piece_shape(cell):
        return False
    regions = held.regions(cell)
    unmoved = sum(prod(read.extents) for read, written in _common(regions, wanted.regions(cell)) if read == written)
    return unmoved == sum(prod(span.end - span.begin for span in region) for region in regions)


def _longest(held: Tiling, wanted: Tiling) -> int:
    """At least as many elements as any rank sends to one other. All ranks find the same, and so count rounds alike."""
    if held.grid.by_numel or wanted.grid.by_numel:
        return (
            min(held.largest_piece(), wanted.largest_piece()) if not any(wanted.grid.halo) else wanted.largest_piece()
        )
    # For each place along each axis of the target, the two places of the source that give it most.
    best = [
        [sorted(((count, at) for at, count in held.shares(axis, spans).items()), reverse=True)[:2] for spans in places]
        for axis, places in enumerate(wanted.spans)
    ]
    longest = 0
    for rank, cell in wanted.grid.cell_of.items():
        givers = [[*best[axis][place], (0, -1), (0, -1)] for axis, place in enumerate(cell)]
        counts = [each[0][0] for each in givers]
        if held.grid.cell_of.get(rank) != tuple(each[0][1] for each in givers):
            longest = max(longest, prod(counts))
            continue
        for axis, each in enumerate(givers):  # The rank holds that cell itself, so the next best one counts.
            longest = max(longest, each[1][0] * prod(counts[:axis] + counts[axis + 1 :]))
    return longest
