"""The public face of a group: signatures and docstrings. group/calls.py has the way from here to the wire."""

import os
from collections.abc import Sequence
from typing import Any, Literal, Self, overload

from distcomm.group.calls import Calls
from distcomm.group.entries import heard_by_all, plain_collective
from distcomm.group.member import Member
from distcomm.group.messenger import Messenger
from distcomm.group.objects import each_unpickled, pickled, pickled_with_length, unpickled
from distcomm.group.splitting import split_site
from distcomm.group.startup import Site, join
from distcomm.group.work import Work, finished_work
from distcomm.local import run_local
from distcomm.plan.arguments import rank_in
from distcomm.plan.compose import wanted_out
from distcomm.shard_views import shard_views
from distcomm.tensors.trees import Tree

Axis = int | None
Sizes = Sequence[int] | None


def init(comm: Any = None, *, config: str | os.PathLike[str] | None = None, **settings: Any) -> "Group":
    """A new group of the ranks of `comm`, an mpi4py intracommunicator; by default, of the whole job."""
    return Group(join(comm, config, settings))


class Group:
    """Ranks that make the same collective calls in the same order. `init` and `split` make groups."""

    def __init__(self, _site: Site) -> None:
        if not isinstance(_site, Site):
            raise TypeError("a Group is not constructed directly: call distcomm.init(comm)")
        self._member = Member(_site)
        self._calls = Calls(self._member)
        self._collective = self._calls.collective
        self._shortcuts = self._calls.shortcuts  # for native/entry.cpp
        self._messenger = Messenger(self._member)
        self._neighbours = _site.hosts.islands[_site.hosts.island_of[self.rank]]

    @property
    def rank(self) -> int:
        return self._member.rank

    @property
    def size(self) -> int:
        return self._member.size

    @property
    def ranks(self) -> list[int]:
        """The members' ranks in the whole job."""
        return list(self._member.site.world_ranks)

    @property
    def local_rank(self) -> int:
        """This rank's place among the members on its host."""
        return self._neighbours.index(self.rank)

    @property
    def local_size(self) -> int:
        return len(self._neighbours)

    def __repr__(self) -> str:
        state = ", closed" if self._member.closing else ""
        return f"<distcomm.Group rank {self.rank} of {self.size}, over {self._member.site.host.name}{state}>"

    @heard_by_all
    def split(self, color: int | None, key: int | None = None) -> "Group | None":
        """A new group of the ranks that pass this `color`, ordered by `key` and then by rank; None for None."""
        site = split_site(self._calls, color, key)
        return Group(site) if site else None

    def close(self) -> None:
        """Leaves the group without waiting for the other ranks. Collectives and sends under way still finish."""
        self._member.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @overload
    def all_reduce(
        self, x: Tree, op: str = "sum", *, dtype: Any = None, out: Tree = None, async_op: Literal[False] = False
    ) -> Any: ...
    @overload
    def all_reduce(
        self, x: Tree, op: str = "sum", *, dtype: Any = None, out: Tree = None, async_op: Literal[True]
    ) -> Work: ...
    @overload
    def all_reduce(self, x: Tree, op: str = "sum", *, dtype: Any = None, out: Tree = None, async_op: bool) -> Any: ...
    @plain_collective
    def all_reduce(
        self, x: Tree, op: str = "sum", *, dtype: Any = None, out: Tree = None, async_op: bool = False
    ) -> Any:
        """Each tensor folded over the ranks, in rank order."""
        return self._collective((("all_reduce", op, dtype),), x, out, async_op)

    @overload
    def reduce_scatter(
        self,
        x: Tree,
        op: str = "sum",
        *,
        axis: Axis = 0,
        sizes: Sizes = None,
        dtype: Any = None,
        out: Tree = None,
        async_op: Literal[False] = False,
    ) -> Any: ...
    @overload
    def reduce_scatter(
        self,
        x: Tree,
        op: str = "sum",
        *,
        axis: Axis = 0,
        sizes: Sizes = None,
        dtype: Any = None,
        out: Tree = None,
        async_op: Literal[True],
    ) -> Work: ...
    @overload
    def reduce_scatter(
        self,
        x: Tree,
        op: str = "sum",
        *,
        axis: Axis = 0,
        sizes: Sizes = None,
        dtype: Any = None,
        out: Tree = None,
        async_op: bool,
    ) -> Any: ...
    @plain_collective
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
        """This rank's slice of each folded tensor. `axis=None` cuts by numel."""
        return self._collective((("reduce_scatter", op, axis, sizes, dtype),), x, out, async_op)

    @overload
    def all_gather(
        self,
        x: Tree,
        *,
        axis: Axis = 0,
        stack: bool = False,
        dtype: Any = None,
        out: Tree = None,
        async_op: Literal[False] = False,
    ) -> Any: ...
    @overload
    def all_gather(
        self,
        x: Tree,
        *,
        axis: Axis = 0,
        stack: bool = False,
        dtype: Any = None,
        out: Tree = None,
        async_op: Literal[True],
    ) -> Work: ...
    @overload
    def all_gather(
        self, x: Tree, *, axis: Axis = 0, stack: bool = False, dtype: Any = None, out: Tree = None, async_op: bool
    ) -> Any: ...
    @plain_collective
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
        """Each tensor joined over the ranks. Lengths along `axis` may differ, and a rank may pass None."""
        return self._collective((("all_gather", axis, stack, dtype),), x, out, async_op)

    @overload
    def all_to_all(
        self,
        x: Tree,
        *,
        split_axis: Axis = 0,
        concat_axis: Axis = 0,
        sizes: Sizes = None,
        out: Tree = None,
        async_op: Literal[False] = False,
    ) -> Any: ...
    @overload
    def all_to_all(
        self,
        x: Tree,
        *,
        split_axis: Axis = 0,
        concat_axis: Axis = 0,
        sizes: Sizes = None,
        out: Tree = None,
        async_op: Literal[True],
    ) -> Work: ...
    @overload
    def all_to_all(
        self,
        x: Tree,
        *,
        split_axis: Axis = 0,
        concat_axis: Axis = 0,
        sizes: Sizes = None,
        out: Tree = None,
        async_op: bool,
    ) -> Any: ...
    @plain_collective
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
        """Cuts each tensor along `split_axis`, sends slice `d` to rank `d`, and joins what arrives."""
        return self._collective((("all_to_all", split_axis, concat_axis, sizes),), x, out, async_op)

    @overload
    def broadcast(self, x: Tree, root: int = 0, *, out: Tree = None, async_op: Literal[False] = False) -> Any: ...
    @overload
    def broadcast(self, x: Tree, root: int = 0, *, out: Tree = None, async_op: Literal[True]) -> Work: ...
    @overload
    def broadcast(self, x: Tree, root: int = 0, *, out: Tree = None, async_op: bool) -> Any: ...
    @plain_collective
    def broadcast(self, x: Tree, root: int = 0, *, out: Tree = None, async_op: bool = False) -> Any:
        """The root's tree. Other ranks may pass None."""
        return self._collective((("broadcast", root),), x, out, async_op)

    @overload
    def reduce(
        self,
        x: Tree,
        op: str = "sum",
        root: int = 0,
        *,
        dtype: Any = None,
        out: Tree = None,
        async_op: Literal[False] = False,
    ) -> Any: ...
    @overload
    def reduce(
        self, x: Tree, op: str = "sum", root: int = 0, *, dtype: Any = None, out: Tree = None, async_op: Literal[True]
    ) -> Work: ...
    @overload
    def reduce(
        self, x: Tree, op: str = "sum", root: int = 0, *, dtype: Any = None, out: Tree = None, async_op: bool
    ) -> Any: ...
    @heard_by_all
    def reduce(
        self, x: Tree, op: str = "sum", root: int = 0, *, dtype: Any = None, out: Tree = None, async_op: bool = False
    ) -> Any:
        """As `all_reduce` on the root; None elsewhere."""
        stages = (("reduce", op, root, dtype),)
        return self._collective(stages, x, wanted_out(stages, self.rank, out), async_op)

    @overload
    def gather(
        self,
        x: Tree,
        root: int = 0,
        *,
        axis: Axis = 0,
        stack: bool = False,
        dtype: Any = None,
        out: Tree = None,
        async_op: Literal[False] = False,
    ) -> Any: ...
    @overload
    def gather(
        self,
        x: Tree,
        root: int = 0,
        *,
        axis: Axis = 0,
        stack: bool = False,
        dtype: Any = None,
        out: Tree = None,
        async_op: Literal[True],
    ) -> Work: ...
    @overload
    def gather(
        self,
        x: Tree,
        root: int = 0,
        *,
        axis: Axis = 0,
        stack: bool = False,
        dtype: Any = None,
        out: Tree = None,
        async_op: bool,
    ) -> Any: ...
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
        """As `all_gather` on the root; None elsewhere."""
        stages = (("gather", root, axis, stack, dtype),)
        return self._collective(stages, x, wanted_out(stages, self.rank, out), async_op)

    @overload
    def scatter(
        self,
        x: Tree,
        root: int = 0,
        *,
        axis: Axis = 0,
        sizes: Sizes = None,
        out: Tree = None,
        async_op: Literal[False] = False,
    ) -> Any: ...
    @overload
    def scatter(
        self, x: Tree, root: int = 0, *, axis: Axis = 0, sizes: Sizes = None, out: Tree = None, async_op: Literal[True]
    ) -> Work: ...
    @overload
    def scatter(
        self, x: Tree, root: int = 0, *, axis: Axis = 0, sizes: Sizes = None, out: Tree = None, async_op: bool
    ) -> Any: ...
    @plain_collective
    def scatter(
        self, x: Tree, root: int = 0, *, axis: Axis = 0, sizes: Sizes = None, out: Tree = None, async_op: bool = False
    ) -> Any:
        """This rank's slice of each of the root's tensors. Other ranks may pass None."""
        return self._collective((("scatter", root, axis, sizes),), x, out, async_op)

    @overload
    def all_gather_list(self, x: Tree, *, out: Tree = None, async_op: Literal[False] = False) -> list[Any]: ...
    @overload
    def all_gather_list(self, x: Tree, *, out: Tree = None, async_op: Literal[True]) -> Work: ...
    @overload
    def all_gather_list(self, x: Tree, *, out: Tree = None, async_op: bool) -> Any: ...
    @plain_collective
    def all_gather_list(self, x: Tree, *, out: Tree = None, async_op: bool = False) -> Any:
        """Every rank's tree, however they differ."""
        return self._collective((("all_gather_list",),), x, out, async_op)

    @overload
    def all_to_all_list(
        self, pieces: Sequence[Tree], *, out: Tree = None, async_op: Literal[False] = False
    ) -> list[Any]: ...
    @overload
    def all_to_all_list(self, pieces: Sequence[Tree], *, out: Tree = None, async_op: Literal[True]) -> Work: ...
    @overload
    def all_to_all_list(self, pieces: Sequence[Tree], *, out: Tree = None, async_op: bool) -> Any: ...
    @plain_collective
    def all_to_all_list(self, pieces: Sequence[Tree], *, out: Tree = None, async_op: bool = False) -> Any:
        """Sends `pieces[d]` to rank `d`, and gives what each rank sent here."""
        return self._collective((("all_to_all_list",),), pieces, out, async_op)

    @overload
    def reduce_scatter_list(
        self,
        pieces: Sequence[Tree],
        op: str = "sum",
        *,
        dtype: Any = None,
        out: Tree = None,
        async_op: Literal[False] = False,
    ) -> Any: ...
    @overload
    def reduce_scatter_list(
        self, pieces: Sequence[Tree], op: str = "sum", *, dtype: Any = None, out: Tree = None, async_op: Literal[True]
    ) -> Work: ...
    @overload
    def reduce_scatter_list(
        self, pieces: Sequence[Tree], op: str = "sum", *, dtype: Any = None, out: Tree = None, async_op: bool
    ) -> Any: ...
    @plain_collective
    def reduce_scatter_list(
        self, pieces: Sequence[Tree], op: str = "sum", *, dtype: Any = None, out: Tree = None, async_op: bool = False
    ) -> Any:
        """Every rank's `pieces[rank]`, folded."""
        return self._collective((("reduce_scatter_list", op, dtype),), pieces, out, async_op)

    @overload
    def all_gather_object(self, obj: object, *, async_op: Literal[False] = False) -> list[Any]: ...
    @overload
    def all_gather_object(self, obj: object, *, async_op: Literal[True]) -> Work: ...
    @overload
    def all_gather_object(self, obj: object, *, async_op: bool) -> Any: ...
    @heard_by_all
    def all_gather_object(self, obj: object, *, async_op: bool = False) -> Any:
        """Every rank's picklable object."""
        stages = (("all_gather_object", None, False),)
        return self._calls.converted(stages, lambda: pickled_with_length(obj), each_unpickled, async_op)

    @overload
    def broadcast_object(self, obj: object, root: int = 0, *, async_op: Literal[False] = False) -> Any: ...
    @overload
    def broadcast_object(self, obj: object, root: int = 0, *, async_op: Literal[True]) -> Work: ...
    @overload
    def broadcast_object(self, obj: object, root: int = 0, *, async_op: bool) -> Any: ...
    @heard_by_all
    def broadcast_object(self, obj: object, root: int = 0, *, async_op: bool = False) -> Any:
        """The root's picklable object."""

        def own() -> Tree:
            return pickled(obj) if rank_in("root", root, self.size) == self.rank else None

        return self._calls.converted((("broadcast_object", root),), own, unpickled, async_op)

    @overload
    def barrier(self, *, async_op: Literal[False] = False) -> None: ...
    @overload
    def barrier(self, *, async_op: Literal[True]) -> Work: ...
    @overload
    def barrier(self, *, async_op: bool) -> Any: ...
    @heard_by_all
    def barrier(self, *, async_op: bool = False) -> Any:
        """Returns once every rank has called it."""
        return self._collective((("barrier",),), None, None, async_op)

    @overload
    def shard(
        self,
        x: Tree,
        *,
        axis: Axis = 0,
        sizes: Sizes = None,
        dtype: Any = None,
        copy: bool = True,
        out: Tree = None,
        async_op: Literal[False] = False,
    ) -> Any: ...
    @overload
    def shard(
        self,
        x: Tree,
        *,
        axis: Axis = 0,
        sizes: Sizes = None,
        dtype: Any = None,
        copy: bool = True,
        out: Tree = None,
        async_op: Literal[True],
    ) -> Work: ...
    @overload
    def shard(
        self,
        x: Tree,
        *,
        axis: Axis = 0,
        sizes: Sizes = None,
        dtype: Any = None,
        copy: bool = True,
        out: Tree = None,
        async_op: bool,
    ) -> Any: ...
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
        """This rank's slice of each tensor, without communication. `copy=False` gives views."""

        def local() -> Tree:
            if copy:
                return run_local((("shard", self.rank, self.size, axis, sizes, dtype),), x, out)
            return shard_views(x, self.rank, self.size, axis, sizes, dtype, out)

        return finished_work(local) if async_op else local()

    @overload
    def send(self, x: Tree, to: int, tag: int = 0, *, async_op: Literal[False] = False) -> None: ...
    @overload
    def send(self, x: Tree, to: int, tag: int = 0, *, async_op: Literal[True]) -> Work: ...
    @overload
    def send(self, x: Tree, to: int, tag: int = 0, *, async_op: bool) -> Any: ...
    def send(self, x: Tree, to: int, tag: int = 0, *, async_op: bool = False) -> Any:
        """Sends a tree. It may wait for the matching `recv`."""
        return self._messenger.transfer("send", tag, async_op, (x, to), None)

    @overload
    def recv(self, source: int, tag: int = 0, *, out: Tree = None, async_op: Literal[False] = False) -> Any: ...
    @overload
    def recv(self, source: int, tag: int = 0, *, out: Tree = None, async_op: Literal[True]) -> Work: ...
    @overload
    def recv(self, source: int, tag: int = 0, *, out: Tree = None, async_op: bool) -> Any: ...
    def recv(self, source: int, tag: int = 0, *, out: Tree = None, async_op: bool = False) -> Any:
        """The next tree that `source` sends with this tag, whatever its shapes."""
        return self._messenger.transfer("recv", tag, async_op, None, (source, out))

    @overload
    def sendrecv(
        self, x: Tree, to: int, source: int, tag: int = 0, *, out: Tree = None, async_op: Literal[False] = False
    ) -> Any: ...
    @overload
    def sendrecv(
        self, x: Tree, to: int, source: int, tag: int = 0, *, out: Tree = None, async_op: Literal[True]
    ) -> Work: ...
    @overload
    def sendrecv(self, x: Tree, to: int, source: int, tag: int = 0, *, out: Tree = None, async_op: bool) -> Any: ...
    def sendrecv(self, x: Tree, to: int, source: int, tag: int = 0, *, out: Tree = None, async_op: bool = False) -> Any:
        """`send` and `recv` at once, so that a ring never deadlocks."""
        return self._messenger.transfer("sendrecv", tag, async_op, (x, to), (source, out))
