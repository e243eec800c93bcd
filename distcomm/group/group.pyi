# What type checkers see of group.py: with `async_op=True`, a call gives a Work.

import os
from collections.abc import Sequence
from typing import Any, Literal, Self, TypeAlias, overload

from distcomm.runtime.calls import Calls
from distcomm.runtime.member import Member
from distcomm.runtime.site import Site
from distcomm.runtime.work import Work
from distcomm.tensors.trees import Tree

Axis: TypeAlias = int | None
Sizes: TypeAlias = Sequence[int] | None

def init(comm: Any = None, *, config: str | os.PathLike[str] | None = None, **settings: Any) -> Group: ...

class Group:
    _member: Member
    _calls: Calls
    def __init__(self, _site: Site) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def ranks(self) -> list[int]: ...
    @property
    def local_rank(self) -> int: ...
    @property
    def local_size(self) -> int: ...
    def split(self, color: int | None, key: int | None = None) -> Group | None: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...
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
    @overload
    def broadcast(self, x: Tree, root: int = 0, *, out: Tree = None, async_op: Literal[False] = False) -> Any: ...
    @overload
    def broadcast(self, x: Tree, root: int = 0, *, out: Tree = None, async_op: Literal[True]) -> Work: ...
    @overload
    def broadcast(self, x: Tree, root: int = 0, *, out: Tree = None, async_op: bool) -> Any: ...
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
    @overload
    def all_gather_list(self, x: Tree, *, out: Tree = None, async_op: Literal[False] = False) -> list[Any]: ...
    @overload
    def all_gather_list(self, x: Tree, *, out: Tree = None, async_op: Literal[True]) -> Work: ...
    @overload
    def all_gather_list(self, x: Tree, *, out: Tree = None, async_op: bool) -> Any: ...
    @overload
    def all_to_all_list(
        self, pieces: Sequence[Tree], *, out: Tree = None, async_op: Literal[False] = False
    ) -> list[Any]: ...
    @overload
    def all_to_all_list(self, pieces: Sequence[Tree], *, out: Tree = None, async_op: Literal[True]) -> Work: ...
    @overload
    def all_to_all_list(self, pieces: Sequence[Tree], *, out: Tree = None, async_op: bool) -> Any: ...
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
    @overload
    def reshard(
        self,
        x: Tree,
        source: Tree = None,
        target: Tree = None,
        *,
        dtype: Any = None,
        out: Tree = None,
        async_op: Literal[False] = False,
    ) -> Any: ...
    @overload
    def reshard(
        self,
        x: Tree,
        source: Tree = None,
        target: Tree = None,
        *,
        dtype: Any = None,
        out: Tree = None,
        async_op: Literal[True],
    ) -> Work: ...
    @overload
    def reshard(
        self, x: Tree, source: Tree = None, target: Tree = None, *, dtype: Any = None, out: Tree = None, async_op: bool
    ) -> Any: ...
    @overload
    def all_gather_object(self, obj: object, *, async_op: Literal[False] = False) -> list[Any]: ...
    @overload
    def all_gather_object(self, obj: object, *, async_op: Literal[True]) -> Work: ...
    @overload
    def all_gather_object(self, obj: object, *, async_op: bool) -> Any: ...
    @overload
    def broadcast_object(self, obj: object, root: int = 0, *, async_op: Literal[False] = False) -> Any: ...
    @overload
    def broadcast_object(self, obj: object, root: int = 0, *, async_op: Literal[True]) -> Work: ...
    @overload
    def broadcast_object(self, obj: object, root: int = 0, *, async_op: bool) -> Any: ...
    @overload
    def barrier(self, *, async_op: Literal[False] = False) -> None: ...
    @overload
    def barrier(self, *, async_op: Literal[True]) -> Work: ...
    @overload
    def barrier(self, *, async_op: bool) -> Any: ...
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
    @overload
    def send(self, x: Tree, to: int | None, tag: int = 0, *, async_op: Literal[False] = False) -> None: ...
    @overload
    def send(self, x: Tree, to: int | None, tag: int = 0, *, async_op: Literal[True]) -> Work: ...
    @overload
    def send(self, x: Tree, to: int | None, tag: int = 0, *, async_op: bool) -> Any: ...
    @overload
    def recv(self, source: int | None, tag: int = 0, *, out: Tree = None, async_op: Literal[False] = False) -> Any: ...
    @overload
    def recv(self, source: int | None, tag: int = 0, *, out: Tree = None, async_op: Literal[True]) -> Work: ...
    @overload
    def recv(self, source: int | None, tag: int = 0, *, out: Tree = None, async_op: bool) -> Any: ...
    @overload
    def sendrecv(
        self,
        x: Tree,
        to: int | None,
        source: int | None,
        tag: int = 0,
        *,
        out: Tree = None,
        async_op: Literal[False] = False,
    ) -> Any: ...
    @overload
    def sendrecv(
        self, x: Tree, to: int | None, source: int | None, tag: int = 0, *, out: Tree = None, async_op: Literal[True]
    ) -> Work: ...
    @overload
    def sendrecv(
        self, x: Tree, to: int | None, source: int | None, tag: int = 0, *, out: Tree = None, async_op: bool
    ) -> Any: ...
