"""The model of layouts: each rank's piece, as slices of one whole array. Also draws layouts."""

import math

import numpy as np
from hypothesis import strategies as st

import distcomm as dc


def grid_of(layout, size):
    return np.arange(size) if layout.ranks is None else np.array(layout.ranks)


def indices(layout, shape, rank, size, cut=np.array_split):
    """For each axis, the whole tensor's indices that the rank's piece has; -1 is past the edge. None if it has none."""
    found = np.argwhere(grid_of(layout, size) == rank)
    if not len(found):
        return None
    along = [np.arange(extent) for extent in ((math.prod(shape),) if None in layout.axes else shape)]
    for dimension, (axis, halo, wraps) in enumerate(zip(layout.axes, layout.halo, layout.periodic, strict=True)):
        if axis == "copy":
            continue
        whole, place = along[axis or 0], found[0][dimension]
        parts = cut(whole, grid_of(layout, size).shape[dimension])
        along[axis or 0] = parts[place]
        if halo:
            wide = sum(map(len, parts[:place])) + np.arange(-halo, len(parts[place]) + halo)
            wide = wide % len(whole) if wraps and len(whole) else wide
            along[axis] = np.where((wide >= 0) & (wide < len(whole)), wide, -1)
    return along


def piece(whole, layout, rank, size, past_edge=0, cut=np.array_split, halos=True):
    """Without `halos`, those hold `past_edge` too."""
    along = indices(layout, whole.shape, rank, size, cut)
    if along is None:
        return None
    if None in layout.axes:
        return whole.reshape(-1)[along[0]]
    for axis, halo in zip(layout.axes, layout.halo, strict=True):
        if halo and not halos:
            along[axis][:halo] = along[axis][-halo:] = -1
    padded = np.full([extent + 1 for extent in whole.shape], past_edge, whole.dtype)
    padded[tuple(map(slice, whole.shape))] = whole
    return np.asarray(padded[np.ix_(*along)])


def uneven(seed):
    """A way to cut, into any lengths, that is the same wherever it is used."""

    def cut(along, parts):
        return np.split(
            along, np.sort(np.random.default_rng([seed, len(along)]).integers(0, len(along) + 1, parts - 1))
        )

    return cut


@st.composite
def layouts(draw, shape, size):
    ranks = draw(st.permutations(range(size)))
    kind = draw(st.sampled_from(["grid"] * 4 + ["numel", "whole"] if shape else ["numel", "whole"]))
    if kind == "whole":
        return dc.Layout(ranks=draw(st.sampled_from([None, ranks[:1], ranks[: size // 2 + 1]])))
    extents = []
    for _ in range(draw(st.integers(1, 3))):
        most = size // math.prod(extents)
        extents.append(draw(st.sampled_from([most, most, (most + 1) // 2, min(2, most), min(3, most)])))
    grid = np.reshape(ranks[: math.prod(extents)], extents)
    if kind == "numel":
        return dc.Layout(*draw(st.permutations([None] + ["copy"] * (grid.ndim - 1))), ranks=grid, shape=shape)
    cuts = [draw(st.sampled_from([*range(len(shape)), *range(len(shape)), "copy"])) for _ in extents]
    halos = [0 if cut == "copy" or cuts.count(cut) > 1 else draw(st.sampled_from([0, 0, 1, 2, 9])) for cut in cuts]
    axes = [cut - len(shape) if cut != "copy" and draw(st.booleans()) else cut for cut in cuts]
    return dc.Layout(*axes, ranks=grid, halo=halos, periodic=[draw(st.booleans()) for _ in cuts])


@st.composite
def moves(draw, size, extents=(0, 1, 2, 3, 5, 8, 13)):
    """A whole tensor's shape, and two layouts for it."""
    shape = tuple(draw(st.lists(st.sampled_from([*extents, *extents[2:]]), max_size=3)))
    return shape, draw(layouts(shape, size)), draw(layouts(shape, size))
