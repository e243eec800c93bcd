"""Cases in which no cached plan applies. Each call's tree has a key not used before, which counts as new shapes do."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from distcomm.bench import peers
from distcomm.bench.case import Array, Case, Contender, Shape, bus_factor
from distcomm.bench.collectives import Exchange
from distcomm.bench.job import Job
from distcomm.bench.pattern import Pattern


def first_call(job: Job, collective: str, shapes: Sequence[Shape], in_full: bool = False) -> Case:
    """`in_full` makes the key a tuple, which no blueprint takes."""
    exchange, numbers = Exchange(job, collective, shapes), count()
    keys = zip(numbers) if in_full else numbers
    x, out = (side[0] if len(shapes) == 1 else side for side in (exchange.inputs, exchange.outputs))
    method = getattr(job.world, collective)

    def call() -> None:
        key = next(keys)
        if collective == "all_reduce":
            method({key: x}, out={key: out})
        else:
            method({key: x}, axis=None, out={key: out})

    peer = peers.per_tensor(job, collective, exchange.inputs, exchange.outputs)
    return exchange.case(Contender("distcomm", call), Contender("mpi4py per tensor", peer))


def unknown_lengths(job: Job, collective: str, length: int) -> Case:
    """An all_gather or all_to_all with results of about `length`, to which no rank knows what the others bring."""
    rank, size, comm, keys = job.rank, job.size, job.comm, count()
    gathers = collective == "all_gather"
    mean = length // size
    counts = np.random.default_rng(0).integers(mean // 2, 3 * mean // 2, (size, 1 if gathers else size))
    inputs = [Pattern.of_rank(sender, size, "float32").new((int(row.sum()),)) for sender, row in enumerate(counts)]
    pieces = inputs if gathers else [peers.carve(x, row)[rank] for x, row in zip(inputs, counts, strict=True)]
    x, expected = inputs[rank], np.concatenate(pieces)
    told, heard, sizes = counts[rank], np.empty(size, counts.dtype), counts[rank].tolist()

    def ours() -> Array:
        key = next(keys)
        return (job.world.all_gather({key: x}) if gathers else job.world.all_to_all({key: x}, sizes=sizes))[key]

    def peer() -> Array:
        (comm.Allgather if gathers else comm.Alltoall)(told, heard)
        lengths = heard.tolist()
        result = np.empty(sum(lengths), np.float32)
        comm.Allgatherv(x, (result, lengths)) if gathers else comm.Alltoallv((x, sizes), (result, lengths))
        return result

    contenders = Contender("distcomm", ours, allocates=True), Contender("mpi4py, lengths first", peer, allocates=True)
    return Case(
        contenders,
        outputs=[],
        check=lambda results: np.array_equal(results[0], expected),
        nbytes=expected.nbytes,
        bus_factor=bus_factor(collective, size),
    )
