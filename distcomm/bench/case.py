"""What a benchmark is: contenders that do the same work, and a check of their results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

Array: TypeAlias = Any  # NumPy's, CuPy's or PyTorch's
Call: TypeAlias = Callable[[], Any]
Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Contender:
    name: str
    call: Call
    allocates: bool = False  # `call` returns its results instead of filling the case's outputs
    reset: Call | None = None  # in place: writes the inputs into the outputs, where poison would go


@dataclass(frozen=True)
class Meter:
    """A quantity other than time. `read` makes a contender's first call and returns what it used."""

    unit: str
    read: Callable[[Call], float]


@dataclass(frozen=True)
class Case:
    contenders: Sequence[Contender]  # distcomm first, then its peers
    outputs: Sequence[Array]
    check: Callable[[Sequence[Array]], bool]
    nbytes: int
    tensors: int = 1
    bus_factor: float | None = None
    floor: Call | None = None
    net_of_floor: bool = False  # report the time that each contender adds to the floor's
    meter: Meter | None = None
    self_timed: bool = False  # Each contender's call returns the seconds that count.


class Skip(Exception):
    """Raised on every rank by `Entry.build` when this job cannot run the case."""


def bus_factor(collective: str, ranks: int) -> float:
    """nccl-tests' ratio of bus bandwidth to size over time, the size being that of the whole, uncut tensors."""
    crossings = {"all_reduce": 2, "reduce_scatter": 1, "all_gather": 1, "all_to_all": 1}[collective]
    return crossings * (ranks - 1) / ranks
