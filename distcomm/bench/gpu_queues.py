"""GPU cases in which the host runs ahead of the device, as it does in a training loop. They time themselves."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count, cycle
from typing import Any

import numpy as np

import distcomm as dc
from distcomm.bench import peers
from distcomm.bench.case import Array, Call, Case, Contender, Shape, bus_factor
from distcomm.bench.collectives import Exchange, as_written
from distcomm.bench.job import Job
from distcomm.bench.pattern import Pattern

_CALLS = 20  # in a row
_KERNEL_SECONDS = 0.01
_SPIN = 'extern "C" __global__ void spin(long long n) { long long t = clock64(); while (clock64() - t < n); }'
_LENGTHS = 600  # There are fewer cached plans than this.


def _in_a_row(call: Call, before: Call = lambda: None, after: Call = lambda: None) -> Call:
    """Gives the seconds of each call, including a share of `after`."""

    def timed() -> float:
        before()
        start = time.perf_counter()
        for _ in range(_CALLS):
            call()
        after()
        return (time.perf_counter() - start) / _CALLS

    return timed


def _contenders(exchange: Exchange, timed: Callable[[Call], Call]) -> Iterator[Contender]:
    job, collective = exchange.job, exchange.collective
    yield Contender("distcomm", timed(as_written(job.world, collective, exchange.inputs, exchange.outputs)))
    for name, group in (("NCCL", job.nccl), ("gloo", job.gloo)):
        if group and collective == "all_reduce" and len(exchange.inputs) == 1:
            reduce = peers.torch_all_reduces(job, group, exchange.outputs)

            def copy_and_reduce(reduce: Call = reduce) -> None:  # PyTorch reduces only in place.
                exchange.outputs[0][...] = exchange.inputs[0]
                reduce()

            yield Contender(name, timed(copy_and_reduce))


def behind_a_kernel(job: Job, shapes: Sequence[Shape]) -> Case:
    """The time for which an all_reduce keeps the host, while the GPU is busy with earlier work."""
    exchange, cupy = Exchange(job, "all_reduce", shapes), job.device.xp
    cycles = np.int64(_KERNEL_SECONDS * cupy.cuda.Device().attributes["ClockRate"] * 1000)
    spin = cupy.RawKernel(_SPIN, "spin")

    def keep_busy() -> None:
        spin((1,), (1,), (cycles,))
        job.world.barrier()

    contenders = _contenders(exchange, lambda call: _in_a_row(call, before=keep_busy))
    return replace(exchange.case(*contenders, floor=False), self_timed=True, bus_factor=None)


def back_to_back(job: Job, collective: str, shapes: Sequence[Shape]) -> Case:
    """The time of each of many calls, until the GPU has finished the last."""
    exchange, synchronize = Exchange(job, collective, shapes), job.device.xp.cuda.runtime.deviceSynchronize
    contenders = _contenders(exchange, lambda call: _in_a_row(call, after=synchronize))
    return replace(exchange.case(*contenders, floor=False), self_timed=True)


def new_sizes(job: Job, length: int) -> Case:
    """An all_to_all whose `sizes` are new in every call, as in a mixture of experts, beside one that repeats them."""
    rank, size, cupy = job.rank, job.size, job.device.xp
    inputs = [Pattern.of_rank(sender, size, "float32").new((length,)) for sender in range(size)]
    x, latest = cupy.asarray(inputs[rank]), list[Any]()

    def sizes_of(sender: int, turn: int) -> list[int]:
        first = length // size + (turn * (sender + 1)) % (length // size // 2)
        rest = [(length - first) // max(1, size - 1)] * (size - 1)
        return [length - sum(rest), *rest]

    def contender(name: str, turns: Iterator[int]) -> Contender:
        def call() -> None:
            turn = next(turns)
            latest[:] = turn, job.world.all_to_all(x, sizes=sizes_of(rank, turn))

        return Contender(name, _in_a_row(call, after=cupy.cuda.runtime.deviceSynchronize))

    def check(_: Sequence[Array]) -> bool:
        turn, result = latest
        pieces = [peers.carve(whole, sizes_of(sender, turn))[rank] for sender, whole in enumerate(inputs)]
        return np.array_equal(result.get(), np.concatenate(pieces))

    contenders = contender("distcomm", count(2)), contender("distcomm, same sizes", cycle([1]))
    return Case(contenders, [], check, x.nbytes, bus_factor=bus_factor("all_to_all", size), self_timed=True)


def new_concat(job: Job, tensors: int, width: int) -> Case:
    """The time for which a concat keeps the host, if its tensors' numbers of rows change with every call."""
    cupy, pattern, latest = job.device.xp, Pattern.of_rank(0, 1, "float32"), list[Any]()
    longest = [cupy.asarray(pattern.new((2 * _LENGTHS, width), start)) for start in range(tensors)]
    lengths = np.random.default_rng(0).integers(_LENGTHS, 2 * _LENGTHS, (_LENGTHS, tensors))
    batches = [[x[:rows] for x, rows in zip(longest, each, strict=True)] for each in lengths.tolist()]

    def contender(name: str, concat: Callable[[list[Array]], Array]) -> Contender:
        turns = cycle(batches)

        def call() -> None:
            batch = next(turns)
            latest[:] = batch, concat(batch)

        return Contender(name, _in_a_row(call))

    def check(_: Sequence[Array]) -> bool:
        batch, result = latest
        return np.array_equal(result.get(), np.concatenate([x.get() for x in batch]))

    contenders = contender("distcomm", dc.concat), contender("cupy", cupy.concatenate)
    return Case(contenders, [], check, sum(x.nbytes for x in batches[0]), tensors, self_timed=True)
