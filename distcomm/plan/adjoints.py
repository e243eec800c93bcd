"""What adjoints are written in. Every differentiable op is linear, so its gradient is another op: its adjoint.

Each op's adjoint stands beside its recipe. It gets a record of the forward call, the results' gradients, and the call's
arguments. It only makes views of PyTorch tensors, and leaves the moving to the op that it names.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

from distcomm.tensors.libraries import allocator
from distcomm.tensors.trees import Tree
from distcomm.tensors.view import Shape, View, even_lengths


class Adjoint(NamedTuple):
    """A call that gives a gradient for each input, with the right elements in the right order but of any shape."""

    stage: tuple[Any, ...]
    x: Tree
    out: Tree = None
    gradients: list[Any] | None = None  # If there is an `out`, it is made of views of these.


class Kernel(NamedTuple):
    """Those inputs and results of a local call that depend on each other."""

    inputs: list[View]
    results: list[View]


class Passed(NamedTuple):
    """What one rank has passed for one tensor."""

    shape: Shape
    parts: Sequence[int]  # the lengths that all_to_all has cut it into


class Exchange(NamedTuple):
    """The tensors of a collective that require grad on some rank. All ranks have them in the same order."""

    rank: int
    size: int
    keys: list[tuple[str, ...]]
    inputs: list[View | None]
    passed: list[list[Passed | None]]  # by tensor, and then by rank

    def new_gradients(self) -> list[Any]:
        """An empty tensor like each of this rank's inputs."""

        def new(view: View) -> Any:
            empty, dtype = allocator(view.library, view.device, view.dtype)
            return empty(view.shape, dtype)

        return [view and new(view) for view in self.inputs]


ADJOINTS: dict[str, Callable[..., Adjoint]] = {}


def adjoint_of(*recipes: Callable[..., Any]) -> Callable[[Callable[..., Adjoint]], None]:
    return lambda adjoint: ADJOINTS.update(dict.fromkeys((recipe.__name__ for recipe in recipes), adjoint))


def has_adjoint(stage: tuple[Any, ...]) -> bool:
    if stage[0] in ("all_reduce", "reduce_scatter"):
        return isinstance(stage[1], str) and stage[1] in ("sum", "mean")
    return stage[0] in ADJOINTS


def length(shape: Shape, axis: int | None) -> int:
    return prod(shape) if axis is None else shape[axis]


def with_length(shape: Shape, axis: int | None, extent: int) -> Shape:
    if axis is None:
        return (extent,)
    return tuple(extent if at == axis % len(shape) else own for at, own in enumerate(shape))


def part_lengths(view: View, parts: int, axis: int | None, sizes: Sequence[int] | None) -> list[int]:
    """Those of a cut that a call has made. A Ragged is cut by sequences, but the lengths are in rows."""
    count = length(view.shape, axis) if view.offsets is None else len(view.offsets) - 1
    lengths = even_lengths(count, parts) if sizes is None else list(sizes)
    if view.offsets is None:
        return lengths
    return [int(end - begin) for begin, end in pairwise(view.offsets[list(accumulate(lengths, initial=0))])]


def cut(tensor: Any, lengths: Sequence[int], axis: int | None) -> Sequence[Any]:
    parts: Sequence[Any] = (tensor.reshape(-1) if axis is None else tensor).split_with_sizes(lengths, axis or 0)
    return parts
