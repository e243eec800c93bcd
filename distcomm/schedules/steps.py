"""The words that schedules are written in.

An island is a set of ranks that share memory: a host's ranks, or a single rank when only MPI messages are used.
A schedule says what each rank does with one chunk of each lane. What one stage sends, the next reads.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

Pattern = Literal[
    "all_reduce", "reduce", "reduce_scatter", "all_gather", "gather", "broadcast", "scatter", "all_to_all"
]
INPUT, PARTIAL, RESULT = range(3)  # the forms that elements travel in
OWN_INPUT = -1  # as a source; a rank's own number there means a message to itself


def arrival_lanes(rank: int, size: int) -> list[int]:
    """In all_to_all, what leaves for rank `d` is lane `d`. These are the lanes of what arrives, by sender."""
    return [rank if sender == rank else size + sender for sender in range(size)]


class Step(NamedTuple):
    """Folds the sources left to right, or just takes the only one; then sends that, keeps it as the result, or both."""

    stage: int
    lane: int
    sources: Sequence[int]
    to: Sequence[int] = ()
    keep: bool = False
    reads: int = INPUT
    writes: int = INPUT


class Schedule(NamedTuple):
    steps: Callable[[int], list[Step]]  # of a rank
    lanes: int
    stages: int
    width: int  # no rank sends more messages in a round, or receives more from other islands
    forms: tuple[int, ...]  # that messages have
    recut: bool = False  # the lanes are equal cuts of one stream
    private: bool = False  # some lanes are in the tensors of only some ranks
    one_shot: bool = False  # every rank sends its whole input, and folds all of it


class Topology:
    def __init__(self, islands: Sequence[Sequence[int]]) -> None:
        self.islands = [tuple(island) for island in islands]  # by their first rank; each in rank order
        self.island_of = {rank: at for at, island in enumerate(self.islands) for rank in island}
        self.size = len(self.island_of)
        # With no level to fold within, ranks are folded in plain order.
        self.flat = len(self.islands) in (1, self.size)

    def delegate(self, island: int, lane: int, owner: int) -> int:
        """The rank through which a lane enters or leaves an island. Lanes take turns, to share the work."""
        island %= len(self.islands)
        members = self.islands[island]
        return owner if self.island_of[owner] == island else members[lane % len(members)]
