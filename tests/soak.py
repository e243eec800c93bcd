"""Seeded random collectives with delays, mismatches and interrupts. Every result is checked, and memory must level off.

distcomm run -n 3 tests/soak.py --calls 100000 --seed 0
"""

import argparse
import collections
import random
import time

import numpy as np
from support.data import DTYPES, DTYPES_OF_OP, FLOATS, OPS, values
from support.interrupts import interrupted_calls
from support.kinds import MIXED, Kind, assert_same, assert_untouched
from support.memory import MIB, resident
from support.ranks import model_of
from support.resharding import piece, uneven
from support.strategies import resized

import distcomm as dc

REDUCING = ["all_reduce", "reduce_scatter", "reduce", "reduce_scatter_list"]
MOVING = ["all_gather", "gather", "all_to_all", "broadcast", "scatter", "all_gather_list", "all_to_all_list"]
GROWTH_LIMIT = 32 * MIB  # Between the middle of the run and its end.


def draw_call(shared, size, seed):
    """A call's name, its options, and every rank's input. `shared` gives the same draws on all ranks."""
    name, options, dtypes = shared.choice(REDUCING + MOVING), {}, DTYPES
    axis = shared.choice([0, 1, None])
    if name in REDUCING:
        options["op"] = shared.choice(OPS)
        dtypes = DTYPES_OF_OP[options["op"]]
    if name in (*REDUCING, "all_gather", "gather") and shared.random() < 0.2:
        options["dtype"] = shared.choice(FLOATS)
    if name in ("reduce", "gather", "broadcast", "scatter"):
        options["root"] = shared.randrange(size)
    if name in ("reduce_scatter", "all_gather", "gather", "scatter"):
        options["axis"] = axis
    if name == "all_to_all":
        options |= {"split_axis": shared.randrange(2), "concat_axis": axis}
    rows = shared.choices([12, 300, 20_000], [94, 5, 1])[0]
    specs = [
        ((shared.randrange(rows), shared.randrange(9)), shared.choice(dtypes)) for _ in range(shared.randint(1, 3))
    ]
    differ = name in ("all_gather", "gather", "all_to_all", "all_gather_list", "all_to_all_list")

    def tree(*key):
        shapes = [resized(s, axis or 0, shared.randrange(s[axis or 0] + 2)) if differ else s for s, _ in specs]
        return [values(shapes[i], dtype, (seed, i, *key)) for i, (_, dtype) in enumerate(specs)]

    if name in ("reduce_scatter_list", "all_to_all_list"):
        return name, options, [[tree(rank, to) for to in range(size)] for rank in range(size)]
    return name, options, [tree(rank) for rank in range(size)]


def issue_fault(group, shared, kind):
    """One rank departs from an all_reduce. Returns the check that every rank got its error and kept its `out`."""
    x = values((shared.choice([5, 100_000]),))
    out, guilty = kind.poisoned(x), shared.randrange(group.size) == group.rank
    error, departure = shared.choice(
        [
            (dc.MismatchError, lambda: group.all_reduce(x[1:], async_op=True)),
            (dc.MismatchError, lambda: group.all_reduce(x.view("int32"), async_op=True)),
            (dc.MismatchError, lambda: group.all_reduce(x, "max", out=out, async_op=True)),
            (dc.MismatchError, lambda: group.barrier(async_op=True)),
            (ValueError if guilty else dc.PeerError, lambda: group.all_reduce(x, "summ", async_op=True)),
            (ValueError if guilty else dc.PeerError, lambda: group.all_reduce(x, out=out[1:], async_op=True)),
        ]
    )
    work = departure() if guilty else group.all_reduce(x, out=out, async_op=True)

    def check():
        try:
            work.wait()
        except error:
            assert_untouched(out)
        else:
            raise AssertionError(f"no {error.__name__}")

    return check


def issue_message(group, shared, seed):
    step, length = shared.randrange(group.size), shared.choice([0, 7, 200_000])
    to, source = (group.rank + step) % group.size, (group.rank - step) % group.size
    work = group.sendrecv(values((length,), "int8", (seed, group.rank)), to, source, async_op=True)
    return lambda: assert_same(work.wait(), values((length,), "int8", (seed, source)))


