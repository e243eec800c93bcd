"""The last check: a real all_reduce, whose result every rank compares with the known sum."""

from collections.abc import Callable
from typing import Any

import numpy as np

from distcomm import Group
from distcomm.cli.doctor.findings import Finding, by_rank, counted, ok, problem

_LENGTHS = (1, 1021, 3 << 20)  # the longest takes several chunks on the host transports
_RIGHT = "the right sum"


def check_all_reduce(
    world: Group,
    subject: str,
    remedy: str,
    to_device: Callable[[Any], Any] = np.asarray,
    to_host: Callable[[Any], Any] = np.asarray,
) -> Finding:
    # Small whole numbers add up exactly in any order.
    patterns = [(np.arange(length) % 251).astype(np.float32) for length in _LENGTHS]
    offset = sum(rank % 251 for rank in range(world.size))
    try:
        sums = world.all_reduce([to_device(pattern + world.rank % 251) for pattern in patterns])
        pairs = zip(sums, patterns, strict=True)
        right = all(np.array_equal(to_host(total), pattern * world.size + offset) for total, pattern in pairs)
        outcome = _RIGHT if right else "a wrong sum"
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}"
    outcomes = world.all_gather_object(outcome)
    if set(outcomes) != {_RIGHT}:
        return problem(subject, by_rank(outcomes), remedy)
    mebibytes = sum(pattern.nbytes for pattern in patterns) >> 20
    return ok(subject, f"{_RIGHT} of {mebibytes} MiB on {counted(world.size, 'rank')}")
