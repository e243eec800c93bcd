"""The fastest plain ways to do a fused collective with mpi4py and with gloo.

Each function builds its buffers, views and buffer specifications ahead of the call that it returns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from distcomm.bench.case import Array, Call
from distcomm.bench.pattern import as_bytes
from distcomm.tensors.view import even_lengths

if TYPE_CHECKING:
    from distcomm.bench.job import Job

GLOO_SUMS = {"float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64"}


def carve(flat: Array, lengths: Sequence[int]) -> list[Array]:
    return [flat[end - length : end] for length, end in zip(lengths, accumulate(lengths), strict=True)]


def in_turn(calls: Sequence[Call]) -> Call:
    def run() -> None:
        for call in calls:
            call()

    return calls[0] if len(calls) == 1 else run


def copies(targets: Sequence[Array], sources: Sequence[Array]) -> Call:
    pairs = list(zip(targets, sources, strict=True))

    def run() -> None:
        for target, source in pairs:
            target[...] = source  # less overhead than np.copyto

    return run


@cache
def _sum_of(mpi: Any, dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """The MPI datatype and op that add `dtype`."""
    if dtype == np.bool_:
        return mpi.UINT8_T, mpi.BOR  # vectorised, which LOR is not
    if dtype.name not in ("float16", "bfloat16") and not dtype.name.startswith("float8"):
        return mpi.Datatype.fromcode(dtype.char), mpi.SUM

    def add(incoming: Any, running: Any, _datatype: Any) -> None:
        total = np.frombuffer(running, dtype)
        np.add(np.frombuffer(incoming, dtype), total, out=total)

    return mpi.Datatype.fromcode(f"u{dtype.itemsize}"), mpi.Op.Create(add, commute=True)


def _mpi_parts(
    job: Job, collective: str, send: Array | None, dtype: np.dtype[Any], lengths: list[int]
) -> tuple[Callable[..., None], Any, tuple[Any, ...], tuple[Any, ...]]:
    """The method, its send buffer, what describes its receive buffer, and its remaining arguments.

    `lengths` are the ranks' shards of the whole, and `send=None` is in place.
    """
    mpi, comm, even = job.mpi, job.comm, len(set(lengths)) == 1
    datatype, op = _sum_of(mpi, dtype)
    source = mpi.IN_PLACE if send is None else (mpi.buffer(as_bytes(send)), datatype)
    if collective == "all_reduce":
        return comm.Allreduce, source, (datatype,), (op,)
    if collective == "reduce_scatter" and even:
        return comm.Reduce_scatter_block, source, (datatype,), (op,)
    if collective == "reduce_scatter":
        return comm.Reduce_scatter, source, (datatype,), (lengths, op)
    if even:
        return comm.Allgather, source, (datatype,), ()
    return comm.Allgatherv, source, (lengths, datatype), ()


def _mpi_call(job: Job, collective: str, send: Array | None, receive: Array, lengths: list[int]) -> Call:
    method, source, description, rest = _mpi_parts(job, collective, send, receive.dtype, lengths)
    return partial(method, source, (job.mpi.buffer(as_bytes(receive)), *description), *rest)


def per_tensor(job: Job, collective: str, inputs: Sequence[Array], outputs: Sequence[Array]) -> Call:
    calls = []
    for source, target in zip(inputs, outputs, strict=True):
        lengths = even_lengths(max(source.size, target.size), job.size)
        if source.flags.c_contiguous:
            calls.append(_mpi_call(job, collective, source, target, lengths))
            continue
        # MPI needs a dense copy. Where the output has room for it, that saves MPI's own copy.
        if collective == "reduce_scatter":
            send = dense = np.empty(source.size, source.dtype)
        else:
            flat = target.reshape(-1)
            send, dense = None, flat if collective == "all_reduce" else carve(flat, lengths)[job.rank]
        calls.append(partial(np.copyto, dense.reshape(source.shape), source))
        calls.append(_mpi_call(job, collective, send, target, lengths))
    return in_turn(calls)


def per_tensor_allocating(job: Job, collective: str, inputs: Sequence[Array], like: Sequence[Array]) -> Call:
    dtype = inputs[0].dtype
    steps = [
        (y.shape, *_mpi_parts(job, collective, x, dtype, even_lengths(max(x.size, y.size), job.size)))
        for x, y in zip(inputs, like, strict=True)
    ]

    def run() -> list[Array]:
        results = []
        for shape, method, source, description, rest in steps:
            results.append(result := np.empty(shape, dtype))
            method(source, (result, *description), *rest)
        return results

    return run


def _fusion_buffer(
    job: Job, collective: str, inputs: Sequence[Array], outputs: Sequence[Array], empty: Callable[..., Array]
) -> tuple[list[Array], Array, Call, Array, list[Array]]:
    """Pieces to copy in, the buffer they fill, the MPI call, the buffer it fills, and the pieces to copy out to."""
    inputs, outputs = [x.reshape(-1) for x in inputs], [x.reshape(-1) for x in outputs]
    wholes = outputs if collective == "all_gather" else inputs
    buffer = empty(sum(x.size for x in wholes), inputs[0].dtype)
    if collective == "all_reduce":
        return inputs, buffer, _mpi_call(job, collective, None, buffer, []), buffer, outputs
    by_rank = list(zip(*(carve(x, even_lengths(x.size, job.size)) for x in wholes), strict=True))
    lengths = [sum(piece.size for piece in pieces) for pieces in by_rank]
    pieces = [piece for pieces in by_rank for piece in pieces]
    if collective == "all_gather":
        mine = carve(buffer, lengths)[job.rank]
        return inputs, mine, _mpi_call(job, collective, None, buffer, lengths), buffer, pieces
    mine = empty(lengths[job.rank], buffer.dtype)
    return pieces, buffer, _mpi_call(job, collective, buffer, mine, lengths), mine, outputs


def concatenated(job: Job, collective: str, inputs: Sequence[Array], outputs: Sequence[Array]) -> Call:
    sources, packed, exchange, received, targets = _fusion_buffer(job, collective, inputs, outputs, np.empty)
    unpack = copies(targets, carve(received, [x.size for x in targets]))
    return in_turn([partial(np.concatenate, sources, out=packed), exchange, unpack])


def _to_pinned(job: Job, inputs: Sequence[Array], sends: Sequence[Array]) -> Call:
    """Downloads GPU tensors and waits for that. A strided one is made dense on the GPU first."""
    calls = []
    for x, send in zip(inputs, sends, strict=True):
        dense = job.device.xp.ascontiguousarray(x)
        calls += [] if x.flags.c_contiguous else [copies([dense], [x])]
        calls.append(partial(dense.data.copy_to_host_async, send.ctypes.data, x.nbytes))
    return job.device.finished(in_turn(calls))


def through_pinned(
    job: Job, collective: str, inputs: Sequence[Array], outputs: Sequence[Array], fused: bool, allocates: bool = False
) -> Call:
    """GPU tensors by way of pinned host memory, with one MPI call if `fused`, else one per tensor."""
    from cupyx import empty_pinned

    if fused:
        inputs, packed, exchange, received, outputs = _fusion_buffer(job, collective, inputs, outputs, empty_pinned)
        sends, receives = carve(packed, [x.size for x in inputs]), carve(received, [x.size for x in outputs])
    else:
        sends, receives = ([empty_pinned(x.size, x.dtype) for x in side] for side in (inputs, outputs))
        exchange = per_tensor(job, collective, sends, receives)
    # The copies take bare addresses; `exchange` is what keeps the pinned arrays alive.
    down, sources = _to_pinned(job, inputs, sends), [(y.ctypes.data, y.nbytes) for y in receives]
    if not allocates:
        up = [partial(x.data.copy_from_host_async, *source) for x, source in zip(outputs, sources, strict=True)]
        return in_turn([down, exchange, *up])
    empties = [partial(job.device.xp.empty, x.shape, x.dtype) for x in outputs]

    def run() -> list[Array]:
        down()
        exchange()
        results = [empty() for empty in empties]
        for result, source in zip(results, sources, strict=True):
            result.data.copy_from_host_async(*source)
        return results

    return run


def gloo_coalesced(job: Job, collective: str, inputs: Sequence[Array], outputs: Sequence[Array]) -> Call | None:
    """None where gloo cannot do the work. Its all_reduce is in place on `outputs`, and is spared the copy in."""
    wholes = outputs if collective == "all_gather" else inputs
    if collective != "all_reduce" and any(x.size % job.size for x in wholes):
        return None
    if (collective != "all_gather" and inputs[0].dtype.name not in GLOO_SUMS) or not job.gloo:
        return None
    flatten = as_bytes if collective == "all_gather" else np.ravel
    sources, targets = ([job.as_torch(flatten(x)) for x in side] for side in (inputs, outputs))
    if collective == "reduce_scatter":
        start = partial(job.gloo.reduce_scatter_tensor_coalesced, targets, sources)
    elif collective == "all_gather":
        start = partial(job.gloo.allgather_into_tensor_coalesced, targets, sources)
    else:  # coalescing copies, which a single tensor does not need
        start = partial(job.gloo.allreduce_coalesced if len(targets) > 1 else job.gloo.allreduce, targets)
    return lambda: start().wait()


def torch_all_reduces(job: Job, group: Any, arrays: Sequence[Array]) -> Call:
    """In place and one per tensor, all started before any is waited for, as DDP does."""
    starts = [partial(job.dist.all_reduce, job.as_torch(x), group=group, async_op=True) for x in arrays]

    def run() -> None:
        for work in [start() for start in starts]:
            work.wait()

    return run