def issue_collective(group, shared, own, kind, number):
    # Half of the calls repeat one of a few signatures with new values, so that cached plans are used as well as made.
    source = random.Random(shared.randrange(40)) if shared.random() < 0.5 else shared
    name, options, xs = draw_call(source, group.size, number)
    expected, layout = getattr(model_of(group), name)(xs, **options), own.choice(["dense", MIXED])
    out, async_op = kind.poisoned(expected, layout) if own.random() < 0.5 else None, own.random() < 0.2
    result = getattr(group, name)(kind.make(xs[group.rank], layout), **options, out=out, async_op=async_op)
    return lambda: assert_same(result.wait() if async_op else result, expected, f"call {number}, {name}({options})")


def draw_layout(shared, size):
    ranks = shared.sample(range(size), shared.randint(1, size))
    if shared.random() < 0.2:
        return dc.Layout(ranks=ranks)
    if len(ranks) % 2 == 0 and shared.random() < 0.5:
        return dc.Layout(shared.randrange(2), shared.choice([1, "copy"]), ranks=np.reshape(ranks, (2, -1)))
    return dc.Layout(shared.randrange(2), ranks=ranks, halo=shared.choice([0, 0, 2]), periodic=shared.random() < 0.5)


def issue_reshard(group, shared, own, kind, number):
    rows = shared.choices([12, 300, 20_000], [94, 5, 1])[0]
    whole = values((shared.randrange(rows), shared.randrange(9)), shared.choice(DTYPES), number)
    source, target = draw_layout(shared, group.size), draw_layout(shared, group.size)
    x = piece(whole, source, group.rank, group.size, cut=uneven(number), halos=False)
    expected, async_op = piece(whole, target, group.rank, group.size), own.random() < 0.2
    result = group.reshard(kind.make(x, own.choice(["dense", MIXED])), source, target, async_op=async_op)
    return lambda: assert_same(result.wait() if async_op else result, expected, f"call {number}, {source} to {target}")


def interrupt_a_collective(world, shared, own, number):
    """It may lose the group, so it takes one of its own. Returns that group's fate."""
    name, options, xs = draw_call(shared, world.size, number)
    expected = getattr(model_of(world), name)(xs, **options)
    with world.split(0) as group:
        call, here = getattr(group, name), shared.randrange(world.size) == world.rank
        results, fate = interrupted_calls(lambda _: call(xs[world.rank], **options), own, here)
    for result in results:
        assert_same(result, expected, f"interrupted call {number}, {name}({options})")
    return fate


def soak(world, calls, seed):
    shared, own, kind = random.Random(seed), random.Random(f"{seed}/{world.rank}"), Kind(seed + world.rank)
    model_of(world)  # Its first use is collective over the world.
    subgroup, checks, middle = world.split(0), collections.deque(), None
    fates = collections.Counter()
    for number in range(calls):
        if number % 500 == 499:
            while checks:
                checks.popleft()()
            subgroup.close()
            subgroup = world.split(own.randrange(2), key=own.randrange(9))
        if own.random() < 0.02:
            time.sleep(own.random() * 0.003)
        # Each call draws from a generator of its own, since subgroups of different sizes use up different amounts.
        draws = random.Random(shared.getrandbits(64))
        group, choice = subgroup if draws.random() < 0.2 else world, draws.random()
        if choice < 0.03 and group.size > 1:
            checks.append(issue_fault(group, draws, kind))
        elif choice < 0.08:
            checks.append(issue_message(group, draws, number))
        elif choice < 0.16:
            checks.append(issue_reshard(group, draws, own, kind, number))
        elif choice < 0.17:
            fates[interrupt_a_collective(world, random.Random(f"{seed}/{number}"), own, number)] += 1
        else:
            checks.append(issue_collective(group, draws, own, kind, number))
        while len(checks) > own.randrange(4):
            checks.popleft()()
        if number == calls // 2:
            middle = resident()
        if world.rank == 0 and (number + 1) % 10_000 == 0:
            print(f"{number + 1} calls, {resident() // MIB} MiB resident", flush=True)
    for check in checks:
        check()
    subgroup.close()
    growth = world.all_reduce(np.int64(resident() - middle), "max")
    assert growth < GROWTH_LIMIT, f"memory grew by {growth // MIB} MiB in the second half"
    kept, lost = world.all_reduce([fates["in step"], fates["lost"]])
    if world.rank == 0:
        print(f"interrupts left {kept} groups in step, and {lost} lost")
        print(f"{calls} calls on {world.size} ranks were right; memory grew by {growth // MIB} MiB in the second half")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.calls < 1:
        parser.error("--calls must be positive")
    with dc.init(timeout=120) as everyone:
        soak(everyone, arguments.calls, arguments.seed)
