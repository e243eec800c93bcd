"""What every kernel and collective must return, in plain NumPy. The names and arguments are distcomm's."""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np

from support.data import BFLOAT16, COMPLEX, FLOATS, Batch, tree_map


def cast(x, dtype):
    """Real floats become `dtype`, rounded once; other tensors pass unchanged."""
    if isinstance(x, Batch):
        return Batch(cast(x.values, dtype), x.lengths)
    if dtype is None or x.dtype not in FLOATS:
        return x
    with np.errstate(all="ignore"):
        if x.dtype == np.float64 and np.dtype(dtype) == BFLOAT16:
            # ml_dtypes may go through float32 and so round twice. Rounding to odd makes the first step harmless.
            near = x.astype(np.float32)
            x = np.asarray((near.view(np.uint32) - (abs(near) > abs(x))) | (near != x)).view(np.float32)
        return (x.astype(np.float32) if x.dtype.itemsize == 2 else x).astype(dtype)


def _complex(real, imag, dtype):
    result = np.empty(np.shape(real), dtype)
    result.real, result.imag = real, imag
    return result


def _combine(op, a, b):
    if op in ("sum", "mean"):
        return np.add(a, b)
    if op == "prod" and a.dtype in COMPLEX:  # Spelt out, since NumPy's own product may use fused multiply-adds.
        return _complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real, a.dtype)
    if op == "prod":
        return np.multiply(a, b)
    extreme = np.minimum(a, b) if op == "min" else np.maximum(a, b)
    if a.dtype in FLOATS:  # NumPy leaves the order of -0 and +0 open.
        return np.where(a == b, np.where(np.signbit(a) == (op == "min"), a, b), extreme)
    return extreme


def fold(op, tensors, dtype=None, hosts=None):
    """Left to right; with `hosts` (one label per tensor), within each host and then over hosts."""
    own = tensors[0].dtype
    by_host = {}
    for tensor, host in zip(tensors, hosts or itertools.repeat(0), strict=False):
        by_host.setdefault(host, []).append(cast(tensor, np.float32) if own.itemsize == 2 else tensor)
    combine = functools.partial(_combine, op)
    with np.errstate(all="ignore"):
        total = functools.reduce(combine, [functools.reduce(combine, parts) for parts in by_host.values()])
        if op == "mean" and own in COMPLEX:
            total = _complex(total.real / len(tensors), total.imag / len(tensors), own)
        elif op == "mean":
            total = total / len(tensors)
    return cast(np.asarray(total), own if dtype is None else dtype)


def cut(x, parts, axis=0, sizes=None):
    if isinstance(x, Batch):
        pieces = cut(np.arange(len(x.lengths)), parts, 0, sizes)
        return [Batch.of([x.sequences[i] for i in piece], x) for piece in pieces]
    if axis is None:
        x, axis = x.reshape(-1), 0
    return np.array_split(x, parts if sizes is None else np.cumsum(sizes)[:-1], axis)


def concat(tensors, axis=0):
    if isinstance(tensors[0], Batch):
        return Batch.of([rows for batch in tensors for rows in batch.sequences], tensors[0])
    return np.concatenate(tensors, axis)


def concat_by_numel(tensors):
    return concat(tensors, None)


def split_by_numel(x, shapes):
    pieces = cut(x, len(shapes), None, [np.prod(shape, dtype=int) for shape in shapes])
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)] if shapes else []


def stack(tensors, axis=0):
    return np.stack(tensors, axis)


def unstack(x, axis=0):
    return tree_map(lambda t: [np.moveaxis(t, axis, 0)[i, ...] for i in range(t.shape[axis])], x)


def split(x, num_or_sections, axis=0):
    def pieces(t):
        if isinstance(num_or_sections, int):
            return cut(t, num_or_sections, axis)
        length = len(t.lengths) if isinstance(t, Batch) else np.size(t, axis)
        rest = length - sum(size for size in num_or_sections if size != -1)
        return cut(t, None, axis, [rest if size == -1 else size for size in num_or_sections])

    return tree_map(pieces, x)


def tile(x, repeats):
    return tree_map(lambda t: np.tile(t, repeats), x)


def repeat(x, count, axis):
    return tree_map(lambda t: np.repeat(t, count, axis), x)


