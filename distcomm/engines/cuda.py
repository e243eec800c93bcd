"""Tables on GPU memory: one launch each, with no wait on the host."""

import ctypes
import re
import threading
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from importlib.resources import files
from typing import Any

import numpy as np

from distcomm import _native
from distcomm.dtypes import element_number, element_size
from distcomm.engines.cuda_rows import Rows
from distcomm.engines.cuda_sums import lay_out
from distcomm.engines.streams import cupy_stream
from distcomm.plan.runs import Run, Sum
from distcomm.tensors.libraries import load_cupy

ABSOLUTE = -1  # a slot whose offsets are addresses
_THREADS = _native.GPU_THREADS
_RIDING = 1 << 48  # a bit of every kernel's variant
_MAX_STREAMS = 16
_EACH_THREADS_STREAM = 2  # a handle that means another stream on every thread
_NO_CONTEXT = 201  # the driver's status


@cache
def _launcher() -> int:
    """Calling it directly spares each launch CuPy's conversion of the arguments."""
    return ctypes.cast(ctypes.CDLL("libcuda.so.1").cuLaunchKernel, ctypes.c_void_p).value or 0


@cache
def _kernel(name: str, variant: int) -> Any:
    """CuPy compiles it once for each device, and keeps the result on disk."""
    folder = files("distcomm") / "kernels"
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
        self.pinned: Any = None

    def on(self, stream: int) -> Any:
        """CuPy's pointer to them, which must be held until the launch."""
        key = (stream, threading.get_ident()) if self._written and stream == _EACH_THREADS_STREAM else stream
        copy = self.pinned or self.copies.get(key)
        if copy is None:
            if len(self.copies) >= _MAX_STREAMS:
                self.copies = {}
            with cupy_stream(stream):
                copy = self.copies[key] = load_cupy().asarray(self._words).data
        return copy

    def pin(self, stream: int) -> None:
        copy = self.on(stream)
        cupy_stream(stream).synchronize()
        self.pinned = copy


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

    @cached_property
    def _launch(self) -> Callable[[int, int, int, bytes], int]:
        riders = b"" if self._rows else self._words.tobytes()
        return _native.GpuKernel(_launcher(), _kernel(*self._source).kernel.ptr, self._blocks, riders).launch

    def pin(self, addresses: Addresses, stream: int) -> None:
        if rows := addresses.tables.setdefault(self, Resident(self._words)) if self.written else self._rows:
            rows.pin(stream)
        self._launch  # noqa: B018 - compiles

    def repeat(self, current: Callable[[], int | None], packed: bytes) -> bool:
        """The quickest launch, for few addresses, on a stream that has had one before. False if `run` must do it."""
        stream, resident = current(), self._rows
        if stream is None:
            return False
        if resident is None:
            return not self._launch(stream, 0, 0, packed)
        rows = resident.pinned or resident.copies.get(stream)
        return rows is not None and not self._launch(stream, rows.ptr, 0, packed)

    def run(self, addresses: Addresses, stream: int) -> bool:
        """Always true, as an exchange that all ranks agree on is."""
        resident = addresses.tables.get(self, self._rows)
        rows, many = resident and resident.on(stream), addresses.many and addresses.many.on(stream)
        arguments = stream, rows.ptr if rows else 0, many.ptr if many else 0, addresses.packed
        status = self._launch(*arguments)
        if status == _NO_CONTEXT:  # a new thread has a current device, but no context until it chooses one
            runtime = load_cupy().cuda.runtime
            runtime.setDevice(runtime.getDevice())
            status = self._launch(*arguments)
        if status:
            raise load_cupy().cuda.driver.CUDADriverError(status)
        return True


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


def fold_table(
    target: int, sources: Sequence[int], count: int, op: int, reads: int, writes: int, divisor: int
) -> Table:
    """All addresses are in staging memory, where whole vectors may be read and written past the last element."""
    words = [target, count, op, writes, divisor, len(sources), *sources]
    blocks = -(-count * element_size(reads) // (16 * _THREADS))
    return Table("fold", element_number(reads), words, blocks)
