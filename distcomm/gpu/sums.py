"""Lays a sum out as gpu/kernels/sum.cu reads it, choosing how threads share the work."""

from itertools import pairwise, product
from math import prod
from typing import NamedTuple

import distcomm._native as _native
from distcomm.dtypes import element_number, element_size
from distcomm.gpu.runs import SRC, Sum, merge
from distcomm.gpu.walks import flat_dims, grain_of, is_walk, walk

_THREADS = _native.GPU_THREADS
_IN_TEAMS, _SHORT_CHAINS, _EVEN_STEPS = 256, 512, 1024  # these and the next are as in gpu/kernels/sum.cu
_TEAM_LOADS, _ALONE_ELEMENTS, _FETCHED_WORDS = 16, 8, 64
_ENOUGH_BLOCKS, _ENOUGH_THREADS = 512, 1 << 17  # to keep a large GPU's memory busy
_SECTOR = 32  # bytes that memory gives at once


class Layout(NamedTuple):
    variant: int
    words: list[int]
    blocks: int
    scratch: int = 0  # words after those, which must start as zeros


def lay_out(total: Sum) -> Layout:
    run, line = total.run, total.line
    count, copies = (prod(dim[0] for dim in dims) for dims in (run.dims, line))
    head, number = [run.src, run.src_offset, run.dst, run.dst_offset, count], element_number(run.src_element)
    plenty = copies <= _TEAM_LOADS or count >= _ENOUGH_THREADS
    if not (total.subtotals == 1 and copies and plenty and is_walk(run.dims)):
        return _in_teams(total, count, head, number)
    width = _THREADS * min(_ALONE_ELEMENTS, -(-count // (_ENOUGH_BLOCKS * _THREADS)))
    distances = map(sum, product(*([at * src for at in range(extent)] for extent, src, _ in line)))
    fields = [width, grain_of(run.dims + line), copies, *walk(run.dims), *distances]
    return Layout(number, head + fields, -(-count // width))


def _in_teams(total: Sum, count: int, head: list[int], number: int) -> Layout:
    run, subtotals, parts, copies = total.run, total.subtotals, total.parts, total.lines + total.line
    lines, length = (prod(dim[0] for dim in dims) for dims in (total.lines, total.line))
    (turns, left), stride = divmod(length, subtotals), total.line[-1][SRC]
    terms = -(-lines * turns // parts)  # in a chain
    members = -(-terms // _TEAM_LOADS) or 1  # more would have little to load
    neighbours = _SECTOR // run.size(SRC) if subtotals == 1 else 1
    wanted = max(neighbours, _THREADS // (subtotals * members), count * parts // _ENOUGH_BLOCKS)
    width = min(count, _THREADS // subtotals, 1 << wanted.bit_length() - 1)
    walks = (subtotals == 1 or len(total.line) == 1) and is_walk(copies) and is_walk(run.dims)
    dealt = merge((*total.lines, *total.line[:-1], (total.line[-1][0] // subtotals, stride * subtotals, 0)))
    lists = [flat_dims(run.dims), flat_dims(copies)]
    lists += [walk(dims) if walks else [] for dims in (run.dims, dealt, total.lines)]
    fields = [width, subtotals, left, turns, parts, stride, grain_of(run.dims + copies) if walks else 0]
    words = _with_lists(head + fields, [*lists, _part_list(lines, turns, parts), []])
    short = terms <= _THREADS // (width * subtotals) * _TEAM_LOADS // 2
    even = len(dealt) <= 1 and len(total.lines) <= 1
    variant, groups = number + _IN_TEAMS + short * _SHORT_CHAINS + even * _EVEN_STEPS, -(-count // width)
    if parts == 1:
        return Layout(variant, words + [0] * _FETCHED_WORDS, min(groups, 2 * _ENOUGH_BLOCKS))
    scratch = (parts * count + 3) * element_size(total.partial) + 4 * groups
    return Layout(variant, words, groups * parts, scratch // 8 + _FETCHED_WORDS)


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
