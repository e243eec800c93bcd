"""Cases of `reshard`. The peers have their MPI datatypes and buffers built ahead."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import distcomm as dc
from distcomm.bench.case import Array, Call, Case, Contender, Shape, Skip
from distcomm.bench.job import Job
from distcomm.bench.meters import EXTRA_MEMORY
from distcomm.bench.pattern import Pattern
from distcomm.bench.peers import in_turn
from distcomm.plan.resharding import Survey, describe, lower_tree, state
from distcomm.tensors.view import even_lengths

Cut = tuple[int, Sequence[int]]  # an axis, and the ranks that it is cut among


def _span(extent: int, parts: int, part: int) -> slice:
    """This is DTensor's cut, so that it can compete."""
    length = -(-extent // parts)
    return slice(min(part * length, extent), min((part + 1) * length, extent))


def _along(axis: int, span: slice) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, span)


def _subarray(job: Job, x: Array, axis: int, span: slice) -> Any:
    extents = [span.stop - span.start if at == axis else extent for at, extent in enumerate(x.shape)]
    corner = [span.start * (at == axis) for at in range(x.ndim)]
    datatype = job.mpi.Datatype.fromcode(x.dtype.char).Create_subarray(x.shape, extents, corner).Commit()
    job.cleanup.callback(datatype.Free)
    return datatype


