"""Tables on GPU memory: one launch each, on CuPy's current stream, with no wait on the host."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from math import prod
from typing import Any

import numpy as np

from distcomm.dtypes import element_number, element_size
from distcomm.engines.cuda_rows import Rows, flat_dims
from distcomm.plan.runs import Run, Sum
from distcomm.tensors.libraries import load_cupy

ABSOLUTE = -1  # a slot whose offsets are addresses
_THREADS = 256
_MAX_STREAMS = 16


@cache
def _kernel(name: str, variant: int) -> Any:
    """CuPy compiles it once for each device, and keeps the result on disk."""
    folder = files("distcomm") / "kernels"
    # The header is pasted in, since CuPy's cache would not notice a change to an included file.
    source = (folder / f"{name}.cu").read_text().replace('#include "numbers.cuh"', (folder / "numbers.cuh").read_text())
    return load_cupy().RawKernel(source, f"distcomm_{name}", options=("--std=c++17", f"-DVARIANT={variant}"))


class Resident:
    """Numbers that kernels read from GPU memory.

    CuPy uploads them through pinned memory that an event guards, and its pool frees them in the order of one stream.
    So each stream gets a copy of its own, unless they are pinned, for a bound step or a CUDA graph.
    """

    def __init__(self, words: Any) -> None:
        self._words = np.frombuffer(words, np.int64)
        self._copies: dict[int, Any] = {}
        self._pinned: Any = None
        self._current_stream = load_cupy().cuda.get_current_stream

    def array(self) -> Any:
        if self._pinned is not None:
            return self._pinned
        stream = self._current_stream().ptr
        copy = self._copies.get(stream)
        if copy is None:
            if len(self._copies) >= _MAX_STREAMS:
                self._copies = {}
            copy = self._copies[stream] = load_cupy().asarray(self._words)
        return copy

    def pin(self) -> None:
        array = self.array()
        self._current_stream().synchronize()
        self._pinned = array


class Table:
    def __init__(self, name: str, variant: int, words: Any, blocks: int) -> None:
        self._rows = Resident(words)
        self._kernel, self._grid = _kernel(name, variant), (blocks,)

    def pin(self) -> None:
        self._kernel.compile()
        self._rows.pin()

    def run(self, addresses: Resident) -> None:
        self._kernel(self._grid, (_THREADS,), (self._rows.array(), addresses.array()))


def copy_table(runs: Sequence[Run]) -> Table:
    rows = Rows(runs)
    return Table("copy", rows.variant, rows.table(), rows.blocks)


def sum_table(total: Sum) -> Table:
    run, count = total.run, prod(dim[0] for dim in total.run.dims)
    words = [run.src, run.src_offset, run.dst, run.dst_offset, count, total.subtotals]
    words += [*flat_dims(run.dims), *flat_dims(total.lines), *flat_dims(total.line)]
    return Table("sum", element_number(run.src_element), np.array(words, np.int64), min(-(-count // _THREADS), 1 << 20))


def fold_table(
    target: int, sources: Sequence[int], count: int, op: int, reads: int, writes: int, divisor: int
) -> Table:
    """All addresses are in staging memory, where whole vectors may be read and written past the last element."""
    words = [target, count, op, writes, divisor, len(sources), *sources]
    blocks = -(-count * element_size(reads) // (16 * _THREADS))
    return Table("fold", element_number(reads), np.array(words, np.int64), blocks)
