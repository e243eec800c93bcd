"""Cases in which no cached plan applies. For a collective, a key not used before counts as new shapes do."""

from collections.abc import Callable, Sequence
from itertools import count, cycle

import numpy as np

import distcomm as dc
from distcomm.bench import peers
from distcomm.bench.case import Array, Case, Contender, Shape, bus_factor
from distcomm.bench.collectives import Exchange
from distcomm.bench.job import Job
from distcomm.bench.pattern import Pattern

KERNELS: dict[str, tuple[Callable[[list[Array]], Array], Callable[[list[Array]], Array]]] = {
    "concat": (dc.concat, np.concatenate),
    "stack": (dc.stack, np.stack),
    "split": (lambda xs: dc.split(xs[0], 4, axis=1), lambda xs: [part.copy() for part in np.split(xs[0], 4, axis=1)]),
    "tile": (lambda xs: dc.tile(xs[0], (2, 2)), lambda xs: np.tile(xs[0], (2, 2))),
}
_LENGTHS = 600  # more than there are cached plans


def first_call(job: Job, collective: str, shapes: Sequence[Shape]) -> Case:
    exchange, keys = Exchange(job, collective, shapes), count()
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


def first_kernel(job: Job, name: str, tensors: int, width: int) -> Case:
    """A local kernel without `out=`, on `tensors` of `width` columns whose number of rows changes with every call."""
    pattern = Pattern.of_rank(0, 1, "float32")
    latest: list[list[Array]] = []
    longest = [pattern.new((2 * _LENGTHS, width), start) for start in range(tensors)]
    lengths = _LENGTHS + np.random.default_rng(0).permutation(_LENGTHS)
    batches = [[x[:rows] for x in longest] for rows in lengths]

    def contender(title: str, kernel: Callable[[list[Array]], Array]) -> Contender:
        turns = cycle(batches)

        def call() -> Array:
            latest[:] = [next(turns)]
            return kernel(latest[0])

        return Contender(title, call, allocates=True)

    def check(results: Sequence[Array]) -> bool:
        expected = peer(latest[0])
        return np.array_equal(results if isinstance(expected, list) else results[0], expected)

    ours, peer = KERNELS[name]
    nbytes = np.asarray(peer([x[: 3 * _LENGTHS // 2] for x in longest])).nbytes
    return Case([contender("distcomm", ours), contender("numpy", peer)], [], check, nbytes, tensors)
