"""What a plan knows of one tensor."""

import json
from dataclasses import dataclass
from math import prod
from typing import Literal

from distcomm.dtypes import SWAPPED, DType
from distcomm.tensors.ragged import Offsets

Library = Literal["numpy", "cupy", "torch", "number"]
Shape = tuple[int, ...]
Path = tuple[object, ...]  # the root's name, then keys and indices

HOST = -1
MAX_DIMS = 32


def dense_strides(shape: Shape, size: int) -> Shape:
    strides = []
    for extent in reversed(shape):
        strides.append(size)
        size *= extent
    return tuple(reversed(strides))


def format_path(path: Path) -> str:
    steps = (json.dumps(key, ensure_ascii=False) if isinstance(key, str) else repr(key) for key in path[1:])
    return f"{path[0]}" + "".join(f"[{step}]" for step in steps)


@dataclass(slots=True, eq=False)
class View:
    """A tensor's type and shape and, once it is placed, where its elements lie.

    Planning first works out the shapes of all results, and then places each: in the caller's `out`, in a new array, in
    scratch memory or on the wire.
    """

    dtype: DType
    shape: Shape
    library: Library
    device: int  # HOST or a GPU's number
    path: Path
    offsets: Offsets | None = None  # of a Ragged, whose values this is
    any_shape: bool = False  # a by-numel result: its `out` needs only the right count

    slot: int = 0  # which of the call's base addresses; negative on the wire
    offset: int = 0  # bytes, as are the strides
    strides: Shape = ()
    swapped: bool = False

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size

    @property
    def element(self) -> int:
        return self.dtype.element + SWAPPED * self.swapped

    @property
    def name(self) -> str:
        return format_path(self.path)

    def __str__(self) -> str:
        text = f"{self.dtype} {self.shape}" + ("" if self.device == HOST else " on a GPU")
        return text if self.offsets is None else f"a Ragged of {len(self.offsets) - 1} sequences in {text}"

    def result(
        self, shape: Shape, offsets: Offsets | None = None, dtype: DType | None = None, any_shape: bool = False
    ) -> "View":
        """A new tensor of this one's kind, not yet placed."""
        if len(shape) > MAX_DIMS:
            raise ValueError(f"the result for {self.name} would have {len(shape)} dimensions; the limit is {MAX_DIMS}")
        view = View(dtype or self.dtype, shape, self.library, self.device, self.path, offsets, any_shape)
        if prod(filter(None, shape)) * view.dtype.size >= 1 << 63:
            raise MemoryError(f"the result for {self.name} would be {view}, which is too large to allocate")
        return view

    def place(self, slot: int, offset: int = 0) -> None:
        self.slot, self.offset, self.strides = slot, offset, dense_strides(self.shape, self.dtype.size)

    def place_in(self, other: "View") -> None:
        self.shape, self.strides, self.swapped = other.shape, other.strides, other.swapped
        self.slot, self.offset = other.slot, other.offset

    def flat_stride(self) -> int | None:
        """The step from each element to the next in row-major order, if that is always the same."""
        step = expected = None
        for extent, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if extent == 1:
                continue
            if expected is None:
                step = stride
            elif stride != expected:
                return None if self.numel else self.dtype.size
            expected = stride * extent
        return self.dtype.size if step is None else step

    def span(self) -> tuple[int, int]:
        """The first byte and the end of the last, counted from the slot's address."""
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        first = self.offset + sum(reach for reach in reaches if reach < 0)
        return first, self.offset + sum(reach for reach in reaches if reach > 0) + self.dtype.size
