"""A signal handler raises at a random point of each kind of call, on one of two ranks."""

import collections
import random
import sys

import numpy as np
from support.interrupts import interrupted_calls

import distcomm as dc

SEED, TRIALS = int(sys.argv[1]), 60
world = dc.init(timeout=20)
rank, other = world.rank, 1 - world.rank
X, LONG = np.arange(6.0), np.arange(100_000.0)
STATE = collections.OrderedDict((f"w{at}", X) for at in range(20))


def bound_step(group):
    step = dc.Pipeline(group).all_reduce().bind(X)
    return lambda at: (step(), 2 * X)


def tied_outs(group, at):
    return group.all_reduce([X, X], out=[np.zeros(6)] * 2)[1], 2 * X


def async_messages(group, at):
    received, sent = group.recv(other, async_op=True), group.send(X, other, async_op=True)
    sent.wait()
    return received.wait(), X


def each_time(call):
    return lambda group: lambda at: call(group, at)


# Each makes a function that gives a call's result, and what that must be.
KINDS = {
    "repeated": each_time(lambda group, at: (group.all_reduce(X), 2 * X)),
    "long": each_time(lambda group, at: (group.all_reduce(LONG), 2 * LONG)),
    "subclass": each_time(lambda group, at: (group.all_reduce(STATE).popitem(last=False)[1], 2 * X)),
    "new keys": each_time(lambda group, at: (group.all_reduce({(at,): X})[(at,)], 2 * X)),
    "uneven": each_time(lambda group, at: (group.all_gather(LONG[: at * rank]), LONG[:at])),
    "none": each_time(lambda group, at: (group.broadcast(None if rank else LONG[:at]), LONG[:at])),
    "numbers": each_time(lambda group, at: (group.all_reduce(1 << 50), 1 << 51)),
    "tied": each_time(tied_outs),
    "objects": each_time(lambda group, at: (group.all_gather_object(rank), [0, 1])),
    "async": each_time(lambda group, at: (group.all_gather(LONG[: at * rank], async_op=True).wait(), LONG[:at])),
    "chain": each_time(lambda group, at: (dc.Pipeline(group).all_reduce().all_reduce()(X), 4 * X)),
    "bound": bound_step,
    "sendrecv": each_time(lambda group, at: (group.sendrecv(LONG, other, other), LONG)),
    "async messages": each_time(async_messages),
    "kernel": each_time(lambda group, at: (dc.tile(X, at), np.tile(X, at))),
}


draws, outcomes = random.Random(SEED), collections.Counter()
for name, kind in KINDS.items():
    for trial in range(TRIALS):
        with world.split(0) as group:
            results, fate = interrupted_calls(kind(group), draws, here=rank == trial % 2)
            outcomes[fate] += 1
            if name not in ("uneven", "none", "async"):  # There a skipped call meets one with other lengths.
                assert all(np.array_equal(*pair) for pair in results), name
print(f"rank {rank}: {outcomes['in step']} in step, {outcomes['lost']} lost")