class Move:
    """This rank's pieces of some tensors, before and after. A rank outside a cut has none."""

    def __init__(
        self,
        job: Job,
        shapes: Sequence[Shape],
        source: Cut,
        target: Cut,
        dtype: DTypeLike,
        cast: DTypeLike | None = None,
    ) -> None:
        self.job, self.shapes, self.cuts, self.cast = job, shapes, (source, target), cast
        self.nbytes = sum(map(math.prod, shapes)) * np.dtype(dtype).itemsize
        job.require_memory(6 * self.nbytes // len(source[1]))
        pattern = Pattern.of_rank(0, 1, dtype)
        self.inputs, self._expected = list[Array](), list[Array]()
        for start, shape in enumerate(shapes):
            whole = pattern.new(shape, start)
            for (axis, ranks), pieces in zip(self.cuts, (self.inputs, self._expected), strict=True):
                if job.rank in ranks:
                    pieces.append(whole[_along(axis, _span(shape[axis], len(ranks), ranks.index(job.rank)))].copy())
        self._expected = [each.astype(cast or dtype, copy=False) for each in self._expected]
        self.inputs = [job.device.xp.asarray(x) for x in self.inputs]
        self.outputs = [job.device.xp.asarray(np.empty_like(each)) for each in self._expected]

    def reshard(self) -> Call:
        layouts = [dc.Layout(axis, ranks=ranks) for axis, ranks in self.cuts]
        return partial(self.job.world.reshard, self.inputs or None, *layouts, dtype=self.cast, out=self.outputs or None)

    def case(self, *contenders: Contender) -> Case:
        def check(results: Sequence[Array]) -> bool:
            pairs = zip(results, self._expected, strict=True)
            return all(np.array_equal(self.job.device.to_host(found), expected) for found, expected in pairs)

        floor = self.job.device.plain_copy(self.nbytes // self.job.size)
        return Case(contenders, self.outputs, check, self.nbytes, len(self.shapes), floor=floor)


def _among_all(job: Job, shapes: Sequence[Shape], axes: tuple[int, int], dtype: DTypeLike = "float32") -> Move:
    return Move(job, shapes, (axes[0], range(job.size)), (axes[1], range(job.size)), dtype)


def _alltoallw(job: Job, move: Move) -> Call:
    def parts(x: Array, axis: int) -> list[Any]:
        types = [_subarray(job, x, axis, _span(x.shape[axis], job.size, rank)) for rank in range(job.size)]
        return [x, [1] * job.size, [0] * job.size, types]

    (source, _), (target, _) = move.cuts
    pairs = zip(move.inputs, move.outputs, strict=True)
    return in_turn([partial(job.comm.Alltoallw, parts(x, target), parts(y, source)) for x, y in pairs])


def _redistribute(job: Job, move: Move) -> Call:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    mesh, (source, target) = DeviceMesh.from_group(job.gloo, "cpu"), ([Shard(axis)] for axis, _ in move.cuts)
    wholes = [job.torch.empty(shape, device="meta") for shape in move.shapes]
    tensors = [
        DTensor.from_local(job.as_torch(x), mesh, source, shape=whole.shape, stride=whole.stride())
        for x, whole in zip(move.inputs, wholes, strict=True)
    ]
    return lambda: [x.redistribute(mesh, target).to_local().numpy() for x in tensors]


def transpose(job: Job, shapes: Sequence[Shape], axes: tuple[int, int], dtype: DTypeLike = "float32") -> Case:
    move = _among_all(job, shapes, axes, dtype)
    ours = Contender("distcomm", move.reshard())
    if job.cuda:
        if any(shape[axes[1]] % job.size for shape in shapes):
            raise Skip("needs a number of ranks that divides the columns")
        exchange = partial(job.world.all_to_all, move.inputs, split_axis=axes[1], concat_axis=axes[0], out=move.outputs)
        return move.case(ours, Contender("distcomm all_to_all", exchange))
    return move.case(ours, Contender("mpi4py Alltoallw", _alltoallw(job, move)))


def beside_dtensor(job: Job, shapes: Sequence[Shape]) -> Case:
    if not job.gloo:
        raise Skip("needs PyTorch and gloo")
    move = _among_all(job, shapes, (0, 1))
    peer = Contender("DTensor on gloo", _redistribute(job, move), allocates=True)
    return move.case(Contender("distcomm", move.reshard()), peer)


def first_call(job: Job, shapes: Sequence[Shape]) -> Case:
    """One more tensor, an empty one, has another shape in every call, which makes the whole plan new."""
    move, columns = _among_all(job, shapes, (0, 1)), count(1)

    def call() -> None:
        width = next(columns)
        x, out = [*move.inputs, np.empty((0, width * job.size))], [*move.outputs, np.empty((0, width))]
        job.world.reshard(x, dc.Layout(0), dc.Layout(1), out=out)

    return move.case(Contender("distcomm", call), Contender("distcomm repeated", move.reshard()))


def peak_memory(job: Job, shapes: Sequence[Shape]) -> Case:
    move = _among_all(job, shapes, (0, 1))
    return replace(move.case(Contender("distcomm", move.reshard())), floor=None, meter=EXTRA_MEMORY)


def to_other_ranks(job: Job, shapes: Sequence[Shape]) -> Case:
    """Half of the ranks have float32 rows, and the others want bfloat16 columns."""
    if job.size < 2:
        raise Skip("needs 2 ranks")
    trainers, servers = range(job.size // 2), range(job.size // 2, job.size)
    move = Move(job, shapes, (0, trainers), (1, servers), "float32", np.dtype("bfloat16"))
    side = job.comm.Split(job.rank in trainers)
    listeners = job.comm.Split(job.rank == 0 or job.rank in servers)
    for comm in (side, listeners):
        job.cleanup.callback(comm.Free)
    wide, narrow = (np.empty(max(map(math.prod, shapes)), dtype) for dtype in ("float32", "bfloat16"))
    calls: list[Call] = []
    for at, (rows, columns) in enumerate(shapes):
        whole, cast = (buffer[: rows * columns].reshape(rows, columns) for buffer in (wide, narrow))
        if job.rank in trainers:
            lengths = [whole[_span(rows, len(trainers), rank)].size for rank in trainers]
            calls.append(partial(side.Gatherv, move.inputs[at], (whole, lengths)))
        if job.rank == 0:
            calls.append(partial(np.copyto, cast, whole, "unsafe"))
        if job.rank == 0 or job.rank in servers:
            calls.append(partial(listeners.Bcast, cast.view(np.uint16)))
        if job.rank in servers:
            mine = cast[:, _span(columns, len(servers), servers.index(job.rank))]
            calls.append(partial(np.copyto, move.outputs[at], mine))
    return move.case(Contender("distcomm", move.reshard()), Contender("mpi4py gather, broadcast", in_turn(calls)))


def halos(job: Job, count: int, edge: int, axis: int) -> Case:
    """Each rank has `count` cubes, with a periodic halo of 1 on one axis."""
    shape = tuple(edge + 2 * (at == axis) for at in range(3))
    after, before = (job.rank + 1) % job.size, (job.rank - 1) % job.size
    first, last, low, high = (slice(at, at + 1) for at in (1, edge, 0, edge + 1))

    def field(rank: int, start: int) -> Array:
        return Pattern.of_rank(rank, job.size, "float64").new(shape, start)

    fields = [field(job.rank, start) for start in range(count)]

    def reset() -> None:
        for x in fields:
            x[_along(axis, low)] = x[_along(axis, high)] = np.nan

    def check(results: Sequence[Array]) -> bool:
        inside = slice(first.start, last.stop)
        return all(
            np.array_equal(x[_along(axis, ours)], field(rank, start)[_along(axis, theirs)])
            for start, x in enumerate(results)
            for ours, rank, theirs in ((low, before, last), (inside, job.rank, inside), (high, after, first))
        )

    def shift(x: Array, sent: slice, to: int, received: slice, source: int) -> Call:
        message, room = ([x, 1, _subarray(job, x, axis, span)] for span in (sent, received))
        return partial(job.comm.Sendrecv, message, to, recvbuf=room, source=source)

    shifts = [shift(x, *way) for x in fields for way in ((last, after, low, before), (first, before, high, after))]
    blocks = dc.Layout(axis, halo=1, periodic=True)
    contenders = [
        Contender("distcomm", partial(job.world.reshard, fields, blocks, blocks, out=fields), reset=reset),
        Contender("mpi4py Sendrecv", in_turn(shifts), reset=reset),
    ]
    return Case(contenders, fields, check, 2 * count * edge * edge * 8, count)


def planning(job: Job, shapes: Sequence[Shape], side: int) -> Case:
    """One rank's share of planning a move from the blocks of a square grid to those of its transpose."""
    grid = np.arange(side * side).reshape(side, side)
    source, target = (state("layout", dc.Layout(0, 1, ranks=ranks)) for ranks in (grid, grid.T))

    def block(shape: Shape, place: tuple[int, ...]) -> Shape:
        return tuple(even_lengths(extent, side)[at] for extent, at in zip(shape, place, strict=True))

    inputs: list[Any] = [
        (("x", at), [block(shape, place) for place in np.ndindex(grid.shape)]) for at, shape in enumerate(shapes)
    ]
    survey = Survey(list(range(grid.size)), [describe(source, target)] * grid.size, [[]] * grid.size, inputs)

    def check(results: Sequence[Any]) -> bool:
        return [boxes.shape for boxes in results] == [block(shape, (1, 0)) for shape in shapes]

    lower = partial(lower_tree, survey, 1, [rank // 8 for rank in range(grid.size)])
    return Case([Contender("distcomm", lower, allocates=True)], [], check, 0, len(shapes))
