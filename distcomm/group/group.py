"""The public face of a group. group.pyi has its types, and runtime/calls.py has the way from here to the wire."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn, Self

from distcomm.group.absent import Absent
from distcomm.group.guard import heard_by_all
from distcomm.group.objects import each_unpickled, pickled, pickled_with_length, unpickled
from distcomm.group.resharding import reshard
from distcomm.group.splitting import split_site
from distcomm.group.startup import join
from distcomm.launcher.workers import Place, place_of_parent
from distcomm.p2p.messenger import Messenger
from distcomm.plan.arguments import rank_in
from distcomm.plan.recipes import wanted_out
from distcomm.public import public
from distcomm.runtime.calls import Calls
from distcomm.runtime.local import run_local, start_local
from distcomm.runtime.member import Member
from distcomm.runtime.shard_views import shard_views
from distcomm.runtime.site import Site
from distcomm.runtime.work import Work
from distcomm.tensors.trees import Tree

Axis = int | None
Sizes = Sequence[int] | None


@public(
    comm="an mpi4py intracommunicator; by default, the whole job",
    config="the path of a TOML file of settings. DISTCOMM_<NAME> variables and keywords override it",
    settings='transport ("auto", "shm" or "mpi"), gpu_transport ("auto", "nccl", "ipc", "mpi" or "host"), '
    "timeout (seconds, 1800 by default), ordered (True or False) and trace (a folder)",
)
def init(comm: Any = None, *, config: str | os.PathLike[str] | None = None, **settings: Any) -> "Group":
    """A new group of ranks. All of them must call it together.

    The examples in this package are for a job of two ranks.

    >>> world = dc.init(timeout=120)
    >>> world.size
    2
    """
    if place := place_of_parent():
        return _WorkersGroup(place)
    return Group(join(comm, config, settings))


class Group:
    """Ranks that make the same collective calls in the same order. `init` and `split` make groups."""

    def __init__(self, _site: Site) -> None:
        if not isinstance(_site, Site):
            raise TypeError("a Group is not constructed directly: call distcomm.init(comm)")
        self._member = Member(_site)
        self._calls = Calls(self._member)
        self._collective = self._calls.collective
        self._messenger = Messenger(self._member, self._calls.gpu)
        self._place, self._ranks = _site.place, _site.world_ranks

    @property
    def rank(self) -> int:
        return self._place.rank

    @property
    def size(self) -> int:
        return self._place.size

    @property
    def ranks(self) -> list[int]:
        """The members' ranks in the whole job."""
        return list(self._ranks)

    @property
    def local_rank(self) -> int:
        """This rank's place among the members on its host."""
        return self._place.local_rank

    @property
    def local_size(self) -> int:
        return self._place.local_size

    def __repr__(self) -> str:
        state = ", closed" if self._member.closing else ""
        return f"<distcomm.Group rank {self.rank} of {self.size}, over {self._member.site.host.name}{state}>"

    @public(
        color="an int; or None to join no group, and get None",
        key="an int that orders the new ranks; by default, the present rank",
    )
    @heard_by_all
    def split(self, color: int | None, key: int | None = None) -> "Group | None":
        """A new group of the ranks that pass the same color. All ranks must call it together.

        >>> world.split(color=world.rank).size
        1
        """
        site = split_site(self._calls, color, key)
        return Group(site) if site else None

    @public()
    def close(self) -> None:
        """Leaves the group without waiting for the other ranks. Collectives and sends under way still finish.

        >>> group = world.split(0)
        >>> group.close()
        """
        self._member.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object = None) -> Self:
        """A copy of a model that holds a group talks to the same ranks."""
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Group cannot be pickled, since it belongs to this job; save the model's state_dict() instead"
        )

    @public()
    @heard_by_all
    def all_reduce(
        self, x: Tree, op: str = "sum", *, dtype: Any = None, out: Tree = None, async_op: bool = False
    ) -> Any:
        """Each tensor folded over the ranks, in rank order.

        >>> world.all_reduce({"grad": np.ones(2), "steps": 1})
        {'grad': array([2., 2.]), 'steps': 2}
        """
        return self._collective((("all_reduce", op, dtype),), x, out, async_op)

    @public()
    @heard_by_all
    def reduce_scatter(
        self,
        x: Tree,
        op: str = "sum",
        *,
        axis: Axis = 0,
        sizes: Sizes = None,
        dtype: Any = None,
        out: Tree = None,
        async_op: bool = False,
    ) -> Any:
        """This rank's slice of each tensor, folded over the ranks.

        >>> mine = world.reduce_scatter(np.arange(3))
        >>> assert mine.tolist() == [[0, 2], [4]][world.rank]
        """
        return self._collective((("reduce_scatter", op, axis, sizes, dtype),), x, out, async_op)

    @public()
    @heard_by_all
    def all_gather(
        self,
        x: Tree,
        *,
        axis: Axis = 0,
        stack: bool = False,
        dtype: Any = None,
        out: Tree = None,
        async_op: bool = False,
    ) -> Any:
        """Each tensor joined over the ranks. Lengths along `axis` may differ, and a rank may pass None.

        >>> world.all_gather(np.full(world.rank + 1, world.rank))
        array([0, 1, 1])
        """
        return self._collective((("all_gather", axis, stack, dtype),), x, out, async_op)

    @public()
    @heard_by_all
    def all_to_all(
        self,
        x: Tree,
        *,
        split_axis: Axis = 0,
        concat_axis: Axis = 0,
        sizes: Sizes = None,
        out: Tree = None,
        async_op: bool = False,
    ) -> Any:
        """Cuts each tensor along `split_axis`, sends slice `d` to rank `d`, and joins what arrives.

        >>> mine = world.all_to_all(np.array([0, 1]) + 10 * world.rank)
        >>> assert mine.tolist() == [[0, 10], [1, 11]][world.rank]
        """
        return self._collective((("all_to_all", split_axis, concat_axis, sizes),), x, out, async_op)

    @public()
    @heard_by_all
    def broadcast(self, x: Tree, root: int = 0, *, out: Tree = None, async_op: bool = False) -> Any:
        """The root's tree. Other ranks may pass None.

        >>> world.broadcast([np.ones(2)] if world.rank == 0 else None)
        [array([1., 1.])]
        """
        return self._collective((("broadcast", root),), x, out, async_op)

    @public()
    @heard_by_all
    def reduce(
        self, x: Tree, op: str = "sum", root: int = 0, *, dtype: Any = None, out: Tree = None, async_op: bool = False
    ) -> Any:
        """As `all_reduce` on the root; None elsewhere.

        >>> total = world.reduce(3, "sum", root=1)
        >>> assert total == [None, 6][world.rank]
        """
        stages = (("reduce", op, root, dtype),)
        return self._collective(stages, x, wanted_out(stages, self.rank, out), async_op)

    @public()
    @heard_by_all
    def gather(
        self,
        x: Tree,
        root: int = 0,
        *,
        axis: Axis = 0,
        stack: bool = False,
        dtype: Any = None,
        out: Tree = None,
        async_op: bool = False,
    ) -> Any:
        """As `all_gather` on the root; None elsewhere.

        >>> ranks = world.gather(world.rank, root=0, stack=True)
        >>> assert ranks is None or ranks.tolist() == [0, 1]
        """
        stages = (("gather", root, axis, stack, dtype),)
        return self._collective(stages, x, wanted_out(stages, self.rank, out), async_op)

    @public()
    @heard_by_all
    def scatter(
        self, x: Tree, root: int = 0, *, axis: Axis = 0, sizes: Sizes = None, out: Tree = None, async_op: bool = False
    ) -> Any:
        """This rank's slice of each of the root's tensors. Other ranks may pass None.

        >>> mine = world.scatter(np.arange(3) if world.rank == 0 else None, sizes=[1, 2])
        >>> assert mine.tolist() == [[0], [1, 2]][world.rank]
        """
        return self._collective((("scatter", root, axis, sizes),), x, out, async_op)

    @public()
    @heard_by_all
    def all_gather_list(self, x: Tree, *, out: Tree = None, async_op: bool = False) -> Any:
        """The list of every rank's tree, however they differ.

        >>> world.all_gather_list(np.ones(2) if world.rank else 0.5)
        [0.5, array([1., 1.])]
        """
        return self._collective((("all_gather_list",),), x, out, async_op)

    @public()
    @heard_by_all
    def all_to_all_list(self, pieces: Sequence[Tree], *, out: Tree = None, async_op: bool = False) -> Any:
        """Sends `pieces[d]` to rank `d`, and gives what each rank sent here.

        >>> world.all_to_all_list([world.rank, world.rank])
        [0, 1]
        """
        return self._collective((("all_to_all_list",),), pieces, out, async_op)

    @public()
    @heard_by_all
    def reduce_scatter_list(
        self, pieces: Sequence[Tree], op: str = "sum", *, dtype: Any = None, out: Tree = None, async_op: bool = False
    ) -> Any:
        """Every rank's `pieces[rank]`, folded.

        >>> mine = world.reduce_scatter_list([1, 10])
        >>> assert mine == [2, 20][world.rank]
        """
        return self._collective((("reduce_scatter_list", op, dtype),), pieces, out, async_op)

    @public(
        source="a `Layout`, or a tree like `x` with one for any tensor or subtree. A DTensor brings its own",
        target="likewise, for the result or `out`",
    )
    @heard_by_all
    def reshard(
        self,
        x: Tree,
        source: Tree = None,
        target: Tree = None,
        *,
        dtype: Any = None,
        out: Tree = None,
        async_op: bool = False,
    ) -> Any:
        """This rank's piece of each tensor in the `target` layout. Outside `source`, a rank passes None.

        >>> rows = np.array([[0, 1]]) + 2 * world.rank
        >>> columns = world.reshard(rows, dc.Layout(0), dc.Layout(1))
        >>> assert columns.tolist() == [[[0], [2]], [[1], [3]]][world.rank]
        """
        return reshard(self._calls, self._ranks, x, source, target, dtype, out, async_op)

    @public()
    @heard_by_all
    def all_gather_object(self, obj: object, *, async_op: bool = False) -> Any:
        """The list of every rank's object.

        >>> world.all_gather_object(f"rank {world.rank}")
        ['rank 0', 'rank 1']
        """
        stages = (("all_gather_object", None, False, None),)
        return self._calls.converted(stages, lambda: pickled_with_length(obj), each_unpickled, async_op)

    @public()
    @heard_by_all
    def broadcast_object(self, obj: object, root: int = 0, *, async_op: bool = False) -> Any:
        """The root's object.

        >>> world.broadcast_object({"from": world.rank}, root=1)
        {'from': 1}
        """

        def own() -> Tree:
            return pickled(obj) if rank_in("root", root, self.size) == self.rank else None

        return self._calls.converted((("broadcast_object", root),), own, unpickled, async_op)

    @public()
    @heard_by_all
    def barrier(self, *, async_op: bool = False) -> Any:
        """Returns once every rank has called it.

        >>> world.barrier()
        """
        return self._collective((("barrier",),), None, None, async_op)

    @public(copy="False gives views of the tensors, or a ValueError if there are none")
    def shard(
        self,
        x: Tree,
        *,
        axis: Axis = 0,
        sizes: Sizes = None,
        dtype: Any = None,
        copy: bool = True,
        out: Tree = None,
        async_op: bool = False,
    ) -> Any:
        """This rank's slice of each tensor, without communication.

        >>> mine = world.shard(np.arange(3))
        >>> assert mine.tolist() == [[0, 1], [2]][world.rank]
        """

        if not copy:
            views = partial(shard_views, x, self.rank, self.size, axis, sizes, dtype, out)
            return Work()._run_at_once(views) if async_op else views()
        stages = (("shard", self.rank, self.size, axis, sizes, dtype),)
        return (start_local if async_op else run_local)(stages, x, out)

    @public()
    def send(self, x: Tree, to: int | None, tag: int = 0, *, async_op: bool = False) -> Any:
        """Sends a tree. It may wait for the matching `recv`.

        >>> received = world.recv(1 - world.rank, async_op=True)
        >>> world.send(np.ones(2), to=1 - world.rank)
        >>> received.wait()
        array([1., 1.])
        """
        return self._messenger.transfer("send", tag, async_op, (x, to), None)

    @public()
    def recv(self, source: int | None, tag: int = 0, *, out: Tree = None, async_op: bool = False) -> Any:
        """The next tree that `source` sends with this tag, whatever its shapes.

        If `out` does not fit, the error is raised, and the message waits for the next call.

        >>> sent = world.send({"a": 1}, to=1 - world.rank, async_op=True)
        >>> world.recv(source=1 - world.rank), sent.wait()
        ({'a': 1}, None)
        """
        return self._messenger.transfer("recv", tag, async_op, None, (source, out))

    @public()
    def sendrecv(
        self, x: Tree, to: int | None, source: int | None, tag: int = 0, *, out: Tree = None, async_op: bool = False
    ) -> Any:
        """`send` and `recv` at once, so that a ring never deadlocks.

        >>> other = 1 - world.rank
        >>> assert world.sendrecv(world.rank, to=other, source=other) == other
        """
        return self._messenger.transfer("sendrecv", tag, async_op, (x, to), (source, out))


class _WorkersGroup(Group):
    """It has the place of the rank that started this worker, and every call that would communicate raises."""

    def __init__(self, place: Place) -> None:
        self._place, self._ranks = place, list(range(place.size))
        absent: Any = Absent()
        self._calls = self._collective = self._messenger = absent

    def __repr__(self) -> str:
        return f"<distcomm.Group of a worker of rank {self.rank} of {self.size}>"

    def close(self) -> None:
        pass
