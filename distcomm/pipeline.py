"""Local kernels and collectives in a row, with each collective's neighbours folded into its pack and unpack."""

import copy
from collections.abc import Sequence
from typing import Any, Literal, overload

from distcomm.group.group import Axis, Group, Sizes
from distcomm.group.work import Work
from distcomm.plan.arguments import frozen
from distcomm.plan.compose import Stages
from distcomm.segments import Bound, Segments
from distcomm.tensors.ragged import Ragged
from distcomm.tensors.trees import Tree


class BoundStep:
    """A pipeline planned for fixed buffers. `Pipeline.bind` makes it."""

    def __init__(self, _bound: Bound) -> None:
        self._bound = _bound

    @overload
    def __call__(self, *, async_op: Literal[False] = False) -> Any: ...
    @overload
    def __call__(self, *, async_op: Literal[True]) -> Work: ...
    @overload
    def __call__(self, *, async_op: bool) -> Any: ...
    def __call__(self, *, async_op: bool = False) -> Any:
        """Runs the pipeline on what the input buffers hold now, and returns the output buffers."""
        return self._bound.later() if async_op else self._bound.now()


class Pipeline:
    """Each method gives a new pipeline with one more stage, which takes the arguments of the call of that name."""

    def __init__(self, group: Group | None = None) -> None:
        if not isinstance(group, Group | None):
            raise TypeError(f"Pipeline: group must be a Group or None, not {type(group).__name__}")
        self._group, self._calls = group, group._calls if group else None
        self._stages: Stages = ()
        self._segments = Segments((), self._calls)

    def __repr__(self) -> str:
        return "Pipeline()" + "".join(f".{name}({', '.join(map(repr, values))})" for name, *values in self._stages)

    def _then(self, *stage: Any) -> "Pipeline":
        longer = copy.copy(self)
        longer._stages = (*self._stages, frozen(stage))
        longer._segments = Segments(longer._stages, self._calls)
        return longer

    def _among(self, name: str) -> Group:
        if self._group is None:
            raise ValueError(f"Pipeline.{name} needs a group: start with Pipeline(group)")
        return self._group

    def _collective(self, name: str, *values: Any) -> "Pipeline":
        self._among(name)
        return self._then(name, *values)

    @overload
    def __call__(self, x: Tree, *, out: Tree = None, async_op: Literal[False] = False) -> Any: ...
    @overload
    def __call__(self, x: Tree, *, out: Tree = None, async_op: Literal[True]) -> Work: ...
    @overload
    def __call__(self, x: Tree, *, out: Tree = None, async_op: bool) -> Any: ...
    def __call__(self, x: Tree, *, out: Tree = None, async_op: bool = False) -> Any:
        """The result of the separate calls, one after another."""
        return self._segments.call(x, out, async_op)

    def bind(self, x: Tree, *, out: Tree = None) -> BoundStep:
        """Plans once for these buffers; without `out`, allocates it. If there is a collective, all ranks must bind."""
        return BoundStep(self._segments.bind(x, out))

    def concat_by_numel(self) -> "Pipeline":
        return self._then("concat_by_numel")

    def split_by_numel(self, shapes: Sequence[Sequence[int] | int] | None = None) -> "Pipeline":
        return self._then("split_by_numel", shapes)

    def concat(self, axis: Axis = 0) -> "Pipeline":
        return self._then("concat", axis)

    def stack(self, axis: int = 0) -> "Pipeline":
        return self._then("stack", axis)

    def unstack(self, axis: int = 0) -> "Pipeline":
        return self._then("unstack", axis)

    def split(self, num_or_sections: int | Sequence[int], axis: Axis = 0) -> "Pipeline":
        return self._then("split", num_or_sections, axis)

    def tile(self, repeats: int | Sequence[int]) -> "Pipeline":
        return self._then("tile", repeats)

    def repeat(self, count: int, axis: Axis) -> "Pipeline":
        return self._then("repeat", count, axis)

    def tile_grad(self, shape: Sequence[int], repeats: int | Sequence[int]) -> "Pipeline":
        return self._then("tile_grad", shape, repeats)

    def sequence_concat(self) -> "Pipeline":
        return self._then("sequence_concat")

    def sequence_split(self, like: Sequence[Ragged]) -> "Pipeline":
        return self._then("sequence_split", like)

    def shard(self, *, axis: Axis = 0, sizes: Sizes = None, dtype: Any = None) -> "Pipeline":
        group = self._among("shard")
        return self._then("shard", group.rank, group.size, axis, sizes, dtype)

    def all_reduce(self, op: str = "sum", *, dtype: Any = None) -> "Pipeline":
        return self._collective("all_reduce", op, dtype)

    def reduce_scatter(self, op: str = "sum", *, axis: Axis = 0, sizes: Sizes = None, dtype: Any = None) -> "Pipeline":
        return self._collective("reduce_scatter", op, axis, sizes, dtype)

    def all_gather(self, *, axis: Axis = 0, stack: bool = False, dtype: Any = None) -> "Pipeline":
        return self._collective("all_gather", axis, stack, dtype)

    def all_to_all(self, *, split_axis: Axis = 0, concat_axis: Axis = 0, sizes: Sizes = None) -> "Pipeline":
        return self._collective("all_to_all", split_axis, concat_axis, sizes)

    def broadcast(self, root: int = 0) -> "Pipeline":
        return self._collective("broadcast", root)

    def reduce(self, op: str = "sum", root: int = 0, *, dtype: Any = None) -> "Pipeline":
        return self._collective("reduce", op, root, dtype)

    def gather(self, root: int = 0, *, axis: Axis = 0, stack: bool = False, dtype: Any = None) -> "Pipeline":
        return self._collective("gather", root, axis, stack, dtype)

    def scatter(self, root: int = 0, *, axis: Axis = 0, sizes: Sizes = None) -> "Pipeline":
        return self._collective("scatter", root, axis, sizes)

    def all_gather_list(self) -> "Pipeline":
        return self._collective("all_gather_list")

    def all_to_all_list(self) -> "Pipeline":
        return self._collective("all_to_all_list")

    def reduce_scatter_list(self, op: str = "sum", *, dtype: Any = None) -> "Pipeline":
        return self._collective("reduce_scatter_list", op, dtype)
