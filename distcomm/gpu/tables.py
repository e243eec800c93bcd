"""Tables on GPU memory: one launch each, with no wait on the host."""

import ctypes
import re
import threading
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

import distcomm._native as _native
from distcomm.dtypes import element_number, element_size
from distcomm.gpu.rows import Rows
from distcomm.gpu.runs import Run, Sum, read_run
from distcomm.gpu.streams import cupy_stream
from distcomm.gpu.sums import lay_out
from distcomm.tensors.gpu_memory import keep
from distcomm.tensors.libraries import load_cupy

ABSOLUTE = -1  # a slot whose offsets are addresses
_THREADS = _native.GPU_THREADS
_RIDING = 1 << 48  # a bit of every kernel's variant
_MAX_STREAMS = 16
_EACH_THREADS_STREAM = 2  # a handle that means another stream on every thread
_NO_CONTEXT = 201  # the driver's status

_Launch = Callable[[int, int, int, bytes], int]


@cache
def _launcher() -> int:
    """Calling it directly spares each launch CuPy's conversion of the arguments."""
    return ctypes.cast(ctypes.CDLL("libcuda.so.1").cuLaunchKernel, ctypes.c_void_p).value or 0


@cache
def _kernel(name: str, variant: int) -> Any:
    """CuPy compiles it once for each device, and keeps the result on disk."""
    folder = files("distcomm.gpu") / "kernels"
    # Headers are pasted in, since CuPy's cache would not notice a change to an included file.
    source = re.sub(
        r'#include "(.*)"', lambda line: (folder / line[1]).read_text(), (folder / f"{name}.cu").read_text()
    )
    return load_cupy().RawKernel(source, f"distcomm_{name}", options=("--std=c++17", f"-DVARIANT={variant}"))


class Resident:
    """Numbers that kernels read from GPU memory.

    CuPy uploads them through pinned memory that an event guards, and its pool frees them in the order of one stream.
    So each stream gets a copy of its own, unless they are pinned, for a bound step or a CUDA graph.
    """

    def __init__(self, words: Any, written: bool = False) -> None:
        self._words, self._written = np.frombuffer(words, np.int64), written
        self.copies: dict[object, Any] = {}
        self._pinned: Any = None

    def on(self, stream: int) -> Any:
        """CuPy's pointer to them, which must be held until the launch."""
        key = (stream, threading.get_ident()) if self._written and stream == _EACH_THREADS_STREAM else stream
        copy = self.copies.get(key)
        if copy is None:
            if len(self.copies) >= _MAX_STREAMS:
                self.copies = {}
            with cupy_stream(stream) as user:
                copy = self.copies[key] = self._pinned or load_cupy().asarray(self._words).data
                if self._pinned:
                    keep(copy, after=self, device=copy.device_id, stream=user)
        return copy

    def pin(self, stream: int) -> None:
        copy = self.on(stream)
        cupy_stream(stream).synchronize()
        if not self._pinned:
            # A graph keeps the address that it was captured with, so from now on all streams use the one that lasts.
            self._pinned, self.copies = copy, {}
            self.on(stream)


class Addresses:
    """Where a call's tensors lie. A few travel with each launch; many must be resident."""

    __slots__ = ("many", "packed", "tables")

    def __init__(self, packed: bytes) -> None:
        self.packed = packed
        self.many = Resident(packed) if len(packed) > 8 * _native.FEW_ADDRESSES else None
        self.tables: dict[Table, Resident] = {}  # a bound step's own copies of those that launches write


class Table:
    """It belongs to the GPU that is current when it first runs or is pinned.

    If launches write its words, no two streams may share them.
    """

    def __init__(self, name: str, variant: int, words: Any, blocks: int, written: bool = False) -> None:
        self._source, self._blocks, self.written = (name, variant), blocks, written
        self._words = np.asarray(words, np.int64)
        self._rows = None if variant & _RIDING else Resident(self._words, written)
        self._compiled: _Launch | None = None

    def _compile(self) -> _Launch:
        riders = b"" if self._rows else self._words.tobytes()
        self._compiled = _native.GpuKernel(_launcher(), _kernel(*self._source).kernel.ptr, self._blocks, riders).launch
        return self._compiled

    def pin(self, addresses: Addresses, stream: int) -> None:
        if rows := addresses.tables.setdefault(self, Resident(self._words)) if self.written else self._rows:
            rows.pin(stream)
        self._compile()

    def repeat(self, current: Callable[[], int | None], packed: bytes) -> bool:
        """The quickest launch, for few addresses, on a stream that has had one before. False if `run` must do it."""
        stream, resident, launch = current(), self._rows, self._compiled
        if stream is None or launch is None:
            return False
        if resident is None:
            return not launch(stream, 0, 0, packed)
        rows = resident.copies.get(stream)
        return rows is not None and not launch(stream, rows.ptr, 0, packed)

    def run(self, addresses: Addresses, stream: int) -> None:
        resident = addresses.tables.get(self, self._rows)
        rows, many = resident and resident.on(stream), addresses.many and addresses.many.on(stream)
        arguments = stream, rows.ptr if rows else 0, many.ptr if many else 0, addresses.packed
        launch = self._compiled or self._compile()
        status = launch(*arguments)
        if status == _NO_CONTEXT:  # a new thread has a current device, but no context until it chooses one
            runtime = load_cupy().cuda.runtime
            runtime.setDevice(runtime.getDevice())
            status = launch(*arguments)
        if status:
            raise load_cupy().cuda.driver.CUDADriverError(status)


def _can_ride(words: Sequence[int], runs: Sequence[Run]) -> bool:
    """Whether a launch can carry the table in place of its last addresses, which spares each block some loads."""
    room = _native.RIDING_WORDS
    return len(words) <= room and all(max(run.src, run.dst) < _native.FEW_ADDRESSES - room for run in runs)


def copy_table(runs: Sequence[Run]) -> Table:
    rows = Rows(runs)
    if (row := rows.lone_row()) and _can_ride(row, runs):
        return Table("copy", rows.variant | _RIDING, row, rows.blocks)
    return Table("copy", rows.variant, rows.table(), rows.blocks)


def sum_table(total: Sum) -> Table:
    variant, words, blocks, scratch = lay_out(total)
    if scratch:
        return Table("sum", variant, np.pad(words, (0, scratch)), blocks, written=True)
    return Table("sum", variant | _RIDING * _can_ride(words, [total.run]), words, blocks)


def table_of(stage: _native.Pass) -> Table | None:
    """None if the GPU has no share in the pass."""
    if total := stage.gpu_sum():
        return sum_table(Sum(read_run(total[0]), *total[1:]))
    runs = stage.gpu_runs()
    return copy_table(list(map(read_run, runs))) if runs else None


def fold_table(
    target: int, sources: Sequence[int], count: int, op: int, reads: int, writes: int, divisor: int
) -> Table:
    """All addresses are in staging memory, where whole vectors may be read and written past the last element."""
    words = [target, count, op, writes, divisor, len(sources), *sources]
    blocks = -(-count * element_size(reads) // (16 * _THREADS))
    return Table("fold", element_number(reads), words, blocks)
