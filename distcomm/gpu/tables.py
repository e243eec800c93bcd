"""Tables on GPU memory: one launch each, with no wait on the host."""

import re
import threading
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

import distcomm._native as _native
from distcomm.dtypes import element_number, element_size
from distcomm.gpu.streams import FOR_UPLOADS, cupy_stream, current_stream, side_stream, using
from distcomm.gpu.sums import Sum, lay_out
from distcomm.tensors import driver
from distcomm.tensors.gpu_memory import keep
from distcomm.tensors.libraries import load_cupy

ABSOLUTE = -1  # a slot whose offsets are addresses
_MAX_STREAMS = 16
_EACH_THREADS_STREAM = 2  # a handle that means another stream on every thread
_SHORT_UPLOAD = 64 << 10  # CUDA promises not to wait in a copy of up to so many bytes from ordinary memory.

_Launch = Callable[[int, int, int, bytes], int]


@cache
def _kernel(name: str, variant: int) -> Any:
    """CuPy compiles it once for each device, and keeps the result on disk."""
    folder = files("distcomm.gpu") / "kernels"
    # Headers are pasted in, since CuPy's cache would not notice a change to an included file.
    source = re.sub(
        r'#include "(.*)"', lambda line: (folder / line[1]).read_text(), (folder / f"{name}.cu").read_text()
    )
    return load_cupy().RawKernel(source, f"distcomm_{name}", options=("--std=c++17", f"-DVARIANT={variant}"))


def _upload(words: bytes, stream: int) -> Any:
    """Gives CuPy's pointer to a copy. Its pool frees that in the order of the stream."""
    if stream != current_stream():
        with using(stream):
            return _upload(words, stream)
    if len(words) > _SHORT_UPLOAD:
        return load_cupy().asarray(np.frombuffer(words, np.uint8)).data  # CuPy sends it through pinned memory.
    copy = load_cupy().cuda.alloc(len(words))
    driver.call("cuMemcpyHtoDAsync_v2", copy.ptr, words, len(words), stream)
    return copy


class Resident:
    """Numbers that kernels read from GPU memory.

    Each stream gets a copy of its own, unless they are pinned, for a bound step or a CUDA graph.
    """

    __slots__ = ("__weakref__", "_pinned", "_words", "_written", "copies")

    def __init__(self, words: bytes, written: bool = False) -> None:
        self._words, self._written = words, written
        self.copies: dict[object, Any] = {}
        self._pinned: Any = None

    def on(self, stream: int) -> Any:
        """CuPy's pointer to them, which must be held until the launch."""
        key = (stream, threading.get_ident()) if self._written and stream == _EACH_THREADS_STREAM else stream
        copy = self.copies.get(key)
        if copy is None:
            if len(self.copies) >= _MAX_STREAMS:
                self.copies = {}
            copy = self.copies[key] = self._pinned or _upload(self._words, stream)
            if self._pinned:
                keep(copy, after=self, device=copy.device_id, stream=cupy_stream(stream))
        return copy

    def pin(self) -> None:
        """A graph keeps the address that it was captured with, so from now on all streams use one copy that lasts."""
        if not self._pinned:
            stream = side_stream(load_cupy().cuda.runtime.getDevice(), FOR_UPLOADS)
            copy = _upload(self._words, stream.ptr)
            stream.synchronize()
            self._pinned, self.copies = copy, {}


class Addresses:
    """Where a call's tensors lie. A few travel with each launch; many must be resident."""

    __slots__ = ("many", "packed", "tables")

    def __init__(self, packed: bytes) -> None:
        self.packed = packed
        self.many = Resident(packed) if len(packed) > 8 * _native.FEW_ADDRESSES else None
        self.tables: dict[Table, Resident] = {}  # A bound step or a graph has its own copies of those that are written.


class Table:
    """It belongs to the GPU that is current when it is made. If launches write its words, no streams may share them."""

    __slots__ = ("_launch", "_rows", "_words", "written")

    def __init__(self, name: str, variant: int, words: bytes, blocks: int, written: bool = False) -> None:
        self._words, self.written = words, written
        self._rows = None if variant & _native.RIDING else Resident(words, written)
        # Loading a kernel can wait for all that the GPU has queued, so it is done before a call queues anything.
        kernel, riders = _kernel(name, variant).kernel.ptr, b"" if self._rows else words
        self._launch: _Launch = _native.GpuKernel(driver.address_of("cuLaunchKernel"), kernel, blocks, riders).launch

    def pin(self, addresses: Addresses) -> None:
        if rows := addresses.tables.setdefault(self, Resident(self._words)) if self.written else self._rows:
            rows.pin()

    def repeat(self, current: Callable[[], int | None], packed: bytes) -> bool:
        """The quickest launch, for few addresses, on a stream that has had one before. False if `run` must do it."""
        stream, resident = current(), self._rows
        if stream is None:
            return False
        if resident is None:
            return not self._launch(stream, 0, 0, packed)
        rows = resident.copies.get(stream)
        return rows is not None and not self._launch(stream, rows.ptr, 0, packed)

    def run(self, addresses: Addresses, stream: int) -> None:
        resident = addresses.tables.get(self, self._rows)
        rows, many = resident and resident.on(stream), addresses.many and addresses.many.on(stream)
        arguments = stream, rows.ptr if rows else 0, many.ptr if many else 0, addresses.packed
        if status := self._launch(*arguments):
            driver.recover(status, self._launch, *arguments)


def _table(name: str, variant: int, words: list[int], blocks: int, last_slot: int) -> Table:
    """The table rides with the launch if that has room for it."""
    if _native.gpu_can_ride(len(words), last_slot):
        variant |= _native.RIDING
    return Table(name, variant, array("q", words).tobytes(), blocks)


def copy_table(passes: Sequence[_native.Pass], moves: Sequence[tuple[int, int, int]] = ()) -> Table | None:
    """Each of `moves` is a source address, a target address and a number of bytes. None if there is nothing to copy."""
    table = _native.gpu_copy_table(passes, moves)
    return table and Table("copy", *table)


def sum_table(total: Sum) -> Table:
    variant, words, blocks, scratch = lay_out(total)
    if scratch:
        return Table("sum", variant, array("q", words).tobytes() + bytes(8 * scratch), blocks, written=True)
    return _table("sum", variant, words, blocks, max(total.src, total.dst))


def table_of(stage: _native.Pass) -> Table | None:
    """None if the GPU has no share in the pass."""
    total = stage.gpu_sum()
    return sum_table(Sum(*total)) if total else copy_table([stage])


def fold_table(
    target: int, sources: Sequence[int], count: int, op: int, reads: int, writes: int, divisor: int
) -> Table:
    """All addresses are in staging memory, where whole vectors may be read and written past the last element."""
    words = [target, count, op, writes, divisor, len(sources), *sources]
    blocks = -(-count * element_size(reads) // (16 * _native.GPU_THREADS))
    return _table("fold", element_number(reads), words, blocks, ABSOLUTE)