def tile_grad(grad, shape, repeats):
    """Adds the copies in row-major order. Very many are cut into parts, and short ones are dealt out to subtotals."""
    ndim = max(len(shape), len(repeats))
    block, counts = ((1,) * (ndim - len(sizes)) + tuple(sizes) for sizes in (shape, repeats))
    if not grad.size:
        return np.zeros(shape, grad.dtype)
    last = max((axis for axis, count in enumerate(counts) if count > 1), default=0)
    start = max((axis + 1 for axis in range(last) if block[axis] > 1), default=0)
    along, row = math.prod(counts[start:]), math.prod(block[last:])
    subtotals = math.ceil((32 if along >= 512 else 8) / row)
    if subtotals > 1 and along < 3 * subtotals:
        subtotals = along if math.prod(counts[:start]) >= 16 else 1
    if subtotals == 1:
        along = math.prod(counts)
    copies = grad.reshape([n for pair in zip(counts, block, strict=True) for n in pair])
    copies = copies.transpose(*range(0, 2 * ndim, 2), *range(1, 2 * ndim, 2))
    lines = copies.astype(np.float32 if grad.dtype in (np.float16, BFLOAT16) else grad.dtype)
    lines = lines.reshape(-1, along, math.prod(block))
    sums = []
    for part in _parts_of_sum(lines, subtotals):
        dealt, left_over = np.split(part, [part.shape[1] - part.shape[1] % subtotals], axis=1)
        turns = dealt.reshape(-1, subtotals, part.shape[2])
        sums.append(fold("sum", [*fold("sum", list(turns)), *fold("sum", list(left_over))]))
    return fold("sum", sums).astype(grad.dtype).reshape(shape)


def _parts_of_sum(lines, subtotals):
    count, turns = len(lines), lines.shape[1] // subtotals
    most = min(512, 2**14 // (subtotals * lines.shape[2]), math.ceil(count * turns / 256))
    if count * turns <= 512 or most < 2:
        return [lines]
    if most <= count:
        return np.split(lines, [at * count // most for at in range(1, most)])
    cuts = [at * turns // (most // count) * subtotals for at in range(1, most // count)]
    return [part for line in lines for part in np.split(line[None], cuts, axis=1)]


def sequence_concat(batches):
    sequences = zip(*(batch.sequences for batch in batches), strict=True)
    return Batch.of([np.concatenate(parts) for parts in sequences], batches[0])


def sequence_split(x, like):
    lengths = zip(*(batch.lengths for batch in like), strict=True)
    parts = [cut(rows, None, 0, sizes) for rows, sizes in zip(x.sequences, lengths, strict=True)]
    return [Batch.of([pieces[i] for pieces in parts], x) for i in range(len(like))]


@dataclass
class Rank:
    """The collectives' results on one rank. Each method takes `xs`, the list of what every rank passes."""

    rank: int
    size: int
    hosts: list | None = None

    def shard(self, xs, axis=0, dtype=None, sizes=None):
        return self._piece(tree_map(lambda t: cast(t, dtype), xs[self.rank]), axis, sizes)

    def all_reduce(self, xs, op="sum", dtype=None):
        return tree_map(lambda *ts: fold(op, ts, dtype, self.hosts), *xs)

    def reduce(self, xs, op="sum", root=0, dtype=None):
        return self.all_reduce(xs, op, dtype) if self.rank == root else None

    def reduce_scatter(self, xs, op="sum", axis=0, dtype=None, sizes=None):
        return self._piece(self.all_reduce(xs, op, dtype), axis, sizes)

    def all_gather(self, xs, axis=0, stack=False, dtype=None):
        join = np.stack if stack else concat
        return tree_map(lambda *ts: join([cast(t, dtype) for t in ts if t is not None], axis), *xs)

    def gather(self, xs, root=0, **options):
        return self.all_gather(xs, **options) if self.rank == root else None

    def all_to_all(self, xs, split_axis=0, concat_axis=0, sizes_by_rank=None):
        sizes = sizes_by_rank or [None] * self.size
        return self.all_gather([self._piece(x, split_axis, n) for x, n in zip(xs, sizes, strict=True)], concat_axis)

    def broadcast(self, xs, root=0):
        return xs[root]

    def scatter(self, xs, root=0, axis=0, sizes=None):
        return self._piece(xs[root], axis, sizes)

    def all_gather_list(self, xs):
        return list(xs)

    def all_to_all_list(self, xs):
        return [pieces[self.rank] for pieces in xs]

    def reduce_scatter_list(self, xs, op="sum", dtype=None):
        return self.all_reduce(self.all_to_all_list(xs), op, dtype)

    def _piece(self, x, axis, sizes):
        return tree_map(lambda t: cut(t, self.size, axis, sizes)[self.rank], x)
