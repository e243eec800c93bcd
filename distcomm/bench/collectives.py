"""Cases of one fused collective on a list of tensors, cut by numel."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate

import numpy as np
from numpy.typing import DTypeLike

import distcomm as dc
from distcomm.bench import peers
from distcomm.bench.case import Array, Call, Case, Contender, Shape, Skip, bus_factor
from distcomm.bench.job import Job
from distcomm.bench.layouts import laid_out
from distcomm.bench.meters import EXTRA_MEMORY, link_traffic
from distcomm.bench.pattern import Pattern, poison
from distcomm.tensors.view import even_lengths

COLLECTIVES = ("reduce_scatter", "all_gather", "all_reduce")


class Exchange:
    """The inputs, outputs and right answer of a collective on this rank. Every tensor is its own allocation."""

    def __init__(
        self, job: Job, collective: str, shapes: Sequence[Shape], dtype: DTypeLike = "float32", in_place: bool = False
    ) -> None:
        self.job, self.collective = job, collective
        counts = [math.prod(shape) for shape in shapes]
        self.nbytes = sum(counts) * np.dtype(dtype).itemsize
        job.require_memory(self.nbytes * (1 if in_place else 6))  # with the floor's and the peers' buffers
        cuts = [even_lengths(count, job.size) for count in counts]
        starts = list(accumulate(counts[:-1], initial=0))
        wholes = starts, [np.empty(shape, dtype) for shape in shapes]
        shards = (
            [start + sum(cut[: job.rank]) for start, cut in zip(starts, cuts, strict=True)],
            [
                peers.carve(whole.reshape(-1), cut)[job.rank] if in_place else np.empty(cut[job.rank], dtype)
                for whole, cut in zip(wholes[1], cuts, strict=True)
            ],
        )
        if collective == "all_gather":  # each rank holds its own stretch of one pattern
            self._given = self._wanted = Pattern.of_rank(0, 1, dtype)
            given, wanted = shards, wholes
        else:
            self._given, self._wanted = Pattern.of_rank(job.rank, job.size, dtype), Pattern.of_sum(job.size, dtype)
            given, wanted = wholes, shards
        if collective == "all_reduce":
            wanted = wholes if in_place else (starts, [np.empty(shape, dtype) for shape in shapes])
        (self._input_starts, self.inputs), (self._output_starts, self.outputs) = given, wanted
        self.write_inputs(self.inputs)
        self.inputs, self.outputs = ([job.device.xp.asarray(x) for x in side] for side in (self.inputs, self.outputs))

    def write_inputs(self, arrays: Sequence[Array]) -> None:
        for array, start in zip(arrays, self._input_starts, strict=True):
            self._given.fill(array, start)

    def restart_in_place(self) -> None:
        for output in self.outputs:
            poison(output)
        self.write_inputs(self.outputs if self.collective == "all_reduce" else self.inputs)

    def check(self, results: Sequence[Array]) -> bool:
        return all(
            result.size == output.size and self._wanted.matches(self.job.device.to_host(result), start)
            for result, output, start in zip(results, self.outputs, self._output_starts, strict=True)
        )

    def case(self, *contenders: Contender, floor: bool = True) -> Case:
        factor = bus_factor(self.collective, self.job.size)
        least = self._floor(round(self.nbytes * factor)) if floor else None
        return Case(contenders, self.outputs, self.check, self.nbytes, len(self.inputs), factor, least)

    def _floor(self, bus_bytes: int) -> Call:
        job = self.job
        if job.hosts == 1:
            return job.device.plain_copy(self.nbytes)
        sent, received = np.ones(bus_bytes, np.uint8), np.ones(bus_bytes, np.uint8)
        after, before = (job.rank + 1) % job.size, (job.rank - 1) % job.size
        return partial(job.comm.Sendrecv, sent, after, recvbuf=received, source=before)


def as_written(
    world: dc.Group, collective: str, inputs: list[Array], outputs: list[Array] | None, bound: bool = False
) -> Call:
    """The call as a user writes it: a single tensor is passed bare."""
    x, out = (inputs[0], outputs and outputs[0]) if len(inputs) == 1 else (inputs, outputs)
    if bound:
        arguments = {} if collective == "all_reduce" else {"axis": None}
        step: Call = getattr(dc.Pipeline(world), collective)(**arguments).bind(x, out=out)
        return step
    method = getattr(world, collective)
    if collective == "all_reduce":
        return lambda: method(x, out=out)
    return lambda: method(x, axis=None, out=out)


def _per_tensor(
    job: Job, collective: str, inputs: list[Array], outputs: list[Array], allocates: bool = False
) -> Contender:
    work = job, collective, inputs, outputs
    if job.cuda:
        return Contender("mpi4py pinned per tensor", peers.through_pinned(*work, False, allocates), allocates)
    return Contender(
        "mpi4py per tensor", (peers.per_tensor_allocating if allocates else peers.per_tensor)(*work), allocates
    )


def _concatenated(job: Job, collective: str, inputs: list[Array], outputs: list[Array]) -> Contender:
    work = job, collective, inputs, outputs
    if job.cuda:
        return Contender("mpi4py pinned concatenated", peers.through_pinned(*work, fused=True))
    return Contender("mpi4py concatenated", peers.concatenated(*work))


def _on_torch_tensors(exchange: Exchange) -> Iterator[Contender]:
    """gloo and DeepSpeed, where they can do the work."""
    job, inputs, outputs = exchange.job, exchange.inputs, exchange.outputs
    reset = exchange.restart_in_place if exchange.collective == "all_reduce" else None
    if coalesced := peers.gloo_coalesced(job, exchange.collective, inputs, outputs):
        yield Contender("gloo coalesced", coalesced, reset=reset)
        if reset and len(inputs) > 1:
            yield Contender("gloo per tensor", peers.torch_all_reduces(job, job.gloo, outputs), reset=reset)
    if reset and job.deepspeed and inputs[0].dtype.name in job.deepspeed.dtypes:
        yield Contender("DeepSpeed per tensor", job.deepspeed.per_tensor(outputs), reset=reset)
        if len(inputs) > 1:
            yield Contender("DeepSpeed concatenated", job.deepspeed.concatenated(inputs, outputs))


def ordinary(
    job: Job,
    collective: str,
    shapes: Sequence[Shape],
    dtype: DTypeLike = "float32",
    bound: bool = False,
    torch_peers: bool = True,
) -> Case:
    exchange = Exchange(job, collective, shapes, dtype)
    work = job, collective, exchange.inputs, exchange.outputs
    contenders = [Contender("distcomm", as_written(job.world, *work[1:], bound)), _per_tensor(*work)]
    if len(shapes) > 1:
        contenders.append(_concatenated(*work))
    if torch_peers and not job.cuda:
        contenders += _on_torch_tensors(exchange)
    return exchange.case(*contenders)


def strided(job: Job, collective: str, layout: str, rows: int, columns: int) -> Case:
    exchange = Exchange(job, collective, [(rows * job.size, columns)])
    view = laid_out(exchange.inputs[0].reshape(-1, columns), layout)
    return exchange.case(
        Contender("distcomm", as_written(job.world, collective, [view], exchange.outputs)),
        _per_tensor(job, collective, [view], exchange.outputs),
    )


def allocating(job: Job, collective: str, shapes: Sequence[Shape]) -> Case:
    exchange = Exchange(job, collective, shapes)
    return exchange.case(
        Contender("distcomm", as_written(job.world, collective, exchange.inputs, None), allocates=True),
        _per_tensor(job, collective, exchange.inputs, exchange.outputs, allocates=True),
    )


def peak_memory(job: Job, collective: str, shapes: Sequence[Shape], transport: str, in_place: bool) -> Case:
    if transport == "shm" and job.hosts > 1:
        raise Skip("needs all ranks on one host")
    exchange = Exchange(job, collective, shapes, in_place=in_place)
    dc.init().close()  # frees the groups of earlier cases now, or that would hide as much growth

    @cache
    def on_new_group() -> Call:  # opened inside the first call, so that the meter sees the transport's buffers
        world = job.cleanup.enter_context(dc.init(transport=transport))
        return as_written(world, collective, exchange.inputs, exchange.outputs)

    ours = Contender("distcomm", lambda: on_new_group()(), reset=exchange.restart_in_place if in_place else None)
    return replace(exchange.case(ours, floor=False), meter=EXTRA_MEMORY)


def between_hosts(job: Job, collective: str, shapes: Sequence[Shape]) -> Case:
    if job.hosts == 1:
        raise Skip("needs several hosts")
    case = ordinary(job, collective, shapes)
    # Every element must reach, or be summed from, each host but its own; all_reduce does both.
    least = case.nbytes * bus_factor(collective, job.hosts) * job.hosts
    return replace(case, meter=link_traffic(job.comm, job.world.local_rank == 0, least))


def torch_lists(job: Job, collective: str, shapes: Sequence[Shape]) -> Case:
    job.require_torch()
    exchange = Exchange(job, collective, shapes)
    inputs, outputs = ([job.as_torch(x) for x in side] for side in (exchange.inputs, exchange.outputs))
    return exchange.case(
        Contender("distcomm", as_written(job.world, collective, inputs, outputs)),
        Contender("distcomm on NumPy", as_written(job.world, collective, exchange.inputs, exchange.outputs)),
    )


def torch_buckets(job: Job, shapes: Sequence[Shape]) -> Case:
    job.require_torch()
    exchange = Exchange(job, "all_reduce", shapes, in_place=True)
    return exchange.case(
        *(
            Contender(name, peers.torch_all_reduces(job, group, exchange.outputs), reset=exchange.restart_in_place)
            for name, group in job.process_groups().items()
        )
    )
