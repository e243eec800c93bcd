"""The benchmark's arithmetic, data and checks. Nothing here asserts on a measured time."""

import math
import subprocess
import sys
from itertools import pairwise, permutations

import ml_dtypes
import numpy as np
import pytest

from distcomm.bench import timer
from distcomm.bench.case import Case, Contender, bus_factor
from distcomm.bench.meters import EXTRA_MEMORY
from distcomm.bench.pattern import PERIOD, Pattern, poison
from distcomm.bench.results import Result
from distcomm.bench.suites import REDUCED_DTYPES, SUITES
from distcomm.bench.timer import Alone, Effort, Timing, measure
from distcomm.bench.workloads import WORKLOADS, ddp_buckets, gpt2


def elements(shapes):
    return sum(map(math.prod, shapes))


@pytest.mark.parametrize(
    ("name", "tensors", "count"),
    [
        ("one_4k", 1, 1024),
        ("one_1m", 1, 262_144),
        ("many_small", 1000, 1_044_232),
        ("resnet50", 161, 25_557_032),
        ("gpt2", 148, 124_439_808),
    ],
)
def test_workload_sizes(name, tensors, count):
    shapes = WORKLOADS[name]()
    assert (len(shapes), elements(shapes)) == (tensors, count)


def test_buckets_are_those_of_ddp_on_the_benchmarks_model():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    from distcomm.bench.gpt2 import Gpt2

    with torch.device("meta"):
        parameters = list(Gpt2(layers=6).parameters())
        shapes = gpt2(layers=6)
        last_first = [torch.empty(shape) for shape in reversed(shapes)]
    assert sorted(x.numel() for x in parameters) == sorted(map(math.prod, shapes))
    assert elements(shapes) == 81_912_576
    buckets, _ = torch.distributed._compute_bucket_assignment_by_size(last_first, [1 << 20, 25 << 20])
    assert ddp_buckets(shapes) == [(sum(last_first[i].numel() for i in bucket),) for bucket in buckets]


@pytest.mark.parametrize(
    ("collective", "factors"),
    [
        ("all_reduce", [0, 1, 1.5, 1.75]),
        ("reduce_scatter", [0, 0.5, 0.75, 0.875]),
        ("all_gather", [0, 0.5, 0.75, 0.875]),
        ("all_to_all", [0, 0.5, 0.75, 0.875]),
    ],
)
def test_bus_bandwidth_is_that_of_nccl_tests(collective, factors):
    assert [bus_factor(collective, ranks) for ranks in (1, 2, 4, 8)] == factors


@pytest.mark.parametrize("device", SUITES)
def test_case_names_are_unique(device):
    names = [f"{suite}/{entry.name}" for suite, entries in SUITES[device].items() for entry in entries()]
    assert len(names) == len(set(names)) > 0


@pytest.mark.parametrize("dtype", REDUCED_DTYPES)
def test_a_pattern_tells_the_sum_from_its_lookalikes(dtype):
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    first, second, third = (Pattern.of_rank(rank, 3, dtype).new((2 * PERIOD + 5,), start=7) for rank in range(3))
    total = Pattern.of_sum(3, dtype)
    assert total.matches(first + second + third, 7)
    assert total.matches(third + second + first, 7)
    assert not total.matches(first + second + third, 8)
    assert not total.matches(first + second + second, 7)
    unfinished = first + second + third
    poison(unfinished[-1:])
    assert not total.matches(unfinished, 7)


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when a contender says so."""
    now = [0.0]
    monkeypatch.setattr(timer.time, "perf_counter", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def run(contenders, out, team=None, effort=None, **options):
    case = Case(contenders, [out], lambda results: np.array_equal(results[0], [1, 2, 3]), 1000, **options)
    return Result.of("suite", "name", case, *measure(case, team or Alone(), effort or Effort(5, 0), lambda call: call))


def writer(name, out, clock, seconds, values=(1, 2, 3), log=None):
    def call():
        out[: len(values)] = values
        clock(seconds)
        if log is not None:
            log.append(name)

    return Contender(name, call)


def test_peers_that_are_wrong_idle_or_broken_are_reported_and_never_the_best(clock):
    out = np.zeros(3)
    row = run(
        [
            writer("distcomm", out, clock, 1),
            writer("idle", out, clock, 0.1, values=()),  # finds the right answer in `out`, but for the poison
            writer("wrong", out, clock, 0.1, values=(1, 2, 4)),
            Contender("allocating", lambda: np.arange(3), allocates=True),
            Contender("broken", lambda: 1 / 0),
            writer("slow", out, clock, 5),
            writer("best", out, clock, 4),
        ],
        out,
        bus_factor=1.5,
    )
    assert row.problems == [
        "idle: rank 0: wrong result",
        "wrong: rank 0: wrong result",
        "allocating: rank 0: wrong result",
        "broken: rank 0: ZeroDivisionError: division by zero",
    ]
    assert (row.peer, row.speedup, row.bus_bandwidth) == ("best", pytest.approx(4), pytest.approx(1500))


def test_a_wrong_distcomm_has_no_time_and_no_speedup(clock):
    out = np.zeros(3)
    row = run([writer("distcomm", out, clock, 1, values=(3, 2, 1)), writer("peer", out, clock, 2)], out)
    assert (row.seconds, row.speedup, row.problems) == (None, None, ["distcomm: rank 0: wrong result"])


def test_contenders_take_turns_and_each_follows_every_other(clock):
    out, log = np.zeros(3), []
    run([writer(name, out, clock, 1, log=log) for name in "abc"], out, effort=Effort(20, 0))
    assert "".join(log[:6]) == "aabbcc"
    rounds = [log[at : at + 3] for at in range(6, len(log), 3)]
    assert [sorted(names) for names in rounds] == [["a", "b", "c"]] * 20
    assert {pair for names in rounds for pair in pairwise(names)} == set(permutations("abc", 2))


def test_short_calls_are_repeated_within_a_sample(clock):
    out = np.zeros(3)
    [ours] = run([writer("distcomm", out, clock, 1e-5)], out).contenders
    assert ours["calls_per_sample"] >= 200
    assert ours["samples"] == pytest.approx([1e-5] * 5)


def test_the_slowest_rank_counts(clock):
    class WithSlowerRank(Alone):
        def all_gather_object(self, obj):
            return [obj, [3 * seconds for seconds in obj] if isinstance(obj, list) else obj]

    out = np.zeros(3)
    assert run([writer("distcomm", out, clock, 1)], out, WithSlowerRank()).seconds == 3


def test_added_time_is_the_median_difference_from_the_floor():
    case = Case([], [], all, 1000, net_of_floor=True)
    timings = [Timing("distcomm", [11, 21, 39]), Timing("gloo", [14, 24, 34])]
    row = Result.of("suite", "name", case, timings, Timing("floor", [10, 20, 30]))
    assert (row.seconds, row.peer_seconds, row.speedup) == (1, 4, 4)


def test_the_memory_meter_sees_a_temporary_and_not_what_came_before():
    np.ones(128 << 20, np.uint8)
    assert 44 <= EXTRA_MEMORY.read(lambda: np.ones(48 << 20, np.uint8).sum()) <= 64


def test_importing_the_benchmark_starts_nothing():
    heavy = {"mpi4py.MPI", "torch", "cupy", "matplotlib", "distcomm.bench.suites"}
    script = f"import sys, distcomm.bench; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"
