"""What a collective moves, as slices of tensors in lanes.

A lane is the data that takes one way through the group: rank 2's shard of every tensor, say. A batch is the tensors of
one dtype and memory; each lane of each batch is one stream of elements.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from distcomm.dtypes import DType
from distcomm.plan.cuts import Cut
from distcomm.tensors.view import HOST, View

Pattern = Literal[
    "all_reduce", "reduce", "reduce_scatter", "all_gather", "gather", "broadcast", "scatter", "all_to_all"
]


class BatchKey(NamedTuple):
    on_gpu: bool
    elements: tuple[int, int, int]  # as input, as partial result and as result


class Slices(NamedTuple):
    """Slice `k` of the cut travels in `lanes[k]`, as `dtype`."""

    key: BatchKey
    cut: Cut
    lanes: Sequence[int]
    dtype: DType


class Alias(NamedTuple):
    """A slice of an input and a slice of a result that may be the same memory."""

    source: Cut
    source_slice: int
    target: Cut
    target_slice: int


def moved(view: View, dtype: DType | None = None) -> BatchKey:
    size = (dtype or view.dtype).size
    return BatchKey(view.device != HOST, (size, size, size))


def reduced(view: View, dtype: DType) -> BatchKey:
    return BatchKey(view.device != HOST, (view.dtype.element, view.dtype.partial.element, dtype.element))


def arrival_lanes(rank: int, size: int) -> list[int]:
    """In all_to_all, what leaves for rank `d` is lane `d`. These are the lanes of what arrives, by sender."""
    return [rank if sender == rank else size + sender for sender in range(size)]


class Traffic:
    def __init__(self, pattern: Pattern, op: str = "sum", root: int = 0) -> None:
        self.pattern, self.op, self.root = pattern, op, root
        self.sources: list[Slices] = []
        self.targets: list[Slices] = []
        self.aliases: list[Alias] = []
        # At least as many elements as any rank has in one lane. All ranks reach the same figures, so they choose the
        # same schedule and count the same rounds.
        self.longest: dict[BatchKey, int] = defaultdict(int)
        self.tensors = 0  # the most that any rank brings, if some are on a GPU

    def send(self, key: BatchKey, cut: Cut, lanes: Sequence[int] = (0,), dtype: DType | None = None) -> None:
        self.sources.append(Slices(key, cut, lanes, dtype or cut.view.dtype))

    def keep(self, key: BatchKey, cut: Cut, lanes: Sequence[int] = (0,)) -> None:
        self.targets.append(Slices(key, cut, lanes, cut.view.dtype))
