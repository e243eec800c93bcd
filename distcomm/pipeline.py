"""Local kernels and collectives in a row, with each collective's neighbours folded into its pack and unpack."""

import copy
from collections.abc import Sequence
from typing import Any, Literal, overload

from distcomm.group.group import Axis, Group, Sizes
from distcomm.plan.arguments import frozen
from distcomm.plan.recipes import Stages
from distcomm.plan.resharding import state
from distcomm.public import public
from distcomm.runtime.bound import Bound
from distcomm.runtime.segments import Segments
from distcomm.runtime.work import Work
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
    @public()
    def __call__(self, *, async_op: bool = False) -> Any:
        """Runs the pipeline on what the input buffers hold now, and returns the output buffers.

        >>> x = np.zeros(1)
        >>> step = dc.Pipeline().tile(2).bind(x)
        >>> x[0] = 5
        >>> step()
        array([5., 5.])
        """
        return self._bound.later() if async_op else self._bound.now()


class Pipeline:
    """Each method gives a new pipeline with one more stage, which takes the arguments of the call of that name."""

    @public(group="the `Group` for its collectives; or None, for local stages only")
    def __init__(self, group: Group | None = None) -> None:
        """A pipeline with no stages.

        >>> dc.Pipeline(world).tile(2).all_reduce()(np.ones(1))
        array([2., 2.])
        """
        if not isinstance(group, Group | None):
            raise TypeError(f"Pipeline: group must be a Group or None, not {type(group).__name__}")
        self._group, self._calls = group, group._calls if group else None
        self._stages: Stages = ()
        self._segments = Segments((), self._calls)

    def __repr__(self) -> str:
        return "Pipeline()" + "".join(f".{name}({', '.join(map(repr, values))})" for name, *values in self._stages)

    def __deepcopy__(self, memo: object) -> "Pipeline":
        return self  # It never changes.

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
    @public()
    def __call__(self, x: Tree, *, out: Tree = None, async_op: bool = False) -> Any:
        """The result of the separate calls, one after another.

        >>> dc.Pipeline().tile(2).split(2)(np.arange(2))
        [array([0, 1]), array([0, 1])]
        """
        return self._segments.call(x, out, async_op)

    @public()
    def bind(self, x: Tree, *, out: Tree = None) -> BoundStep:
        """Plans once for these buffers; without `out`, allocates it. If there is a collective, all ranks must bind.

        >>> x = np.ones(2)
        >>> step = dc.Pipeline(world).all_reduce().bind(x, out=x)
        >>> step()
        array([2., 2.])
        """
        return BoundStep(self._segments.bind(x, out))

    @public()
    def concat_by_numel(self) -> "Pipeline":
        """Adds `distcomm.concat_by_numel` as a stage.

        >>> dc.Pipeline().concat_by_numel()([np.ones((1, 2)), np.zeros(1)])
        array([1., 1., 0.])
        """
        return self._then("concat_by_numel")

    @public()
    def split_by_numel(self, shapes: Sequence[Sequence[int] | int] | None = None) -> "Pipeline":
        """Adds `distcomm.split_by_numel` as a stage.

        >>> dc.Pipeline().split_by_numel([(1, 2), (1,)])(np.arange(3))
        [array([[0, 1]]), array([2])]
        """
        return self._then("split_by_numel", shapes)

    @public()
    def concat(self, axis: Axis = 0) -> "Pipeline":
        """Adds `distcomm.concat` as a stage.

        >>> dc.Pipeline().concat()([np.ones(2), np.zeros(1)])
        array([1., 1., 0.])
        """
        return self._then("concat", axis)

    @public(axis="the position of the new axis, counted from the end if negative")
    def stack(self, axis: int = 0) -> "Pipeline":
        """Adds `distcomm.stack` as a stage.

        >>> dc.Pipeline().stack(axis=1)([np.ones(1), np.zeros(1)])
        array([[1., 0.]])
        """
        return self._then("stack", axis)

    @public(axis="an axis, counted from the end if negative")
    def unstack(self, axis: int = 0) -> "Pipeline":
        """Adds `distcomm.unstack` as a stage.

        >>> dc.Pipeline().unstack()(np.eye(2))
        [array([1., 0.]), array([0., 1.])]
        """
        return self._then("unstack", axis)

    @public()
    def split(self, num_or_sections: int | Sequence[int], axis: Axis = 0) -> "Pipeline":
        """Adds `distcomm.split` as a stage.

        >>> dc.Pipeline().split([1, -1])(np.arange(3))
        [array([0]), array([1, 2])]
        """
        return self._then("split", num_or_sections, axis)

    @public()
    def tile(self, repeats: int | Sequence[int]) -> "Pipeline":
        """Adds `distcomm.tile` as a stage.

        >>> dc.Pipeline().tile(2)(np.arange(2))
        array([0, 1, 0, 1])
        """
        return self._then("tile", repeats)

    @public()
    def repeat(self, count: int, axis: Axis) -> "Pipeline":
        """Adds `distcomm.repeat` as a stage.

        >>> dc.Pipeline().repeat(2, axis=0)(np.arange(2))
        array([0, 0, 1, 1])
        """
        return self._then("repeat", count, axis)

    @public()
    def tile_grad(self, shape: Sequence[int], repeats: int | Sequence[int]) -> "Pipeline":
        """Adds `distcomm.tile_grad` as a stage.

        >>> dc.Pipeline().tile_grad(shape=(2,), repeats=2)(np.arange(4))
        array([2, 4])
        """
        return self._then("tile_grad", shape, repeats)

    @public()
    def sequence_concat(self) -> "Pipeline":
        """Adds `distcomm.sequence_concat` as a stage.

        >>> batch = dc.Ragged.from_lengths(np.arange(3), [2, 1])
        >>> dc.Pipeline().sequence_concat()([batch, batch])
        Ragged(array([0, 1, 0, 1, 2, 2]), offsets=[0, 4, 6])
        """
        return self._then("sequence_concat")

    @public()
    def sequence_split(self, like: Sequence[Ragged]) -> "Pipeline":
        """Adds `distcomm.sequence_split` as a stage.

        >>> batch = dc.Ragged.from_lengths(np.arange(3), [2, 1])
        >>> dc.Pipeline().sequence_split(like=[batch, batch])(dc.sequence_concat([batch, batch]))[1]
        Ragged(array([0, 1, 2]), offsets=[0, 2, 3])
        """
        return self._then("sequence_split", like)

    @public()
    def shard(self, *, axis: Axis = 0, sizes: Sizes = None, dtype: Any = None) -> "Pipeline":
        """Adds `Group.shard` as a stage.

        >>> dc.Pipeline(world).shard().all_gather()(np.arange(3))
        array([0, 1, 2])
        """
        group = self._among("shard")
        return self._then("shard", group.rank, group.size, axis, sizes, dtype)

    @public()
    def all_reduce(self, op: str = "sum", *, dtype: Any = None) -> "Pipeline":
        """Adds `Group.all_reduce` as a stage.

        >>> dc.Pipeline(world).all_reduce().unstack()(np.ones((2, 1)))
        [array([2.]), array([2.])]
        """
        return self._collective("all_reduce", op, dtype)

    @public()
    def reduce_scatter(self, op: str = "sum", *, axis: Axis = 0, sizes: Sizes = None, dtype: Any = None) -> "Pipeline":
        """Adds `Group.reduce_scatter` as a stage.

        >>> dc.Pipeline(world).concat().reduce_scatter()([np.ones(3), np.ones(1)])
        array([2., 2.])
        """
        return self._collective("reduce_scatter", op, axis, sizes, dtype)

    @public()
    def all_gather(self, *, axis: Axis = 0, stack: bool = False, dtype: Any = None) -> "Pipeline":
        """Adds `Group.all_gather` as a stage.

        >>> dc.Pipeline(world).all_gather().split(2)(np.array([world.rank]))
        [array([0]), array([1])]
        """
        return self._collective("all_gather", axis, stack, dtype)

    @public()
    def all_to_all(self, *, split_axis: Axis = 0, concat_axis: Axis = 0, sizes: Sizes = None) -> "Pipeline":
        """Adds `Group.all_to_all` as a stage.

        >>> dc.Pipeline(world).tile(2).all_to_all()(np.array([world.rank]))
        array([0, 1])
        """
        return self._collective("all_to_all", split_axis, concat_axis, sizes)

    @public()
    def broadcast(self, root: int = 0) -> "Pipeline":
        """Adds `Group.broadcast` as a stage.

        >>> dc.Pipeline(world).broadcast(root=1).tile(2)(np.array([world.rank]))
        array([1, 1])
        """
        return self._collective("broadcast", root)

    @public()
    def reduce(self, op: str = "sum", root: int = 0, *, dtype: Any = None) -> "Pipeline":
        """Adds `Group.reduce` as a stage.

        >>> dc.Pipeline(world).reduce("max").broadcast()(world.rank)
        1
        """
        return self._collective("reduce", op, root, dtype)

    @public()
    def gather(self, root: int = 0, *, axis: Axis = 0, stack: bool = False, dtype: Any = None) -> "Pipeline":
        """Adds `Group.gather` as a stage.

        >>> dc.Pipeline(world).gather(stack=True).broadcast()(world.rank)
        array([0, 1])
        """
        return self._collective("gather", root, axis, stack, dtype)

    @public()
    def scatter(self, root: int = 0, *, axis: Axis = 0, sizes: Sizes = None) -> "Pipeline":
        """Adds `Group.scatter` as a stage.

        >>> dc.Pipeline(world).tile(2).scatter()(np.arange(2))
        array([0, 1])
        """
        return self._collective("scatter", root, axis, sizes)

    @public()
    def all_gather_list(self) -> "Pipeline":
        """Adds `Group.all_gather_list` as a stage.

        >>> dc.Pipeline(world).all_gather_list().stack()(world.rank)
        array([0, 1])
        """
        return self._collective("all_gather_list")

    @public()
    def all_to_all_list(self) -> "Pipeline":
        """Adds `Group.all_to_all_list` as a stage.

        >>> dc.Pipeline(world).unstack().all_to_all_list()(np.full((2, 1), world.rank))
        [array([0]), array([1])]
        """
        return self._collective("all_to_all_list")

    @public()
    def reduce_scatter_list(self, op: str = "sum", *, dtype: Any = None) -> "Pipeline":
        """Adds `Group.reduce_scatter_list` as a stage.

        >>> dc.Pipeline(world).unstack().reduce_scatter_list()(np.ones((2, 1)))
        array([2.])
        """
        return self._collective("reduce_scatter_list", op, dtype)

    @public(
        source="a `Layout`, or a tree like `x` with one in the place of any tensor or subtree",
        target="likewise, for the result",
    )
    def reshard(self, source: Tree, target: Tree, *, dtype: Any = None) -> "Pipeline":
        """Adds `Group.reshard` as a stage.

        >>> dc.Pipeline(world).reshard(dc.Layout(0), dc.Layout()).tile(2)(np.array([world.rank]))
        array([0, 1, 0, 1])
        """
        return self._collective("reshard", state("source", source), state("target", target), dtype)
