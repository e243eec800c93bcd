# mypy: disable-error-code="override, assignment"
"""PyTorch's `ProcessGroup` on a distcomm `Group`: each method is one call, with PyTorch's buffers as `out`.

PyTorch looks these methods up by name, from C++ as well, and 2.11 and 2.13 use different names for some.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import distcomm as dc
from distcomm.torch._work import Work

BACKEND = "distcomm"
DEVICE_TYPES = ["cpu", "cuda"]

_Item = TypeVar("_Item")
_Options = Any  # AllreduceOptions, BroadcastOptions and so on; `None` where PyTorch's defaults are meant
_OP_NAMES = {"AVG": "mean", "PRODUCT": "prod", "PREMUL_SUM": "sum"}


class ProcessGroup(dist.ProcessGroup):
    supports_splitting = False
    supports_coalescing = False

    def __init__(self, group: dc.Group, store: Store) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        self._group = group
        self._store = store
        self._name = ""
        # DDP's join counts the active ranks with a one-element all-reduce, hands the Work to C++ and drops it.
        # C++ keeps only the base class alive, whose `wait` never returns, so the latest ones are kept here.
        self._join_counts: deque[Work] = deque(maxlen=64)

    # Reductions

    def allreduce(self, tensors: list[Tensor] | Tensor, opts: _Options = None) -> Work:
        tensor = tensors if isinstance(tensors, Tensor) else _only(tensors)  # DDP's join passes a bare tensor
        work = self.allreduce_coalesced([tensor], opts)
        if tensor.shape == (1,):
            self._join_counts.append(work)
        return work

    def allreduce_coalesced(self, tensors: list[Tensor], opts: _Options = None) -> Work:
        return _call(self._group.all_reduce, *_terms(tensors, opts), out=tensors, opts=opts)

    def reduce(self, tensors: list[Tensor], opts: _Options) -> Work:
        out = _only(tensors)
        return _call(self._group.reduce, *_terms(out, opts), root=opts.rootRank, out=out, opts=opts)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: _Options = None) -> Work:
        return _call(self._group.reduce_scatter_list, *_terms(_only(inputs), opts), out=_only(outputs), opts=opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: _Options = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: _Options = None
    ) -> Work:
        return _call(self._group.reduce_scatter, *_terms(inputs, opts), axis=None, out=outputs, opts=opts)

    # Collectives that only move data

    def broadcast(self, tensors: list[Tensor], opts: _Options) -> Work:
        tensor = _only(tensors)
        return _call(self._group.broadcast, tensor, root=opts.rootRank, out=tensor, opts=opts)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: _Options = None) -> Work:
        return _call(self._group.all_gather_list, _only(inputs), out=_only(outputs), opts=opts)

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: _Options = None) -> Work:
        return _call(self._group.all_gather_list, inputs, out=outputs, opts=opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: _Options = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: _Options = None) -> Work:
        return _call(self._group.all_gather, inputs, axis=None, out=outputs, opts=opts)

    def alltoall(self, outputs: list[Any], inputs: list[Any], opts: _Options = None) -> Work:
        return _call(self._group.all_to_all_list, inputs, out=outputs, opts=opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int], opts: _Options = None
    ) -> Work:
        # Piece by piece, so that each of `output_sizes` is checked. Flat, because PyTorch compares only counts.
        pieces = [piece.reshape(-1) for piece in self._cut(input, input_sizes)]
        places = [place.view(-1) for place in self._cut(output, output_sizes)]
        return _call(self._group.all_to_all_list, pieces, out=places, opts=opts, results=[output])

    # `Group.gather` and `Group.scatter` keep one joined tensor on the root; PyTorch keeps a list there.

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: _Options) -> Work:
        return self.alltoall(self._list_on_root(outputs, opts), self._one_for_root(inputs, opts), opts)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: _Options) -> Work:
        return self.alltoall(self._one_for_root(outputs, opts), self._list_on_root(inputs, opts), opts)

    def barrier(self, opts: _Options = None) -> Work:
        work = Work(self._group.barrier(async_op=True), [])
        if opts is not None and not opts.asyncOp:
            work.wait(opts.timeout)
        return work

    # Point to point

    def send(self, tensors: list[Tensor], to: int, tag: int) -> Work:
        return Work(self._group.send(_plain(_only(tensors)), to, tag, async_op=True), tensors)

    def recv(self, tensors: list[Tensor], source: int, tag: int) -> Work:
        return Work(self._group.recv(source, tag, out=_plain(_only(tensors)), async_op=True), tensors)

    # PyTorch 2.11's names

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # What is lacking

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> NoReturn:
        raise NotImplementedError("the distcomm backend cannot receive from any source: pass src")

    def _start_coalescing(self, device: torch.device) -> NoReturn:
        raise NotImplementedError("the distcomm backend coalesces only if _coalescing_manager is given no device")

    # What the base class would ask of a C++ backend, which this group does not have

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def get_group_store(self) -> Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(name) for name in DEVICE_TYPES]

    def _get_backend(self, device: torch.device) -> Self:
        return self

    def shutdown(self) -> None:
        self._group.close()

    abort = shutdown

    def _cut(self, tensor: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
        plain: Tensor = _plain(tensor)
        return plain.split_with_sizes(sizes) if sizes else plain.tensor_split(self._group.size)

    def _list_on_root(self, lists: list[list[Tensor]], opts: _Options) -> list[Any]:
        return _only(lists) if self._group.rank == opts.rootRank else [None] * self._group.size

    def _one_for_root(self, tensors: list[Tensor], opts: _Options) -> list[Tensor | None]:
        if not 0 <= opts.rootRank < self._group.size:
            raise ValueError(f"the root is {opts.rootRank}, but the group has {self._group.size} ranks")
        return [_only(tensors) if rank == opts.rootRank else None for rank in range(self._group.size)]


def _call(
    collective: Callable[..., Any],
    x: Any,
    *args: str,
    out: Any,
    opts: _Options,
    results: list[Tensor] | None = None,
    **kwargs: int | None,
) -> Work:
    async_op = opts is None or opts.asyncOp
    pending = collective(_plain(x), *args, out=_plain(out), async_op=async_op, **kwargs)
    return Work(pending if async_op else None, results or _leaves(out))


def _terms(tree: Any, opts: _Options) -> tuple[Any, str]:
    """What to reduce, and the op's name. `Group` refuses the names that it lacks, and tells the peers."""
    if opts is None:
        return tree, "sum"
    name = opts.reduceOp.op.name
    if name == "PREMUL_SUM":
        _, factor = opts.reduceOp.__getstate__()  # 2.11 has no `factor` attribute
        tree = _map(lambda tensor: torch.mul(tensor, _as_scalar(factor), out=torch.empty_like(tensor)), _plain(tree))
    return tree, _OP_NAMES.get(name, name.lower())


def _as_scalar(factor: float | Tensor) -> float | Tensor:
    return factor.reshape(()) if isinstance(factor, Tensor) else factor


def _plain(tree: Any) -> Any:
    """The same memory, hidden from autograd.

    PyTorch's own backends accept tensors that require grad and leave version counters alone. Scripts rely on
    both, hence `data`, not `detach`. A functional collective's lazy result has no memory until it is waited for.
    """
    return _map(lambda tensor: (tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor).data, tree)


def _map(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    return None if tree is None else [_map(function, item) for item in tree]


def _leaves(tree: Any) -> list[Tensor]:
    return [tree] if isinstance(tree, Tensor) else [leaf for item in tree or () for leaf in _leaves(item)]


def _only(items: list[_Item]) -> _Item:
    if len(items) != 1:
        raise ValueError(f"the distcomm backend takes one tensor per rank in this call, not {len(items)}")
    return items[0]
