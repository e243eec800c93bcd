"""Calls off the plainest path, on shapes that are new each time, beside `all_reduce` of the same tensors."""

from collections.abc import Callable
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

import distcomm as dc
from distcomm.bench.case import Array, Case, Contender
from distcomm.bench.job import Job
from distcomm.bench.pattern import Pattern
from distcomm.tensors.trees import leaves, tensors_of

_SHAPES = 600  # more than there are cached plans
_ROWS, _COLUMNS = 8, 4

Tensors = list[Array]
Prepared = Callable[[], Any]


class Irregular(NamedTuple):
    prepare: Callable[[dc.Group, Tensors], Prepared]  # It makes the call's arguments, which is not timed.
    expect: Callable[[list[Tensors], int], Tensors]  # from every rank's tensors and this rank's number


def _tree(xs: list[Any]) -> Any:
    return xs[0] if len(xs) == 1 else xs


def _sums(by_rank: list[Tensors], rank: int) -> Tensors:
    return [sum(xs) for xs in zip(*by_rank, strict=True)]


def _joined(by_rank: list[Tensors], rank: int) -> Tensors:
    return [np.concatenate(xs) for xs in zip(*by_rank, strict=True)]


def _plain(name: str, **options: Any) -> Callable[[dc.Group, Tensors], Prepared]:
    def prepare(world: dc.Group, xs: Tensors) -> Prepared:
        method, x = getattr(world, name), _tree(xs)
        return lambda: method(x, **options)

    return prepare


def _strided_out(world: dc.Group, xs: Tensors) -> Prepared:
    x, out = _tree(xs), _tree([np.empty((len(x), 2 * _COLUMNS), x.dtype)[:, ::2] for x in xs])
    return lambda: world.all_reduce(x, out=out)


def _with_number(world: dc.Group, xs: Tensors) -> Prepared:
    x = [*xs, 1.0]
    return lambda: world.all_reduce(x)


def _broadcast_to_none(world: dc.Group, xs: Tensors) -> Prepared:
    x = None if world.rank else _tree(xs)
    return lambda: world.broadcast(x)


def _sendrecv(world: dc.Group, xs: Tensors) -> Prepared:
    x, after, before = _tree(xs), (world.rank + 1) % world.size, (world.rank - 1) % world.size
    return lambda: world.sendrecv(x, after, before)


def _ragged(world: dc.Group, xs: Tensors) -> Prepared:
    x = _tree([dc.Ragged(x, [0, 1 + world.rank % 2, len(x)]) for x in xs])
    return lambda: world.all_gather(x)


def _pipeline(world: dc.Group, xs: Tensors) -> Prepared:
    pipeline, x = dc.Pipeline(world).repeat(2, axis=0).all_gather(), _tree(xs)
    return lambda: pipeline(x)


def _transposed(by_rank: list[Tensors], rank: int) -> Tensors:
    return [np.concatenate([np.array_split(x, len(xs))[rank] for x in xs], axis=1) for xs in zip(*by_rank, strict=True)]


_ALL_REDUCE = Irregular(_plain("all_reduce"), _sums)
CALLS = {
    "strided out": Irregular(_strided_out, _sums),
    "a Python number": Irregular(_with_number, lambda by_rank, rank: [*_sums(by_rank, rank), len(by_rank)]),
    "broadcast to None": Irregular(_broadcast_to_none, lambda by_rank, rank: by_rank[0]),
    "all_to_all on two axes": Irregular(_plain("all_to_all", concat_axis=1), _transposed),
    "all_gather_list": Irregular(_plain("all_gather_list"), lambda by_rank, rank: leaves(by_rank)),
    "sendrecv": Irregular(_sendrecv, lambda by_rank, rank: by_rank[rank - 1]),
    "all_gather of Ragged": Irregular(_ragged, _joined),
    "repeat then all_gather": Irregular(
        _pipeline, lambda by_rank, rank: [x.repeat(2, axis=0) for x in _joined(by_rank, rank)]
    ),
}


def irregular(job: Job, name: str, tensors: int) -> Case:
    """The first tensor has another shape in every call, which makes the whole plan new."""

    def inputs(rank: int) -> Tensors:
        pattern = Pattern.of_rank(rank, job.size, "float32")
        return [pattern.new((_ROWS + (0 if at else _SHAPES), _COLUMNS), at) for at in range(tensors)]

    def shortened(xs: Tensors, rows: int) -> Tensors:
        return [xs[0][:rows], *xs[1:]]

    by_rank = list(map(inputs, range(job.size)))
    latest: list[Any] = []

    def contender(title: str, kind: Irregular) -> Contender:
        lengths = range(_ROWS, _ROWS + _SHAPES)
        turns = cycle([(kind.prepare(job.world, shortened(by_rank[job.rank], rows)), kind, rows) for rows in lengths])

        def call() -> list[Any]:
            latest[:] = next(turns)
            return [latest[0]()]

        return Contender(title, call, allocates=True)

    def check(results: Any) -> bool:
        _, kind, rows = latest
        expected = kind.expect([shortened(xs, rows) for xs in by_rank], job.rank)
        found = tensors_of(results)
        return len(found) == len(expected) and all(map(np.array_equal, found, expected))

    contenders = contender("distcomm", CALLS[name]), contender("all_reduce", _ALL_REDUCE)
    return Case(contenders, [], check, sum(x.nbytes for x in by_rank[0]), tensors)
