"""Cases of a local stage fused with a collective, beside the same two calls made separately."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import distcomm as dc
from distcomm.bench.case import Array, Case, Contender, Shape, bus_factor
from distcomm.bench.job import Job
from distcomm.bench.kernels import equal
from distcomm.bench.meters import EXTRA_MEMORY
from distcomm.bench.pattern import Pattern


@dataclass(frozen=True)
class Chain:
    """Two stages, each a name and its arguments, with about 64 MB between them."""

    first: tuple[str, dict[str, Any]]
    second: tuple[str, dict[str, Any]]
    shapes: Callable[[int], list[Shape]]  # of each rank's input, given the number of ranks
    reference: Callable[[Sequence[Any], int], Any]  # from every rank's input and this rank's number


def _shard(x: Array, axis: int, ranks: int, rank: int) -> Array:
    return np.array_split(x, ranks, axis)[rank]


CHAINS = {
    "repeat then all_to_all": Chain(
        ("repeat", {"count": 4, "axis": 2}),
        ("all_to_all", {"split_axis": 2, "concat_axis": 1}),
        lambda ranks: [(2, 2048, 8, 128)],
        lambda xs, rank: np.concatenate([_shard(x.repeat(4, 2), 2, len(xs), rank) for x in xs], 1),
    ),
    "concat then reduce_scatter": Chain(
        ("concat", {"axis": 1}),
        ("reduce_scatter", {"axis": 0}),
        lambda ranks: [(4096, 1024)] * 4,
        lambda xs, rank: sum(_shard(np.concatenate(x, 1), 0, len(xs), rank) for x in xs),
    ),
    "all_gather then split": Chain(
        ("all_gather", {"axis": 0}),
        ("split", {"num_or_sections": 4, "axis": 1}),
        lambda ranks: [(4096 // ranks, 4096)],
        lambda xs, rank: np.split(np.concatenate(xs), 4, 1),
    ),
    "all_reduce then unstack": Chain(
        ("all_reduce", {}),
        ("unstack", {"axis": 1}),
        lambda ranks: [(4096, 4, 1024)],
        lambda xs, rank: list(np.moveaxis(np.sum(xs, 0), 1, 0)),
    ),
}


def _as_list(tree: Any) -> list[Array]:
    return tree if isinstance(tree, list) else [tree]


def fused(job: Job, chain: Chain) -> Case:
    def input_of(rank: int) -> Any:
        pattern = Pattern.of_rank(rank, job.size, "float32")
        xs = [pattern.new(shape, start) for start, shape in enumerate(chain.shapes(job.size))]
        return xs if len(xs) > 1 else xs[0]

    job.require_memory((job.size + 8) * 2**26)
    x = input_of(job.rank)
    expected = _as_list(chain.reference([input_of(rank) for rank in range(job.size)], job.rank))
    (first_name, first_arguments), (second_name, second_arguments) = chain.first, chain.second
    collective = second_name if hasattr(dc, first_name) else first_name
    first, second = (getattr(job.world if name == collective else dc, name) for name in (first_name, second_name))
    between = first(x, **first_arguments)
    out = second(between, **second_arguments)
    pipeline = getattr(getattr(dc.Pipeline(job.world), first_name)(**first_arguments), second_name)(**second_arguments)

    def separately() -> None:
        second(first(x, out=between, **first_arguments), out=out, **second_arguments)

    return Case(
        [Contender("distcomm", lambda: pipeline(x, out=out)), Contender("separate calls", separately)],
        _as_list(out),
        lambda results: equal(job, results, expected),
        between.nbytes,
        bus_factor=bus_factor(collective, job.size),
        floor=job.device.plain_copy(between.nbytes),
        meter=EXTRA_MEMORY,
    )
