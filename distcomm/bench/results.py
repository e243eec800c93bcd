"""One row of the report, worked out from a case's timings. Its fields are the JSON's."""

import statistics
from dataclasses import dataclass, field
from typing import Any, Self

from distcomm.bench.case import Case
from distcomm.bench.timer import Timing


@dataclass
class Result:
    suite: str
    name: str
    skipped: str | None = None
    problems: list[str] = field(default_factory=list)
    bytes: int | None = None
    tensors: int | None = None
    seconds: float | None = None
    bus_bandwidth: float | None = None  # bytes per second
    peer: str | None = None
    peer_seconds: float | None = None
    speedup: float | None = None
    floor_seconds: float | None = None
    reading_unit: str | None = None
    contenders: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, suite: str, name: str, case: Case, timings: list[Timing], floor: Timing) -> Self:
        def seconds(timing: Timing) -> float | None:
            if not (case.net_of_floor and timing.samples):
                return timing.seconds
            # Paired by round, so that drift in the machine's speed cancels.
            return statistics.median(x - y for x, y in zip(timing.samples, floor.samples, strict=False))

        row = cls(suite, name, bytes=case.nbytes, tensors=case.tensors, floor_seconds=floor.seconds)
        row.problems = [f"{timing.name}: {timing.problem}" for timing in timings if timing.problem]
        row.contenders = [{"name": timing.name, "seconds": seconds(timing), **vars(timing)} for timing in timings]
        row.reading_unit = case.meter.unit if case.meter else None
        row.seconds = seconds(timings[0])
        if peers := [(time, timing.name) for timing in timings[1:] if (time := seconds(timing)) is not None]:
            row.peer_seconds, row.peer = min(peers)
        if row.seconds is not None and row.seconds > 0:  # noise can make a net time negative
            if case.bus_factor is not None:
                row.bus_bandwidth = case.bus_factor * case.nbytes / row.seconds
            if row.peer_seconds is not None and row.peer_seconds > 0:
                row.speedup = row.peer_seconds / row.seconds
        return row

    def reading(self, name: str | None) -> float | None:
        return next((contender["reading"] for contender in self.contenders if contender["name"] == name), None)
