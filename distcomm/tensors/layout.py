"""Says which piece of a tensor each rank holds."""

import json
import operator
from dataclasses import astuple, dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from distcomm.public import public

COPY = "copy"

Cut = int | str | None  # what one dimension of the grid does: an axis, COPY, or None for a cut by numel


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"Layout: {name} must be an integer, not {value!r}")
    return operator.index(value)


def _for_each_cut(name: str, given: Any, axes: tuple[Cut, ...], default: Any) -> list[Any]:
    """One value serves all the cuts of an axis."""
    if np.ndim(given) == 0:
        if given and not any(isinstance(axis, int) for axis in axes):
            raise ValueError(f"Layout: {name} is {given}, but no axis is cut")
        return [given if isinstance(axis, int) else default for axis in axes]
    if len(given) != len(axes):
        raise ValueError(f"Layout: {name} has {len(given)} values, but needs one for each of the {len(axes)} axes")
    return list(given)


def _grid(ranks: Any, dimensions: int) -> Any:
    """Nested tuples of ints."""
    grid = np.array(ranks.tolist() if hasattr(ranks, "tolist") else ranks, object)
    if grid.ndim != dimensions or not grid.size or any(isinstance(rank, list | tuple | range) for rank in grid.flat):
        rule = f"must be a full grid with {dimensions} dimension(s): one for each axis, or a flat list if there is none"
        raise ValueError(f"Layout: ranks is {ranks!r}, but {rule}")
    seen: set[int] = set()
    for rank in (_integer("each of ranks", each) for each in grid.flat):
        if rank < 0 or rank in seen:
            raise ValueError(f"Layout: ranks has {rank}{' twice' if rank in seen else ', which is negative'}")
        seen.add(rank)

    def nested(rows: Any) -> Any:
        return tuple(map(nested, rows)) if isinstance(rows, list) else int(rows)

    return nested(grid.tolist())


@dataclass(frozen=True, init=False, repr=False)
class Layout:
    """It is immutable and hashable."""

    axes: tuple[Cut, ...]
    ranks: Any
    shape: tuple[int, ...] | None
    halo: tuple[int, ...]  # by entry of `axes`, as is the next
    periodic: tuple[bool, ...]

    @public(
        axes='for each dimension of the grid: an axis that it cuts, None to cut by numel, or "copy" to give all the '
        "same piece. With none, each rank holds the whole tensor",
        ranks="a grid of the group's ranks, as nested lists; by default, all of them in a row",
        shape="the whole tensor's. It is needed only to leave a layout that cuts by numel, and is checked if given",
        halo="how many more elements a piece has at both ends of a cut axis: one value, or one for each of axes",
        periodic="whether a halo wraps round at the tensor's edge: one value, or one for each of axes",
    )
    def __init__(self, *axes: Cut, ranks: Any = None, shape: Any = None, halo: Any = 0, periodic: Any = False) -> None:
        """Says which piece of a tensor each rank holds, for `Group.reshard`.

        >>> dc.Layout(0, 1, ranks=[[0, 1], [2, 3]], halo=1)
        Layout(0, 1, ranks=((0, 1), (2, 3)), halo=(1, 1))
        """
        cuts = tuple(
            axis if axis is None or (isinstance(axis, str) and axis == COPY) else _integer("each of axes", axis)
            for axis in axes
        )
        if None in cuts and len(cuts) - cuts.count(COPY) > 1:
            raise ValueError(f"Layout: the axes are {cuts}, but a cut by numel must be the only cut")
        if ranks is None and len(cuts) > 1:
            raise ValueError(f"Layout: there are {len(cuts)} axes, so ranks must give a grid with as many dimensions")
        widths = tuple(_integer("halo", width) for width in _for_each_cut("halo", halo, cuts, 0))
        for axis, width in zip(cuts, widths, strict=True):
            if width < 0:
                raise ValueError(f"Layout: halo is {halo}, but must not be negative")
            if width and (not isinstance(axis, int) or cuts.count(axis) > 1):
                raise ValueError(f"Layout: {axis!r} has a halo, but only an axis that is cut once can have one")
        extents = None if shape is None else tuple(_integer("each of shape", each) for each in np.ravel(shape))
        if extents and min(extents) < 0:
            raise ValueError(f"Layout: shape is {extents}, but must not be negative")
        wraps = _for_each_cut("periodic", periodic, cuts, False)
        if not all(isinstance(each, bool | np.bool_) for each in wraps):
            raise TypeError(f"Layout: periodic must be True or False, not {periodic!r}")
        grid = None if ranks is None else _grid(ranks, len(cuts) or 1)
        vars(self).update(axes=cuts, ranks=grid, shape=extents, halo=widths, periodic=tuple(map(bool, wraps)))
        vars(self)["_text"] = json.dumps(astuple(self), separators=(",", ":"))

    def __repr__(self) -> str:
        given = {
            "ranks": self.ranks,
            "shape": self.shape,
            "halo": self.halo if any(self.halo) else None,
            "periodic": self.periodic if any(self.periodic) else None,
        }
        keywords = [f"{name}={value}" for name, value in given.items() if value is not None]
        return f"Layout({', '.join([*map(repr, self.axes), *keywords])})"


def layout_text(layout: Layout) -> str:
    """The form in which a layout is hashed, and travels to other ranks."""
    return str(vars(layout)["_text"])


@lru_cache
def read_layout(text: str) -> Layout:
    axes, ranks, shape, halo, periodic = json.loads(text)
    return Layout(*axes, ranks=ranks, shape=shape, halo=halo, periodic=periodic)
