"""The parts of making a call's results that native/plan/results.cpp leaves to Python."""

from collections.abc import Sequence

import numpy as np

from distcomm.errors import raised_by_handler
from distcomm.limits import usable_memory
from distcomm.tensors.ragged import Offsets, Ragged
from distcomm.tensors.view import Path, format_path

HOST_MEMORY = usable_memory()


def check_size(nbytes: int, host_bytes: int) -> None:
    """Linux would grant each array, and kill the process once they are written."""
    if host_bytes > HOST_MEMORY:
        limit = f"this process may use {HOST_MEMORY:,} bytes of memory"
        raise MemoryError(f"the result of {nbytes:,} bytes is too large to allocate: {limit}")


def too_large(nbytes: int, error: BaseException) -> None:
    """Rewords an allocator's error if it is about memory. PyTorch's is a RuntimeError."""
    if isinstance(error, MemoryError | RuntimeError) and not raised_by_handler(error):
        raise MemoryError(f"the result of {nbytes:,} bytes is too large to allocate: {error}") from None


def new_offsets(count: int) -> Offsets:
    return np.empty(count, np.int64)


def hold_offsets(outputs: Sequence[Ragged], results: Sequence[tuple[Path, Offsets]]) -> None:
    """Gives each Ragged of `out` the offsets of its result."""
    filled: dict[int, Path] = {}
    for ragged, (path, offsets) in zip(outputs, results, strict=True):
        first = filled.setdefault(id(ragged), path)
        if first is not path and not np.array_equal(ragged.offsets, offsets):
            raise ValueError(f"{format_path(first)} and {format_path(path)} are one Ragged, but their offsets differ")
        ragged._hold(ragged.values, offsets)
