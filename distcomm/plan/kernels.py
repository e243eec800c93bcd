"""The recipes of the local kernels. Each checks its arguments, and gives one step. Its adjoint follows it."""

from collections.abc import Callable
from math import prod
from typing import Any

from distcomm.plan import arguments as check
from distcomm.plan.adjoints import Adjoint, Kernel, adjoint_of, length, part_lengths, with_length
from distcomm.plan.folds import fold
from distcomm.plan.steps import (
    Copy,
    Cut,
    Deinterleave,
    Flatten,
    Interleave,
    Join,
    Local,
    Pad,
    Repeat,
    Split,
    SumCopies,
    Unflatten,
    Unstack,
)
from distcomm.tensors.ragged import Ragged, trusted_ragged
from distcomm.tensors.view import View

MAX_PARTS = 1 << 22

KERNELS: dict[str, Callable[..., Local]] = {}


def _kernel(recipe: Callable[..., Local]) -> Callable[..., Local]:
    KERNELS[recipe.__name__] = recipe
    return recipe


@_kernel
def copy() -> Local:
    return Copy()


@adjoint_of(copy)
def _(call: Kernel, grads: list[Any]) -> Adjoint:
    return Adjoint(("copy",), grads)


@_kernel
def concat(axis: Any) -> Local:
    return Join(check.optional_integer("axis", axis))


@_kernel
def concat_by_numel() -> Local:
    return Join(axis=None, any_tree=True)


@adjoint_of(concat, concat_by_numel)
def _(call: Kernel, grads: list[Any], axis: int | None = None) -> Adjoint:
    return Adjoint(("split", [length(view.shape, axis) for view in call.inputs], axis), grads[0])


@_kernel
def split_by_numel(shapes: Any) -> Local:
    if shapes is None:
        return Unflatten(None)
    if not isinstance(shapes, tuple):
        raise TypeError(f"shapes must be a list of shapes, not {shapes!r}")
    return Unflatten([check.integers("a shape", shape) for shape in shapes])


@adjoint_of(split_by_numel)
def _(call: Kernel, grads: list[Any], shapes: Any) -> Adjoint:
    return Adjoint(("concat_by_numel",), grads)


@_kernel
def stack(axis: Any) -> Local:
    return Join(check.integer("axis", axis), stack=True)


@adjoint_of(stack)
def _(call: Kernel, grads: list[Any], axis: int) -> Adjoint:
    return Adjoint(("unstack", axis), grads[0])


@_kernel
def unstack(axis: Any) -> Local:
    return Unstack(check.integer("axis", axis), MAX_PARTS)


@adjoint_of(unstack)
def _(call: Kernel, grads: list[Any], axis: int) -> Adjoint:
    return Adjoint(("stack", axis), grads)


@_kernel
def split(num_or_sections: Any, axis: Any) -> Local:
    sizes = None
    if isinstance(num_or_sections, tuple):
        sizes = check.integers("num_or_sections", num_or_sections, least=-1)
        if sizes.count(-1) > 1:
            raise ValueError(f"num_or_sections is {list(sizes)}, but only one size may be -1")
    parts = check.integer("num_or_sections", num_or_sections) if sizes is None else len(sizes)
    if parts < 1:
        raise ValueError(f"num_or_sections is {parts if sizes is None else []}, but there must be at least one part")
    if parts > MAX_PARTS:
        raise ValueError(f"the result would be {parts} tensors; the limit is {MAX_PARTS}")
    return Split(Cut(check.optional_integer("axis", axis), parts, sizes, equal=True))


@adjoint_of(split)
def _(call: Kernel, grads: list[Any], num_or_sections: Any, axis: int | None) -> Adjoint:
    return Adjoint(("concat", axis), grads)


@_kernel
def shard(rank: int, size: int, axis: Any, sizes: Any, dtype: Any) -> Local:
    cut = Cut(check.optional_integer("axis", axis), size, check.rank_sizes(sizes, size))
    return Split(cut, only=rank, dtype=check.float_dtype(dtype))


@adjoint_of(shard)
def _(call: Kernel, grads: list[Any], rank: int, size: int, axis: int | None, sizes: Any, dtype: Any) -> Adjoint:
    lengths, zero = part_lengths(call.inputs[0], size, axis, check.rank_sizes(sizes, size)), grads[0].new_zeros(())
    before, after = (
        zero.expand(with_length(call.inputs[0].shape, axis, sum(others)))
        for others in (lengths[:rank], lengths[rank + 1 :])
    )
    return Adjoint(("concat", axis), [before, grads[0], after])


