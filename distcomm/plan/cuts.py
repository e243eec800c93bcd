"""The shapes that come of cutting and joining tensors along an axis, by numel, or by sequences."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from distcomm.dtypes import DType
from distcomm.plan.arguments import axis_of, dense_only
from distcomm.tensors.ragged import offsets_of
from distcomm.tensors.view import View


class Cut(NamedTuple):
    """Slice `k` of `view` is `bounds[k]:bounds[k + 1]` along `axis`, or by numel."""

    view: View
    axis: int | None
    bounds: Sequence[int]
    sequences: Sequence[int] = ()  # for a Ragged, the same bounds in sequences

    def numel(self, at: int) -> int:
        length = self.bounds[at + 1] - self.bounds[at]
        return length if self.axis is None or not length else length * (self.view.numel // self.bounds[-1])

    def piece(self, at: int, dtype: DType | None = None) -> View:
        view, axis, length = self.view, self.axis, self.bounds[at + 1] - self.bounds[at]
        if axis is None:
            return view.result((length,), dtype=dtype, any_shape=True)
        offsets = None
        if view.offsets is not None:
            offsets = view.offsets[self.sequences[at] : self.sequences[at + 1] + 1] - self.bounds[at]
        return view.result((*view.shape[:axis], length, *view.shape[axis + 1 :]), offsets, dtype)


def whole(view: View) -> Cut:
    return Cut(view, None, (0, view.numel))


def along(view: View, axis: int | None, name: str = "axis") -> int | None:
    """The checked axis to cut or join along."""
    checked = None if axis is None else axis_of(view, axis, name)
    if view.offsets is not None and checked != 0:
        raise ValueError(f"{name} is {axis}, but {view.name} is a Ragged, which is cut and joined along axis 0")
    return checked


def length_along(view: View, axis: int | None) -> int:
    if view.offsets is not None:
        return len(view.offsets) - 1
    return view.numel if axis is None else view.shape[axis]


def even_sizes(length: int, parts: int) -> list[int]:
    """As `np.array_split`."""
    each, extra = divmod(length, parts)
    return [each + 1] * extra + [each] * (parts - extra)


def cut(view: View, axis: int | None, parts: int, sizes: Sequence[int] | None, name: str = "axis") -> Cut:
    axis = along(view, axis, name)
    length = length_along(view, axis)
    if sizes is None:
        sizes = even_sizes(length, parts)
    elif len(sizes) != parts:
        raise ValueError(f"sizes has {len(sizes)} lengths, but needs one for each of the {parts} ranks")
    elif sum(sizes) != length:
        raise ValueError(f"sizes {list(sizes)} add up to {sum(sizes)}, but {view.name} has length {length} to cut")
    bounds = list(accumulate(sizes, initial=0))
    return Cut(view, axis, bounds) if view.offsets is None else Cut(view, 0, view.offsets[bounds].tolist(), bounds)


def joinable(first: View, second: View, axis: int | None) -> bool:
    """Whether the shapes agree on all but a checked axis."""
    if axis is None:
        return True
    a, b = first.shape, second.shape
    return len(a) == len(b) and a[:axis] == b[:axis] and a[axis + 1 :] == b[axis + 1 :]


def join(like: View, pieces: Sequence[View | None], axis: int | None, dtype: DType | None = None) -> Cut:
    """The concatenation of joinable pieces, cut where they meet. None is an empty piece."""
    lengths = (0 if piece is None else piece.numel if axis is None else piece.shape[axis] for piece in pieces)
    bounds = list(accumulate(lengths, initial=0))
    if axis is None:
        return Cut(like.result((bounds[-1],), dtype=dtype, any_shape=True), None, bounds)
    ragged = [np.diff(piece.offsets) for piece in pieces if piece is not None and piece.offsets is not None]
    offsets = offsets_of(np.concatenate(ragged)) if ragged else None
    return Cut(like.result((*like.shape[:axis], bounds[-1], *like.shape[axis + 1 :]), offsets, dtype), axis, bounds)


def stacked(like: View, count: int, axis: int, dtype: DType | None = None) -> Cut:
    axis = axis_of(dense_only(like), axis, added=1)
    return Cut(like.result((*like.shape[:axis], count, *like.shape[axis:]), dtype=dtype), axis, range(count + 1))
