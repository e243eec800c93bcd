"""Lays a sum out as gpu/kernels/sum.cu reads it, choosing how threads share the work."""

from collections.abc import Iterable
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

import distcomm._native as _native
from distcomm.dtypes import element_number, element_size

_THREADS = _native.GPU_THREADS
_IN_TEAMS, _SHORT_CHAINS, _EVEN_STEPS = 256, 512, 1024  # these and the next are as in gpu/kernels/sum.cu
_TEAM_LOADS, _ALONE_ELEMENTS, _FETCHED_WORDS = 16, 8, 64
_ENOUGH_BLOCKS, _ENOUGH_THREADS = 512, 1 << 17  # to keep a large GPU's memory busy
_SECTOR = 32  # bytes that memory gives at once


Dim = tuple[int, int, int]  # an extent, and the source's and the destination's strides in bytes


class Sum(NamedTuple):
    """As in native/copy/sum_table.h."""

    src: int  # a slot
    src_offset: int
    dst: int
    dst_offset: int
    element: int
    dims: tuple[Dim, ...]
    lines: tuple[Dim, ...]
    line: tuple[Dim, ...]
    partial: int
    subtotals: int
    parts: int


class Layout(NamedTuple):
    variant: int
    words: list[int]
    blocks: int
    scratch: int = 0  # words after those, which must start as zeros


def lay_out(total: Sum) -> Layout:
    line = total.line
    count, copies = (prod(dim[0] for dim in dims) for dims in (total.dims, line))
    head, number = [total.src, total.src_offset, total.dst, total.dst_offset, count], element_number(total.element)
    plenty = copies <= _TEAM_LOADS or count >= _ENOUGH_THREADS
    if not (total.subtotals == 1 and copies and plenty and _native.gpu_is_walk(total.dims)):
        return _in_teams(total, count, head, number)
    width = _THREADS * min(_ALONE_ELEMENTS, -(-count // (_ENOUGH_BLOCKS * _THREADS)))
    distances = map(sum, product(*([at * src for at in range(extent)] for extent, src, _ in line)))
    fields = [width, _native.gpu_grain(total.dims + line), copies, *_native.gpu_walk(total.dims), *distances]
    return Layout(number, head + fields, -(-count // width))


def _in_teams(total: Sum, count: int, head: list[int], number: int) -> Layout:
    subtotals, parts, copies = total.subtotals, total.parts, total.lines + total.line
    lines, length = (prod(dim[0] for dim in dims) for dims in (total.lines, total.line))
    (turns, left), stride = divmod(length, subtotals), total.line[-1][1]
    terms = -(-lines * turns // parts)  # in a chain
    members = -(-terms // _TEAM_LOADS) or 1  # more would have little to load
    neighbours = _SECTOR // element_size(total.element) if subtotals == 1 else 1
    wanted = max(neighbours, _THREADS // (subtotals * members), count * parts // _ENOUGH_BLOCKS)
    width = min(count, _THREADS // subtotals, 1 << wanted.bit_length() - 1)
    walks = (subtotals == 1 or len(total.line) == 1) and _native.gpu_is_walk(copies) and _native.gpu_is_walk(total.dims)
    dealt = _merged((*total.lines, *total.line[:-1], (total.line[-1][0] // subtotals, stride * subtotals, 0)))
    lists = [_native.gpu_listed(total.dims), _native.gpu_listed(copies)]
    lists += [_native.gpu_walk(dims) if walks else [] for dims in (total.dims, dealt, total.lines)]
    fields = [width, subtotals, left, turns, parts, stride, _native.gpu_grain(total.dims + copies) if walks else 0]
    words = _with_lists(head + fields, [*lists, _part_list(lines, turns, parts), []])
    short = terms <= _THREADS // (width * subtotals) * _TEAM_LOADS // 2
    even = len(dealt) <= 1 and len(total.lines) <= 1
    variant, groups = number + _IN_TEAMS + short * _SHORT_CHAINS + even * _EVEN_STEPS, -(-count // width)
    if parts == 1:
        return Layout(variant, words + [0] * _FETCHED_WORDS, min(groups, 2 * _ENOUGH_BLOCKS))
    scratch = (parts * count + 3) * element_size(total.partial) + 4 * groups
    return Layout(variant, words, groups * parts, scratch // 8 + _FETCHED_WORDS)


def _merged(dims: Iterable[Dim]) -> list[Dim]:
    """The same walk in the same order, over as few axes as possible."""
    merged: list[Dim] = []
    for extent, src, dst in dims:
        if merged and merged[-1][1] == src * extent and merged[-1][2] == dst * extent:
            merged[-1] = (merged[-1][0] * extent, src, dst)
        elif extent != 1:
            merged.append((extent, src, dst))
    return merged


def _part_list(lines: int, turns: int, parts: int) -> list[int]:
    across = min(parts, lines)
    along = parts // across
    words: list[int] = []
    for first, end in pairwise(band * lines // across for band in range(across + 1)):
        starts = [first * turns + cut * turns // along for cut in range(along)]
        for begin, later in pairwise(starts):
            words += begin, later, 0, 0
        words += starts[-1], end * turns, first, end
    return words


def _with_lists(fields: list[int], lists: list[list[int]]) -> list[int]:
    """The fields, where each list starts, and the lists. Each starts on a vector."""
    words = fields + [0] * len(lists)
    for at, each in enumerate(lists, len(fields)):
        words += [0] * (len(words) % 2)
        words[at] = len(words)
        words += each
    return words
