"""What a suite lists."""

from collections.abc import Callable
from dataclasses import dataclass

from distcomm.bench.case import Case
from distcomm.bench.job import Job


@dataclass(frozen=True)
class Entry:
    """A case before its memory is allocated."""

    name: str
    build: Callable[[Job], Case]
    headline: bool = False  # part of a bare --quick run
    local: bool = False  # rank 0 runs it alone
