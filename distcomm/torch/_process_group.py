# mypy: disable-error-code="override, assignment"
"""PyTorch's `ProcessGroup` on a distcomm `Group`: each method is one call, with PyTorch's buffers as `out`.

PyTorch looks these methods up by name, from C++ as well, and its versions use different names for some.
"""

from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

import distcomm as dc
from distcomm.public import methods_not_compiled
from distcomm.torch import _reductions as reductions
from distcomm.torch._calls import Options, call, in_profile, plain
from distcomm.torch._work import Work

BACKEND = "distcomm"
DEVICE_TYPES = ["cpu", "cuda"]

_Item = TypeVar("_Item")

# The methods that the backend lacks, each with what to use instead.
LACKING = {
    "recv_anysource": "receiving from any source: pass src",
    "monitored_barrier": "monitored_barrier: use barrier, whose timeout names the missing ranks",
    **dict.fromkeys(("split_group", "merge_remote_group"), "splitting and merging groups: use new_group"),
    **dict.fromkeys(("_start_coalescing", "_end_coalescing"), "coalescing on a device: give _coalescing_manager none"),
    **dict.fromkeys(("reconfigure", "get_reconfigure_handle"), "reconfiguring a group: restart the job"),
    "new_window": "windows for one-sided calls: use send and recv",
    "_add_ephemeral_timeout": "timeouts for one call: use set_timeout",
    **dict.fromkeys(("_set_sequence_number_for_group", "_get_sequence_number_for_group"), "sequence numbers"),
    **dict.fromkeys(
        (
            *("_register_on_completion_hook", "_wait_for_pending_works", "_enable_collectives_timing"),
            *(f"{verb}_{when}_hook" for verb in ("register", "unregister") for when in ("pre", "post", "abort")),
        ),
        "hooks and timing of collectives: use the profiler, or distcomm's trace setting",
    ),
}


