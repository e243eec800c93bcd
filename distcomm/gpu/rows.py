"""Lays runs out as the rows that gpu/kernels/copy.cu reads, choosing the way of copying for each."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import gcd, prod
from typing import Any

import numpy as np

import distcomm._native as _native
from distcomm.gpu.runs import DST, SRC, Dim, Run, in_order, merge
from distcomm.gpu.walks import VECTOR, flat_dims, grain_of, is_walk, walk

_DENSE, _STRIDED, _PIECES, _CAST, _WEAVE, _UNWEAVE = range(6)
_BLOCK_BYTES = 16 << 10
_ENOUGH_BLOCKS = 640  # which a large GPU runs at once; a smaller table gets shorter blocks
_THREADS = _native.GPU_THREADS
_FANNED_BLOCK_BYTES = 4 << 10  # read by a block that writes it many times
_CAST_BLOCK = 4096  # elements
_MAX_FAN, _MIN_FANNED_STRIDE = 128, 512
_LEAST_FANNED_WALK = 8 << 20  # bytes; a shorter one has too few blocks to spread evenly over a large GPU
_PADDING = 32  # words that a block fetches from the start of its row
_MAX_STRANDS, _MARKED_ROWS = 64, 1024
_WORDS = (1, 2, 4, 8)


def _rows_of(run: Run) -> tuple[int, list[Dim]]:
    """The bytes that lie densely on both sides, and the axes outside them."""
    size, dims = run.size(SRC), list(run.dims)
    if len(dims) > (run.pieces is not None) and dims[-1][1:] == (size, size):
        return size * dims.pop()[0], dims
    return size, dims


def _fan_out(row: int, dims: list[Dim]) -> tuple[list[int], list[Dim]]:
    """The distances in the destination for all of which the source is read once, and the axes that are left to walk."""
    fan, total = [0], row * prod(dim[0] for dim in dims)
    outer: list[Dim] = []
    again: list[Dim] = []
    for dim in reversed(dims):
        if dim[SRC] or abs(dim[DST]) < _MIN_FANNED_STRIDE:
            outer.insert(0, dim)
        elif len(fan) * dim[0] <= _MAX_FAN and total // dim[0] >= _LEAST_FANNED_WALK:
            fan, total = [start + at * dim[DST] for at in range(dim[0]) for start in fan], total // dim[0]
        else:
            again.insert(0, dim)
    if len(fan) == 1:
        return fan, dims
    # Blocks that read the same source follow each other, or the writes between them would evict it from the cache.
    inner: list[Dim] = []
    while outer and row * prod(dim[0] for dim in inner) < _FANNED_BLOCK_BYTES:
        inner.insert(0, outer.pop())
    return fan, outer + again + inner


def _halves(run: Run) -> Iterator[Run]:
    """Cut across the axis that reaches furthest, at an index that keeps vectors aligned."""
    at = max(range(len(run.dims)), key=lambda at: run.dims[at][0] * max(map(abs, run.dims[at][1:])))
    extent, src, dst = run.dims[at]
    for begin, end in pairwise((0, extent // (2 * VECTOR) * VECTOR or extent // 2, extent)):
        dims = merge((*run.dims[:at], (end - begin, src, dst), *run.dims[at + 1 :]))
        yield run._replace(src_offset=run.src_offset + begin * src, dst_offset=run.dst_offset + begin * dst, dims=dims)


class Rows:
    """The table starts with each block's row and its number there. A row starts with its way and its two addresses."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._words: list[Any] = []  # in stretches
        self._length = 0
        self._starts: list[int] = []
        self._counts: list[int] = []
        self._bands: list[int] = []  # by row; a band's rows are strided, and interleave in one tensor
        self._last: Run | None = None  # the last row's run, if that is strided
        self.blocks = 0
        self.variant = 0  # of the kernel: a byte for each way, with a bit for each word size
        ordered = [run if run.pieces is not None else in_order(run, DST) for run in runs]
        total = sum(run.size(DST) * prod(dim[0] for dim in run.dims) for run in runs)
        self._share = total // _ENOUGH_BLOCKS
        at = 0
        while at < len(ordered):
            at += self._add_band(ordered, at) or self._add_run(ordered[at])

    def table(self) -> Any:
        """The rows of a band take turns, so that the pieces of a cache line are written at about the same time."""
        counts = np.array(self._counts)
        numbers = np.arange(self.blocks) - np.repeat(np.cumsum(counts) - counts, counts)
        order = np.argsort(np.repeat(self._bands, counts) + numbers / np.repeat(counts, counts), kind="stable")
        entries = np.repeat(self._starts, counts) + self.blocks + (numbers << 32)
        return np.concatenate([entries[order], *self._words, [0] * _PADDING], dtype=np.int64)

    def lone_row(self) -> Sequence[int] | None:
        """A table of one row needs no entries."""
        return self._words[0] if len(self._words) == 1 else None

    def _block_bytes(self, unit: int, fan: int = 1) -> int:
        """What a block reads: as many of `unit` for each of its threads."""
        turn = _THREADS * unit
        return min((self._share // fan // turn + 1) * turn, _BLOCK_BYTES if fan == 1 else _FANNED_BLOCK_BYTES)

    def _add(self, way: int, run: Run, blocks: int, *fields: int) -> None:
        self._starts.append(self._length)
        self._counts.append(blocks)
        last, self._last = self._last, run if way in (_STRIDED, _PIECES) else None
        joins = last and self._last and (last.src == run.src or last.dst == run.dst)
        self._bands.append(self._bands[-1] if joins else len(self._bands))
        self._words.append((way, run.src, run.src_offset, run.dst, run.dst_offset, *fields))
        self._length += len(self._words[-1])
        self.blocks += blocks
        self.variant |= (fields[0] if way in (_WEAVE, _UNWEAVE) else 1) << 8 * way

    def _add_run(self, run: Run) -> int:
        row, dims = _rows_of(run)
        if run.src_element != run.dst_element:
            count = prod(dim[0] for dim in run.dims)
            self._add(
                _CAST, run, -(-count // _CAST_BLOCK), count, run.src_element, run.dst_element, *flat_dims(run.dims)
            )
        elif not dims:
            block = self._block_bytes(VECTOR)
            self._add(_DENSE, run, -(-row // block), row, block)
        elif run.pieces is not None:
            self._add_pieces(run, row, dims)
        elif self._add_transpose(run, row, dims):
            pass
        elif is_walk([*dims, (row, 1, 1)]):
            self._add_strided(run, row, dims)
        else:
            for half in _halves(run):
                self._add_run(half)
        return 1

    def _add_strided(self, run: Run, row: int, dims: list[Dim]) -> None:
        fan, dims = _fan_out(row, dims)
        total = row * prod(dim[0] for dim in dims)
        grain = grain_of(dims, row, *fan)
        # Whether each 16 bytes of the walk are one aligned vector of the destination.
        dense, outer = row, list(dims)
        while outer and outer[-1][DST] == dense:
            dense *= outer.pop()[0]
        vectors = gcd(VECTOR, dense, *fan, *(dim[DST] for dim in outer)) == VECTOR
        block = self._block_bytes(VECTOR if vectors else grain, len(fan))
        fields = (total, block, grain, vectors, len(fan) - 1, *walk([*dims, (row, 1, 1)]), *fan[1:])
        self._add(_STRIDED, run, -(-total // block), *fields)

    def _add_pieces(self, run: Run, row: int, dims: list[Dim]) -> None:
        assert run.pieces is not None
        offsets, shifts, side = run.pieces
        row_bytes, grain = row * prod(dim[0] for dim in dims[1:]), grain_of(dims, row)
        total = dims[0][0] * row_bytes
        block = min(self._block_bytes(grain), _MARKED_ROWS * grain)
        blocks = -(-total // block)
        firsts = offsets[1:-1].searchsorted(np.arange(0, (blocks + 1) * block, block) // row_bytes, "right")
        self._add(_PIECES, run, blocks, total, block, grain, row_bytes, row, len(shifts), side == SRC, *flat_dims(dims))
        self._words += [offsets, shifts, firsts]
        self._length += offsets.size + shifts.size + firsts.size

    def _add_transpose(self, run: Run, size: int, dims: list[Dim]) -> bool:
        *outer, across = dims
        along = next((dim for dim in outer if dim[SRC] == size), None)
        if size not in _WORDS or not along or across[DST] != size or not across[SRC]:
            return False
        if along[0] * across[0] < 1024:  # a tile would be mostly empty
            return False
        outer = [dim for dim in outer if dim is not along]
        if across[0] <= along[0]:
            self._add_weave(_WEAVE, run, size, across[0], along[0], along[DST], across[SRC], outer, [])
        else:
            self._add_weave(_UNWEAVE, run, size, along[0], across[0], across[SRC], along[DST], outer, [])
        return True

    def _add_band(self, runs: Sequence[Run], at: int) -> int:
        """Takes consecutive runs that are dense strands, each with one word in every row of a shared tensor."""
        first = runs[at]
        size, dims = _rows_of(first)
        if len(dims) != 1 or size not in _WORDS or first.pieces is not None or first.src_element != first.dst_element:
            return 0
        for way, shared, own in ((_WEAVE, DST, SRC), (_UNWEAVE, SRC, DST)):
            strands: list[int] = []
            for run in (runs[later] for later in range(at, len(runs) if dims[0][own] == size else at)):
                slots = (None, run.src, run.dst)
                same = (
                    run[4:7] == first[4:7]
                    and run.pieces is None
                    and slots[shared] == (None, first.src, first.dst)[shared]
                )
                if not same or run.offset(shared) != first.offset(shared) + len(strands) // 2 * size:
                    break
                strands += (run.src if own == SRC else run.dst, run.offset(own))
            if len(strands) > 2:
                self._add_weave(way, first, size, len(strands) // 2, dims[0][0], dims[0][shared], 0, [], strands)
                return len(strands) // 2
        return 0

    def _add_weave(
        self,
        way: int,
        run: Run,
        size: int,
        count: int,
        length: int,
        pitch: int,
        step: int,
        outer: list[Dim],
        strands: list[int],
    ) -> None:
        """Strands are `step` apart, or else listed by slot and offset."""
        wide = min(count, _MAX_STRANDS)
        long = max(16, self._block_bytes(VECTOR) // (wide * size) // 16 * 16)
        blocks = prod(dim[0] for dim in outer) * -(-count // wide) * -(-length // long)
        self._add(
            way, run, blocks, size, count, length, wide, long, pitch, step, bool(strands), *flat_dims(outer), *strands
        )