@_kernel
def tile(repeats: Any) -> Local:
    counts = check.integers("repeats", repeats)
    return Copy(
        [Pad(len(counts)), *(Repeat(axis, count, whole=True) for axis, count in enumerate(counts, -len(counts)))]
    )


@adjoint_of(tile)
def _(call: Kernel, grads: list[Any], repeats: Any) -> Adjoint:
    return Adjoint(("tile_grad", call.inputs[0].shape, repeats), grads[0])


@_kernel
def repeat(count: Any, axis: Any) -> Local:
    (count,) = check.integers("count", check.integer("count", count))
    if axis is None:
        return Copy([Flatten(), Repeat(0, count, whole=False)])
    # As in NumPy, a 0-d tensor counts as 1-D here.
    return Copy([Pad(1), Repeat(check.integer("axis", axis), count, whole=False)])


@adjoint_of(repeat)
def _(call: Kernel, grads: list[Any], count: int, axis: int | None) -> Adjoint:
    shape = call.inputs[0].shape or (1,)
    end = len(shape) if axis is None else axis % len(shape) + 1
    rows, columns = prod(shape[:end]), prod(shape[end:])
    return Adjoint(("tile_grad", (rows, columns), (1, count)), grads[0].reshape(rows, count * columns))


@_kernel
def tile_grad(shape: Any, repeats: Any) -> Local:
    given, counts = check.integers("shape", shape), check.integers("repeats", repeats)
    padded, counts = (1,) * (len(counts) - len(given)) + given, (1,) * (len(given) - len(counts)) + counts
    step = SumCopies(padded, counts, len(padded) - len(given), 0, 1, 1, fold("sum", 1).dtypes)
    repeated = [axis for axis, count in enumerate(counts) if count != 1]
    if not repeated or not 0 < prod(padded) * prod(counts) < 1 << 63:
        return step
    # A line is the copies that lie end to end in a dense `grad`. The order of addition must not depend on layout.
    start = last = repeated[-1]
    while start and padded[start - 1] == 1:
        start -= 1
    subtotals = _subtotals(prod(counts[:start]), prod(counts[start:]), prod(padded[last:]))
    start = 0 if subtotals == 1 else start
    parts = _parts(prod(padded) * subtotals, prod(counts[:start]), prod(counts[start:]) // subtotals)
    return step._replace(line_start=start, subtotals=subtotals, parts=parts)


@adjoint_of(tile_grad)
def _(call: Kernel, grads: list[Any], shape: Any, repeats: Any) -> Adjoint:
    return Adjoint(("tile", repeats), grads[0])


def _subtotals(lines: int, copies: int, row: int) -> int:
    """The number of accumulators. It fixes the order of addition, so the CPU and the GPU must agree on it.

    Short rows get enough of them to fill a vector together, or several vectors if the chain of additions is long.
    """
    subtotals = -(-(32 if copies >= 512 else 8) // row)
    if copies >= 3 * subtotals or subtotals == 1:
        return subtotals
    return copies if lines >= 16 else 1


def _parts(chains: int, lines: int, turns: int) -> int:
    """A few long chains of additions are cut into enough parts to keep a GPU busy."""
    if lines * turns <= 512:
        return 1
    parts = max(1, min(512, (1 << 14) // chains, -(-lines * turns // 256)))
    return parts if parts <= lines else parts // lines * lines


@_kernel
def sequence_concat() -> Local:
    return Interleave()


@adjoint_of(sequence_concat)
def _(call: Kernel, grads: list[Any]) -> Adjoint:
    like = [_batch(None, view) for view in call.inputs]
    return Adjoint(("sequence_split", like), _batch(grads[0], call.results[0]))


@_kernel
def sequence_split(like: Any) -> Local:
    if not isinstance(like, tuple):
        raise TypeError(f"like must be a list of Ragged, not {type(like).__name__}")
    if not like:
        raise ValueError("like is empty, but there must be at least one batch")
    for at, batch in enumerate(like):
        if not isinstance(batch, Ragged):
            raise TypeError(f"like[{at}] must be a Ragged, not {type(batch).__name__}")
        if len(batch) != len(like[0]):
            counts = f"{len(batch)} sequences, but batch 0 has {len(like[0])}"
            raise ValueError(f"batch {at} has {counts}; the counts must match")
    offsets = [batch.offsets for batch in like]
    return Deinterleave(offsets, sum(offsets[1:], offsets[0]))


@adjoint_of(sequence_split)
def _(call: Kernel, grads: list[Any], like: Any) -> Adjoint:
    return Adjoint(("sequence_concat",), list(map(_batch, grads, call.results)))


def _batch(values: Any, like: View) -> Ragged:
    assert like.offsets is not None
    return trusted_ragged(values, like.offsets)