class ProcessGroup(dist.ProcessGroup):
    supports_splitting = False
    supports_coalescing = False
    supports_reconfigure = False
    supports_window = False

    def __init__(self, group: dc.Group, store: Store) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        self._group = group
        # FSDP2 orders its streams so that buffers are reused at once, and holding them would raise its peak memory.
        group._calls.gpu.trusts_streams = True
        self._store = store
        self._name = ""
        # DDP's join counts the active ranks with a one-element all-reduce, hands the Work to C++ and drops it.
        # C++ keeps only the base class alive, whose `wait` never returns, so the latest ones are kept here.
        self._join_counts: deque[Work] = deque(maxlen=64)

    # Reductions

    def allreduce(self, tensors: list[Tensor] | Tensor, opts: Options = None) -> Work:
        tensor = tensors if isinstance(tensors, Tensor) else _only(tensors)  # DDP's join passes a bare tensor
        work = self.allreduce_coalesced([tensor], opts)
        if tensor.numel() == 1:
            self._join_counts.append(work)
        return work

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Options = None) -> Work:
        if any(tensor.is_sparse for tensor in tensors):
            return reductions.sum_sparse(self._group, tensors, opts)
        if (op := reductions.op_of(opts)) in reductions.BITWISE:
            return reductions.bitwise(self._group, [tensors] * self._group.size, tensors, opts)
        return reductions.reduce(self._group, "all_reduce", op, tensors, tensors, opts)

    def reduce(self, tensors: list[Tensor], opts: Options) -> Work:
        results = [_only(tensors)] if self._group.rank == opts.rootRank else None
        if (op := reductions.op_of(opts)) in reductions.BITWISE:
            return reductions.bitwise(self._group, self._one_for_root([tensors], opts), results, opts)
        return reductions.reduce(self._group, "reduce", op, tensors, results, opts, root=opts.rootRank)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Options = None) -> Work:
        pieces = [[piece] for piece in _only(inputs)]
        if (op := reductions.op_of(opts)) in reductions.BITWISE:
            return reductions.bitwise(self._group, pieces, outputs, opts)
        return reductions.reduce(self._group, "reduce_scatter_list", op, pieces, outputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Options = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Options = None
    ) -> Work:
        if (op := reductions.op_of(opts)) in reductions.BITWISE:
            cuts = [self._cut(tensor.reshape(-1), []) for tensor in inputs]
            return reductions.bitwise(self._group, list(map(list, zip(*cuts, strict=True))), outputs, opts)
        return reductions.reduce(self._group, "reduce_scatter", op, inputs, outputs, opts, axis=None)

    # Collectives that only move data

    def broadcast(self, tensors: list[Tensor], opts: Options) -> Work:
        tensor = _only(tensors)
        return call(self._group.broadcast, tensor, root=opts.rootRank, out=tensor, opts=opts)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options = None) -> Work:
        return call(self._group.all_gather_list, _only(inputs), out=_only(outputs), opts=opts)

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options = None) -> Work:
        return call(self._group.all_gather_list, inputs, out=outputs, opts=opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Options = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Options = None) -> Work:
        return call(self._group.all_gather, inputs, axis=None, out=outputs, opts=opts)

    def alltoall(self, outputs: list[Any], inputs: list[Any], opts: Options = None) -> Work:
        return call(self._group.all_to_all_list, inputs, out=outputs, opts=opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int], opts: Options = None
    ) -> Work:
        # Piece by piece, so that each of `output_sizes` is checked. Flat, because PyTorch compares only counts.
        pieces = [piece.reshape(-1) for piece in self._cut(input, input_sizes)]
        places = [place.view(-1) for place in self._cut(output, output_sizes)]
        return call(self._group.all_to_all_list, pieces, out=places, opts=opts, results=[output])

    # `Group.gather` and `Group.scatter` keep one joined tensor on the root; PyTorch keeps a list there.

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options) -> Work:
        return self.alltoall(self._list_on_root(outputs, opts), self._one_for_root(inputs, opts), opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Options) -> Work:
        return call(self._group.gather, input, root=opts.rootRank, axis=None, out=output, opts=opts)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Options) -> Work:
        return self.alltoall(self._one_for_root(outputs, opts), self._list_on_root(inputs, opts), opts)

    def barrier(self, opts: Options = None) -> Work:
        with in_profile("barrier", []):
            work = Work(self._group.barrier(async_op=True), [])
        if opts is not None and not opts.asyncOp:
            work.wait(opts.timeout)
        return work

    # Point to point

    def send(self, tensors: list[Tensor], to: int, tag: int) -> Work:
        with in_profile("send", tensors):
            return Work(self._group.send(plain(_only(tensors)), to, tag, async_op=True), tensors)

    def recv(self, tensors: list[Tensor], source: int, tag: int) -> Work:
        with in_profile("recv", tensors):
            return Work(self._group.recv(source, tag, out=plain(_only(tensors)), async_op=True), tensors)

    # Their names in other versions of PyTorch

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single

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

    get_backend = _get_backend

    def set_timeout(self, timeout: timedelta) -> None:
        if timeout <= timedelta(0):
            raise ValueError(f"the timeout is {timeout}, but must be positive")
        self._group._member.presence.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        self._group.close()

    abort = shutdown

    def _cut(self, tensor: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
        whole: Tensor = plain(tensor)
        return whole.split_with_sizes(sizes) if sizes else whole.tensor_split(self._group.size)

    def _list_on_root(self, lists: list[list[Tensor]], opts: Options) -> list[Any]:
        return _only(lists) if self._group.rank == opts.rootRank else [None] * self._group.size

    def _one_for_root(self, tensors: list[_Item], opts: Options) -> list[_Item | None]:
        if not 0 <= opts.rootRank < self._group.size:
            raise ValueError(f"the root is {opts.rootRank}, but the group has {self._group.size} ranks")
        return [_only(tensors) if rank == opts.rootRank else None for rank in range(self._group.size)]


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError(f"the distcomm backend lacks {what}")

    return refuse


for _name, _what in LACKING.items():
    setattr(ProcessGroup, _name, _refusal(_what))
methods_not_compiled(ProcessGroup)


def _only(items: list[_Item]) -> _Item:
    if len(items) != 1:
        raise ValueError(f"the distcomm backend takes one tensor per rank in this call, not {len(items)}")
    return items[0]
