"""The local kernels. Each is one pass over memory, on the CPU or the GPU."""

from collections.abc import Sequence
from typing import Any

from distcomm.public import public
from distcomm.runtime.local import run_local
from distcomm.tensors.ragged import Ragged


@public(tensors="a tree of tensors with the same dtype and device")
def concat_by_numel(tensors: Any, *, out: Any = None) -> Any:
    """All elements of the tensors in order, 1-D. `out` may have any shape with that many elements.

    >>> dc.concat_by_numel([np.ones((1, 2)), np.zeros(1)])
    array([1., 1., 0.])
    """
    return run_local((("concat_by_numel",),), tensors, out)


@public(x="one tensor")
def split_by_numel(x: Any, shapes: Sequence[Sequence[int] | int] | None = None, *, out: Any = None) -> Any:
    """The inverse of `concat_by_numel`: a list of tensors with `shapes`, or the tensors of `out`.

    >>> dc.split_by_numel(np.arange(3), [(1, 2), (1,)])
    [array([[0, 1]]), array([2])]
    """
    return run_local((("split_by_numel", shapes),), x, out)


@public()
def concat(tensors: Sequence[Any], axis: int | None = 0, *, out: Any = None) -> Any:
    """As `np.concatenate`. Batches of `Ragged` are joined as arrays of sequences.

    >>> dc.concat([np.ones(2), np.zeros(1)])
    array([1., 1., 0.])
    """
    return run_local((("concat", axis),), tensors, out)


@public(axis="the position of the new axis, counted from the end if negative")
def stack(tensors: Sequence[Any], axis: int = 0, *, out: Any = None) -> Any:
    """As `np.stack`.

    >>> dc.stack([np.ones(1), np.zeros(1)], axis=1)
    array([[1., 0.]])
    """
    return run_local((("stack", axis),), tensors, out)


@public(axis="an axis, counted from the end if negative")
def unstack(x: Any, axis: int = 0, *, out: Any = None) -> Any:
    """A list of dense copies of the slices along `axis`.

    >>> dc.unstack(np.eye(2))
    [array([1., 0.]), array([0., 1.])]
    """
    return run_local((("unstack", axis),), x, out)


@public()
def split(x: Any, num_or_sections: int | Sequence[int], axis: int | None = 0, *, out: Any = None) -> Any:
    """A list of dense copies: that many equal parts, or parts of those sizes, of which one may be -1 for the rest.

    >>> dc.split(np.arange(3), [1, -1])
    [array([0]), array([1, 2])]
    """
    return run_local((("split", num_or_sections, axis),), x, out)


@public()
def tile(x: Any, repeats: int | Sequence[int], *, out: Any = None) -> Any:
    """As `np.tile`.

    >>> dc.tile(np.arange(2), 2)
    array([0, 1, 0, 1])
    """
    return run_local((("tile", repeats),), x, out)


@public()
def repeat(x: Any, count: int, axis: int | None, *, out: Any = None) -> Any:
    """As `np.repeat` with one count.

    >>> dc.repeat(np.arange(2), 2, axis=0)
    array([0, 0, 1, 1])
    """
    return run_local((("repeat", count, axis),), x, out)


@public(grad="a tensor with the shape of the tiled one")
def tile_grad(grad: Any, shape: Sequence[int], repeats: int | Sequence[int], *, out: Any = None) -> Any:
    """The sum over the copies that `tile` made of a tensor of `shape`.

    >>> dc.tile_grad(np.arange(4), shape=(2,), repeats=2)
    array([2, 4])
    """
    return run_local((("tile_grad", shape, repeats),), grad, out)


@public(batches="a list of `Ragged` with the same number of sequences")
def sequence_concat(batches: Sequence[Ragged], *, out: Ragged | None = None) -> Ragged:
    """A batch whose sequence `i` joins sequence `i` of every batch.

    >>> batch = dc.Ragged.from_lengths(np.arange(3), [2, 1])
    >>> dc.sequence_concat([batch, batch])
    Ragged(array([0, 1, 0, 1, 2, 2]), offsets=[0, 4, 6])
    """
    result: Ragged = run_local((("sequence_concat",),), batches, out)
    return result


@public(x="a `Ragged`")
def sequence_split(x: Ragged, like: Sequence[Ragged], *, out: Sequence[Ragged] | None = None) -> list[Ragged]:
    """The inverse of `sequence_concat`: batches with the offsets of those in `like`.

    >>> batch = dc.Ragged.from_lengths(np.arange(3), [2, 1])
    >>> dc.sequence_split(dc.sequence_concat([batch, batch]), like=[batch, batch])[1]
    Ragged(array([0, 1, 2]), offsets=[0, 2, 3])
    """
    result: list[Ragged] = run_local((("sequence_split", like),), x, out)
    return result
