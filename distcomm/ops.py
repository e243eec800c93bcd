"""The local kernels. Each is one pass over memory, on the CPU or the GPU."""

from collections.abc import Sequence
from typing import Any

from distcomm.local import run_local
from distcomm.tensors.ragged import Ragged


def concat_by_numel(tensors: Any, *, out: Any = None) -> Any:
    """All elements of the tensors in order, 1-D. `out` may have any shape with that many elements."""
    return run_local((("concat_by_numel",),), tensors, out)


def split_by_numel(x: Any, shapes: Sequence[Sequence[int] | int] | None = None, *, out: Any = None) -> Any:
    """The inverse of `concat_by_numel`: a list of tensors with `shapes`, or the tensors of `out`."""
    return run_local((("split_by_numel", shapes),), x, out)


def concat(tensors: Sequence[Any], axis: int | None = 0, *, out: Any = None) -> Any:
    """As `np.concatenate`. Batches of `Ragged` are joined as arrays of sequences."""
    return run_local((("concat", axis),), tensors, out)


def stack(tensors: Sequence[Any], axis: int = 0, *, out: Any = None) -> Any:
    """As `np.stack`."""
    return run_local((("stack", axis),), tensors, out)


def unstack(x: Any, axis: int = 0, *, out: Any = None) -> Any:
    """A list of dense copies of the slices along `axis`."""
    return run_local((("unstack", axis),), x, out)


def split(x: Any, num_or_sections: int | Sequence[int], axis: int | None = 0, *, out: Any = None) -> Any:
    """A list of dense copies: that many equal parts, or parts of those sizes, of which one may be -1 for the rest."""
    return run_local((("split", num_or_sections, axis),), x, out)


def tile(x: Any, repeats: int | Sequence[int], *, out: Any = None) -> Any:
    """As `np.tile`."""
    return run_local((("tile", repeats),), x, out)


def repeat(x: Any, count: int, axis: int | None, *, out: Any = None) -> Any:
    """As `np.repeat` with one count."""
    return run_local((("repeat", count, axis),), x, out)


def tile_grad(grad: Any, shape: Sequence[int], repeats: int | Sequence[int], *, out: Any = None) -> Any:
    """The sum over the copies that `tile` made of a tensor of `shape`."""
    return run_local((("tile_grad", shape, repeats),), grad, out)


def sequence_concat(batches: Sequence[Ragged], *, out: Ragged | None = None) -> Ragged:
    """A batch whose sequence `i` joins sequence `i` of every batch."""
    result: Ragged = run_local((("sequence_concat",),), batches, out)
    return result


def sequence_split(x: Ragged, like: Sequence[Ragged], *, out: Sequence[Ragged] | None = None) -> list[Ragged]:
    """The inverse of `sequence_concat`: batches with the offsets of those in `like`."""
    result: list[Ragged] = run_local((("sequence_split", like),), x, out)
    return result
