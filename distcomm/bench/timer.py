"""Checks a case's contenders, then times them in turn."""

import math
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count, repeat
from typing import Any, Protocol

from distcomm.bench.case import Call, Case, Contender
from distcomm.bench.pattern import poison

SAMPLE_SECONDS = 0.004  # faster calls are repeated to fill a sample, so that the clock and the barrier do not show
MOST_SAMPLES = 41
HOPELESS = 3  # a peer this many times slower than another is not worth the whole budget


class Team(Protocol):
    """The ranks that run a case."""

    def barrier(self) -> object: ...
    def all_gather_object(self, obj: Any, /) -> Any: ...


class Alone:
    def barrier(self) -> None:
        pass

    def all_gather_object(self, obj: Any, /) -> list[Any]:
        return [obj]


@dataclass(frozen=True)
class Effort:
    least_samples: int
    seconds: float  # sampling goes on past `least_samples` until the case has used this long


FULL, QUICK = Effort(9, 1.0), Effort(3, 0.25)


@dataclass
class Timing:
    """One contender's measurements, the same on every rank."""

    name: str
    samples: list[float] = field(default_factory=list)  # seconds per call, on the slowest rank
    calls_per_sample: int = 1
    reading: float | None = None  # the largest of the ranks' readings of the case's meter
    problem: str | None = None

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.samples) if self.samples else None

    def record(self, elapsed: float) -> None:
        if elapsed >= SAMPLE_SECONDS / 2:
            self.samples.append(elapsed / self.calls_per_sample)
        else:
            self.calls_per_sample = math.ceil(self.calls_per_sample * SAMPLE_SECONDS / elapsed)
            self.samples.clear()


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def first_problem(team: Team, problem: str | None) -> str | None:
    """The problem of the lowest rank that has one, on every rank."""
    return next((f"rank {rank}: {text}" for rank, text in enumerate(team.all_gather_object(problem)) if text), None)


def measure(case: Case, team: Team, effort: Effort, finished: Callable[[Call], Call]) -> tuple[list[Timing], Timing]:
    """The timings of the contenders and of the floor. `finished(call)` is `call` with a wait for the device."""
    timings = [_try_out(case, contender, finished(contender.call), team) for contender in case.contenders]
    floor = Timing("floor")
    running = [(t, finished(c.call)) for t, c in zip(timings, case.contenders, strict=True) if not t.problem]
    if case.floor:
        running.append((floor, finished(case.floor)))
        running[-1][1]()
    spent = 0.0
    least_samples = effort.least_samples * (4 if case.net_of_floor else 1)  # a difference is noisier than a time
    for turn in count():
        taken = min((len(timing.samples) for timing, _ in running), default=MOST_SAMPLES)
        if taken >= MOST_SAMPLES or (taken >= least_samples and spent >= effort.seconds):
            break
        # A call's time depends on what the one before left in the cache, so none always follows the same one.
        order = random.Random(turn).sample(running, len(running))
        mine = [_sample(call, timing.calls_per_sample, team, case.self_timed) for timing, call in order]
        for (timing, _), *by_rank in zip(order, *team.all_gather_object(mine), strict=True):
            (timing.samples.append if case.self_timed else timing.record)(max(by_rank))
            spent += max(by_rank)
        dropped = _hopeless(timings[1:], effort)
        running = [(timing, call) for timing, call in running if timing.name not in dropped]
    return timings, floor


def _try_out(case: Case, contender: Contender, call: Call, team: Team) -> Timing:
    """Warm up with one call, then check a second, which takes the cached path that will be timed."""

    def poison_outputs() -> None:
        for output in case.outputs:
            poison(output)

    reset = contender.reset or poison_outputs
    reading, problem = 0.0, None
    try:
        reset()
        if case.meter:
            reading = case.meter.read(call)
        else:
            call()
        reset()
        returned = call()
        results = returned if contender.allocates else case.outputs
        if not case.check(results if isinstance(results, list | tuple) else [results]):
            problem = "wrong result"
    except Exception as error:
        problem = describe(error)
    timing = Timing(contender.name, problem=first_problem(team, problem))
    if case.meter and not timing.problem:
        timing.reading = max(team.all_gather_object(reading))
    return timing


def _sample(call: Call, calls: int, team: Team, self_timed: bool) -> float:
    if calls > 1:
        call()  # the contender before left its own data in the caches
    team.barrier()
    if self_timed:
        return float(call())
    start = time.perf_counter()
    for _ in repeat(None, calls):
        call()
    return time.perf_counter() - start


def _hopeless(peers: list[Timing], effort: Effort) -> set[str]:
    sampled = [peer for peer in peers if peer.samples]
    best = min((min(peer.samples) for peer in sampled), default=0.0)
    return {
        peer.name
        for peer in sampled
        if min(peer.samples) > HOPELESS * best and sum(peer.samples) * peer.calls_per_sample > effort.seconds / 2
    }
