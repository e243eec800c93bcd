"""The steps that recipes are written in. native/bindings/records.cpp reads their fields in this order.

A step applies to every tensor of a tree, unless it says otherwise. An axis of None means "by numel": the tensor is
taken as flat. A `name` is that of the axis in the public call, for error messages.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from distcomm.dtypes import DType
from distcomm.tensors.ragged import Offsets


class Pad(NamedTuple):
    """Adds leading axes of length 1 until there are at least `ndim`."""

    ndim: int


class Flatten(NamedTuple):
    """Makes all axes one."""


class Repeat(NamedTuple):
    """Repeats the `whole` axis, or else each of its elements."""

    axis: int
    times: int
    whole: bool


class Copy(NamedTuple):
    """Makes a dense copy of a view of the tensor. The changes make that view, and move no data."""

    changes: Sequence[Pad | Flatten | Repeat] = ()


class Join(NamedTuple):
    """Joins a list of tensors along an axis, or stacks them along a new one. With `any_tree` they may be nested."""

    axis: int | None
    stack: bool = False
    any_tree: bool = False
    name: str = "axis"


class Cut(NamedTuple):
    """Says how a tensor is cut: into `sizes`, of which one may be -1 for the rest; or else as `np.array_split` does."""

    axis: int | None
    parts: int
    sizes: Sequence[int] | None = None
    equal: bool = False  # Without sizes, the parts must divide the length.
    name: str = "axis"


class Split(NamedTuple):
    """Gives the list of a cut's slices, or `only` one of them. Floats are cast to `dtype`."""

    cut: Cut
    only: int | None = None
    dtype: DType | None = None


class Unstack(NamedTuple):
    """Gives the list of the slices along an axis, of which there may be at `most` so many."""

    axis: int
    most: int


class Unflatten(NamedTuple):
    """Cuts one tensor by numel into tensors of these shapes, or else of those of `out`."""

    shapes: Sequence[Sequence[int]] | None


class SumCopies(NamedTuple):
    """Adds up the `counts` copies of `shape` in one tensor. native/copy/sum_table.h gives the order of addition."""

    shape: Sequence[int]
    counts: Sequence[int]
    added_axes: int  # The result lacks so many of the shape's leading axes.
    line_start: int  # The copies along this axis and later ones form a line.
    subtotals: int
    parts: int
    dtypes: int  # as in Fold


class Interleave(NamedTuple):
    """Joins a list of Ragged, sequence by sequence."""


class Deinterleave(NamedTuple):
    """Splits one Ragged into batches with these offsets, which add up to `total`."""

    offsets: Sequence[Offsets]
    total: Offsets


class Fold(NamedTuple):
    """Combines the ranks' tensors element by element. plan/folds.py makes these."""

    name: str
    op: int
    divisor: int
    dtypes: int  # It has a bit for each dtype that the op is defined for, by the dtype's number.
    number_dtypes: Sequence[DType]  # what a Python number is folded in, by its kind
    narrowest_number: int  # A narrower kind of number is converted to this one.
    risky_numbers: int  # It has a bit for each kind of number whose result may overflow.


class Unit(IntEnum):
    """What a collective moves as one."""

    TENSOR = 0  # The ranks' trees match, and each tensor is folded, cut or joined with its counterparts.
    TREE = 1  # Whole trees travel, however they differ, and the result is the list of those that arrive.
    MESSAGE = 2  # One tree travels from one rank to another.
    BOX = 3  # The ranks' trees match, and Python says which boxes of each tensor go where, once it knows all shapes.


class Collective(NamedTuple):
    """Moves tensors between ranks, in lanes. A lane is the data that takes one way through the group."""

    agreed: str  # The call's name and those arguments that all ranks must pass alike.
    unit: Unit
    sent: Sequence[int]  # The lane of each slice of an input. It is empty if this rank sends nothing.
    kept: Sequence[int]  # The lane of each slice of a result. It is empty if this rank gets none.
    fold: Fold | None = None
    cut: Cut | None = None  # of each input, into a slice for every rank
    join: Join | None = None  # of each result, from a slice of every rank
    source: int | None = None  # Only this rank's input counts, and the others may pass None.
    dtype: DType | None = None  # Floats are cast to it.
    listed: bool = False  # The input is a list with a tree for each rank.
    layouts: str = ""  # This rank's, for boxes. They travel in its description.


class Box(NamedTuple):
    starts: Sequence[int]
    extents: Sequence[int]


class Boxes(NamedTuple):
    """What a rank does with one tensor of a collective whose unit is a box.

    Boxes count from the start of a piece. A piece by numel has a frame, which is the whole tensor's shape and the
    number of elements before the piece, and its boxes count from the start of the whole tensor.
    """

    shape: Sequence[int] | None  # of the result, if this rank gets one
    source_frame: tuple[Sequence[int], int] | None
    target_frame: tuple[Sequence[int], int] | None
    sent: list[tuple[int, Box]]  # each with its lane
    kept: list[tuple[int, Box]]
    copied: list[tuple[Box, Box]]  # from this rank's input to its result
    longest: int  # No rank has more elements of this tensor in one lane.
    has_gaps: bool  # Some of the result is in no box.
    stays: bool  # Every element that is read has the same place in the result, so that may be the input.


Local = Copy | Join | Split | Unstack | Unflatten | SumCopies | Interleave | Deinterleave
