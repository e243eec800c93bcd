"""Plans of the local kernels.

Each takes a tree of views and the kernel's arguments, and gives the result's views at once. Its runs are asked for
later, when both sides have been placed; so the same plan serves alone and as a collective's pack or unpack.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np

from distcomm.plan import arguments as check
from distcomm.plan.cuts import Cut, along, cut, join, joinable, length_along, stacked
from distcomm.plan.runs import DST, Dim, Pieces, Run, Sum, link, link_slice, link_whole, merge, reverse
from distcomm.tensors.ragged import Offsets, Ragged
from distcomm.tensors.trees import Tree, leaves, map_leaves, outline
from distcomm.tensors.view import Shape, View

MAX_PARTS = 1 << 22


class Stage(NamedTuple):
    result: Tree
    runs: Callable[[], list[Run] | Sum]
    fusable: bool = True
    skips: bool = False  # it leaves some of its input unread, which an unpack may not


def _for_each(tree: Tree, plan: Callable[[View], tuple[Tree, Callable[[], list[Run]]]]) -> Stage:
    pending, shrunk = [], []

    def visit(view: View) -> Tree:
        result, runs = plan(view)
        pending.append(runs)
        shrunk.append(isinstance(result, View) and result.numel < view.numel)
        return result

    results = map_leaves(visit, tree)
    return Stage(results, lambda: [run for runs in pending for run in runs()], skips=any(shrunk))


def _one(tree: Tree, what: str = "x") -> View:
    if not isinstance(tree, View):
        raise TypeError(f"{what} must be one tensor, not {outline(tree)}")
    return tree


def _alike(tensors: Tree) -> list[View]:
    """The tensors that a kernel joins."""
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"the tensors to join must be a list or tuple, not {outline(tensors)}")
    if not tensors:
        raise ValueError("there must be at least one tensor to join, but the list is empty")
    first = _one(tensors[0], "x[0]")
    for at, view in enumerate(tensors):
        if not isinstance(view, View):
            _one(view, f"x[{at}]")
        if (view.dtype, view.device, view.offsets is None) != (first.dtype, first.device, first.offsets is None):
            raise TypeError(f"{view.name} is {view}, but {first.name} is {first}; they must share a dtype and a device")
    return list(tensors)


def _gather(pieces: Sequence[View], joined: Cut) -> list[Run]:
    return [
        run
        for piece, start in zip(pieces, joined.bounds, strict=False)
        for run in link_slice(piece, joined.view, joined.axis, start)
    ]


def _layers(pieces: Sequence[View], whole: View, axis: int) -> list[Run]:
    """From each piece into its index along one axis of `whole`."""
    strides = whole.strides[:axis] + whole.strides[axis + 1 :]
    return [
        run
        for at, piece in enumerate(pieces)
        for run in link(
            piece, whole, list(zip(piece.shape, piece.strides, strides, strict=True)), 0, at * whole.strides[axis]
        )
    ]


def _check_parts(count: int) -> None:
    if count > MAX_PARTS:
        raise ValueError(f"the result would be {count} tensors; the limit is {MAX_PARTS}")


def densify(tree: Tree) -> Stage:
    def plan(view: View) -> tuple[View, Callable[[], list[Run]]]:
        result = view.result(view.shape, view.offsets, any_shape=view.any_shape)
        return result, lambda: link_slice(view, result, None, 0) if view.any_shape else link_whole(view, result)

    return _for_each(tree, plan)


def concat(tensors: Tree, axis: Any) -> Stage:
    views = _alike(tensors)
    axis = along(views[0], check.optional_integer("axis", axis))
    for view in views:
        if not joinable(views[0], view, axis):
            rule = f"their shapes may differ only along axis {axis}"
            raise ValueError(f"{view.name} is {view}, but {views[0].name} is {views[0]}; {rule}")
    joined = join(views[0], views, axis)
    return Stage(joined.view, lambda: _gather(views, joined))


def concat_by_numel(tensors: Tree, out: Tree = None) -> Stage:
    if isinstance(tensors, list | tuple | dict):
        tensors = leaves(tensors)
        if not tensors and isinstance(out, View):
            return Stage(out.result((0,), any_shape=True), list)
    return concat(tensors, None)


def split_by_numel(x: Tree, shapes: Any, out: Tree = None) -> Stage:
    view = check.dense_only(_one(x))
    if shapes is not None:
        if not isinstance(shapes := check.frozen(shapes), tuple):
            raise TypeError(f"shapes must be a list of shapes, not {shapes!r}")
        result = [view.result(check.integers("a shape", shape)) for shape in shapes]
    elif out is not None:
        result = map_leaves(lambda given: view.result(given.shape), out)
    else:
        raise ValueError("neither shapes nor out is given, but one of them must say how to split")
    pieces = leaves(result)
    bounds = list(accumulate((piece.numel for piece in pieces), initial=0))
    if bounds[-1] != view.numel:
        raise ValueError(
            f"x has {view.numel} elements, but the {len(pieces)} parts have {bounds[-1]}; the counts must match"
        )
    return Stage(result, lambda: reverse(_gather(pieces, Cut(view, None, bounds))))


def stack(tensors: Tree, axis: Any) -> Stage:
    views = _alike(tensors)
    for view in views:
        if view.shape != views[0].shape:
            raise ValueError(f"{view.name} is {view}, but {views[0].name} is {views[0]}; their shapes must match")
    result, axis, _, _ = stacked(views[0], len(views), check.integer("axis", axis))
    return Stage(result, lambda: _layers(views, result, axis))


def unstack(tree: Tree, axis: Any) -> Stage:
    axis = check.integer("axis", axis)

    def plan(view: View) -> tuple[list[View], Callable[[], list[Run]]]:
        at = check.axis_of(check.dense_only(view), axis)
        _check_parts(view.shape[at])
        pieces = [view.result(view.shape[:at] + view.shape[at + 1 :]) for _ in range(view.shape[at])]
        return pieces, lambda: reverse(_layers(pieces, view, at))

    return _for_each(tree, plan)


def _section_sizes(view: View, length: int, sections: int | tuple[int, ...]) -> list[int]:
    found = f"{view.name} has length {length} to split"
    if isinstance(sections, int):
        if length % sections:
            raise ValueError(f"{found}, which {sections} does not divide; pass a list of sizes for unequal parts")
        return [length // sections] * sections
    rest = length - sum(size for size in sections if size != -1)
    if rest < 0 or (rest and -1 not in sections):
        raise ValueError(f"{found}, but the sizes {list(sections)} add up to {length - rest}")
    return [rest if size == -1 else size for size in sections]


def split(tree: Tree, num_or_sections: Any, axis: Any) -> Stage:
    axis, sections = check.optional_integer("axis", axis), check.frozen(num_or_sections)
    if isinstance(sections, tuple):
        sections = check.integers("num_or_sections", sections, least=-1)
        if sections.count(-1) > 1:
            raise ValueError(f"num_or_sections is {list(sections)}, but only one size may be -1")
    else:
        sections = check.integer("num_or_sections", sections)
    count = len(sections) if isinstance(sections, tuple) else sections
    if count < 1:
        raise ValueError(f"num_or_sections is {num_or_sections!r}, but there must be at least one part")
    _check_parts(count)

    def plan(view: View) -> tuple[list[View], Callable[[], list[Run]]]:
        parts = cut(view, axis, count, _section_sizes(view, length_along(view, along(view, axis)), sections))
        pieces = [parts.piece(at) for at in range(count)]
        return pieces, lambda: reverse(_gather(pieces, parts))

    return _for_each(tree, plan)


def shard(tree: Tree, rank: int, size: int, axis: Any, sizes: Any, dtype: Any) -> Stage:
    axis, dtype = check.optional_integer("axis", axis), check.float_dtype(dtype)
    sizes = None if sizes is None else check.integers("sizes", sizes)

    def plan(view: View) -> tuple[View, Callable[[], list[Run]]]:
        parts = cut(view, axis, size, sizes)
        piece = parts.piece(rank, check.result_dtype(view, dtype))
        return piece, lambda: reverse(link_slice(piece, view, parts.axis, parts.bounds[rank]))

    # Fused with a pack that casts as well, it would round once instead of twice.
    return _for_each(tree, plan)._replace(fusable=dtype is None)


def _promote(shape: Shape, repeats: Shape) -> tuple[Shape, Shape, Shape]:
    """The shape and the repeats at one length, and the tiled shape."""
    shape, repeats = (1,) * (len(repeats) - len(shape)) + shape, (1,) * (len(shape) - len(repeats)) + repeats
    return shape, repeats, tuple(extent * count for extent, count in zip(shape, repeats, strict=True))


def tile(tree: Tree, repeats: Any) -> Stage:
    repeats = check.integers("repeats", repeats)

    def plan(view: View) -> tuple[View, Callable[[], list[Run]]]:
        shape, counts, tiled = _promote(check.dense_only(view).shape, repeats)
        result = view.result(tiled)

        def runs() -> list[Run]:
            strides = (0,) * (len(shape) - len(view.shape)) + view.strides
            dims: list[Dim] = []
            for extent, count, src, dst in zip(shape, counts, strides, result.strides, strict=True):
                dims += [(count, 0, extent * dst), (extent, src, dst)]
            return link(view, result, dims)

        return result, runs

    return _for_each(tree, plan)


def repeat(tree: Tree, count: Any, axis: Any) -> Stage:
    (count,), axis = check.integers("count", check.integer("count", count)), check.optional_integer("axis", axis)

    def plan(view: View) -> tuple[View, Callable[[], list[Run]]]:
        # As in NumPy, a 0-d tensor counts as 1-D here.
        flat = axis is None or (not check.dense_only(view).shape and axis in (0, -1))
        at = 0 if flat else check.axis_of(view, axis)
        shape = (check.dense_only(view).numel,) if flat else view.shape
        result = view.result((*shape[:at], shape[at] * count, *shape[at + 1 :]), any_shape=axis is None)

        def runs() -> list[Run]:
            if flat:
                widened = view.result((*view.shape, count))
                widened.place_in(view)
                widened.shape, widened.strides = (*view.shape, count), (*view.strides, 0)
                return link_slice(widened, result, None, 0)
            dims = list(zip(view.shape, view.strides, result.strides, strict=True))
            extent, src, dst = dims[at]
            dims[at : at + 1] = [(extent, src, dst * count), (count, 0, dst)]
            return link(view, result, dims)

        return result, runs

    return _for_each(tree, plan)


def tile_grad(grad: Tree, shape: Any, repeats: Any) -> Stage:
    view, shape = _one(grad, "grad"), check.integers("shape", shape)
    check.check_reducible(view, "sum")
    padded, counts, tiled = _promote(shape, check.integers("repeats", repeats))
    if view.shape != tiled:
        raise ValueError(f"grad has shape {view.shape}, but tiling {shape} by {counts} gives {tiled}")
    result, partial = view.result(shape), view.dtype.partial.element

    def runs() -> Sum | list[Run]:
        strides = (0,) * (len(padded) - len(shape)) + result.strides
        first = link(view, result, list(zip(padded, view.strides, strides, strict=True)))
        repeated = [axis for axis, count in enumerate(counts) if count != 1]
        if not first or not repeated:
            return first
        if not prod(counts):
            return Sum(first[0], (), ((0, 0, 0),), partial)
        copies = [(count, extent * src, 0) for count, extent, src in zip(counts, padded, view.strides, strict=True)]
        # A line is the copies that lie end to end in a dense `grad`. The order of addition must not depend on layout.
        start = last = repeated[-1]
        while start and padded[start - 1] == 1:
            start -= 1
        subtotals = _subtotals(prod(counts[:start]), prod(counts[start:]), prod(padded[last:]))
        start = 0 if subtotals == 1 else start
        parts = _parts(result.numel * subtotals, prod(counts[:start]), prod(counts[start:]) // subtotals)
        return Sum(first[0], merge(copies[:start]), merge(copies[start:]), partial, subtotals, parts)

    return Stage(result, runs, fusable=False)


def _subtotals(lines: int, copies: int, row: int) -> int:
    """Enough for short rows to fill a vector together; or several vectors, if additions would wait for each other.
    Many short lines are one turn each.
    """
    subtotals = -(-(32 if copies >= 512 else 8) // row)
    if copies >= 3 * subtotals or subtotals == 1:
        return subtotals
    return copies if lines >= 16 else 1


def _parts(chains: int, lines: int, turns: int) -> int:
    """Enough to keep a GPU busy, where there are few chains of additions and those are long."""
    if lines * turns <= 512:
        return 1
    parts = max(1, min(512, (1 << 14) // chains, -(-lines * turns // 256)))
    return parts if parts <= lines else parts // lines * lines


def _sequence_offsets(batches: Sequence[Any], name: str) -> list[Offsets]:
    for at, batch in enumerate(batches):
        if not isinstance(batch, View | Ragged) or batch.offsets is None:
            raise TypeError(
                f"{name}[{at}] must be a Ragged, not {batch if isinstance(batch, View) else type(batch).__name__}"
            )
        if len(batch.offsets) != len(batches[0].offsets):
            counts = f"{len(batch.offsets) - 1} sequences, but batch 0 has {len(batches[0].offsets) - 1}"
            raise ValueError(f"batch {at} has {counts}; the counts must match")
    return [batch.offsets for batch in batches]


def _interleave(batches: Sequence[View], offsets: Sequence[Offsets], joined: View) -> list[Run]:
    """From each sequence of each batch to its place among `joined`'s."""
    assert joined.offsets is not None
    runs, starts = [], joined.offsets[:-1]
    for batch, own in zip(batches, offsets, strict=True):
        shifts = starts - own[:-1]
        rows, *within = zip(batch.shape, batch.strides, joined.strides, strict=True)
        if batch.numel:
            (run,) = link(batch, joined, within)
            runs.append(run._replace(dims=(rows, *run.dims), pieces=Pieces(own, shifts, DST)))
        starts = shifts + own[1:]
    return runs


