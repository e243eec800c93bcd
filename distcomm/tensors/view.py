"""One tensor as the compiled planner sees it. Python needs these only for errors and for outputs that overlap."""

import json
from dataclasses import dataclass
from enum import IntEnum
from math import prod

from distcomm.dtypes import DType
from distcomm.tensors.ragged import Offsets

Shape = tuple[int, ...]
Path = tuple[object, ...]  # the root's name, then keys and indices

HOST = -1  # in the place of a GPU's number
MAX_DIMS = 32


def even_lengths(extent: int, parts: int) -> list[int]:
    """Those of the parts that `np.array_split` makes."""
    return [extent // parts + (at < extent % parts) for at in range(parts)]


class Library(IntEnum):
    """This and the next are numbered as in native/read/tensors.h."""

    NUMPY = 0
    CUPY = 1
    TORCH = 2
    NUMBER = 3


class Number(IntEnum):
    """The kinds of Python number, from the narrowest to the widest."""

    NONE = 0
    BOOL = 1
    INT = 2
    LARGE_INT = 3
    FLOAT = 4
    COMPLEX = 5


def format_path(path: Path) -> str:
    steps = (json.dumps(key, ensure_ascii=False) if isinstance(key, str) else repr(key) for key in path[1:])
    return f"{path[0]}" + "".join(f"[{step}]" for step in steps)


@dataclass(slots=True, eq=False)
class View:
    dtype: DType
    shape: Shape
    strides: Shape  # in bytes
    library: int
    device: int
    path: Path
    offsets: Offsets | None  # of a Ragged, whose values this is
    slot: int  # its place among the call's tensors
    swapped: bool  # Its bytes lie in the other order.

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size

    @property
    def name(self) -> str:
        return format_path(self.path)

    def __str__(self) -> str:
        text = f"{self.dtype} {self.shape}" + ("" if self.device == HOST else " on a GPU")
        return text if self.offsets is None else f"a Ragged of {len(self.offsets) - 1} sequences in {text}"

    def span(self) -> tuple[int, int]:
        """The first byte and the end of the last, counted from the tensor's address."""
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + self.dtype.size