def sequence_concat(batches: Tree) -> Stage:
    offsets = _sequence_offsets(batches, "batches") if isinstance(batches, list | tuple) else []
    views = _alike(batches)
    for at, view in enumerate(views):
        if view.shape[1:] != views[0].shape[1:]:
            raise ValueError(f"batch {at} has rows of shape {view.shape[1:]}, but batch 0 has {views[0].shape[1:]}")
    total = sum(offsets[1:], offsets[0])
    result = views[0].result((int(total[-1]), *views[0].shape[1:]), total)
    return Stage(result, lambda: _interleave(views, offsets, result), fusable=False)


def sequence_split(x: Tree, like: Any) -> Stage:
    view = _one(x)
    if not isinstance(like, list | tuple):
        raise TypeError(f"like must be a list of Ragged, not {type(like).__name__}")
    if not like:
        raise ValueError("like is empty, but there must be at least one batch")
    (own,), offsets = _sequence_offsets([view], "x"), _sequence_offsets(like, "like")
    total = sum(offsets[1:], offsets[0])
    if len(own) != len(total):
        raise ValueError(f"x has {len(own) - 1} sequences, but batch 0 of like has {len(total) - 1}")
    if (differing := np.flatnonzero(own != total)).size:
        at = differing[0]
        lengths = f"{own[at] - own[at - 1]} rows, but those of like's batches have {total[at] - total[at - 1]} in all"
        raise ValueError(f"sequence {at - 1} of x has {lengths}")
    pieces = [view.result((int(each[-1]), *view.shape[1:]), each) for each in offsets]
    return Stage(pieces, lambda: reverse(_interleave(pieces, offsets, view)), fusable=False)


KERNELS: dict[str, Callable[..., Stage]] = {
    kernel.__name__: kernel
    for kernel in (
        *(concat, concat_by_numel, densify, repeat, sequence_concat, sequence_split),
        *(shard, split, split_by_numel, stack, tile, tile_grad, unstack),
    )
}
SHAPED_BY_OUT = ("concat_by_numel", "split_by_numel")
