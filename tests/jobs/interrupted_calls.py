"""A signal handler raises at a random point of each kind of call, on one of two ranks."""

import collections
import random
import signal
import sys

import numpy as np

import distcomm as dc

SEED, TRIALS, CALLS = int(sys.argv[1]), 60, 12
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


def handler(number, frame):
    raised.append(draws.choice([ValueError, TypeError, RuntimeError, TimeoutError, KeyboardInterrupt])("a signal"))
    raise raised[0]


def calls_with_a_signal(call, seconds, start=0):
    """Gives the results of the calls that ended, and what stopped the rest."""
    results = []
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            for at in range(start, start + CALLS):
                results.append(call(at))
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except BaseException as error:
        return results, error
    return results, None


signal.signal(signal.SIGALRM, handler)
# Python itself drops an exception that is raised inside a finalizer.
sys.unraisablehook = lambda details: details.exc_value in raised and raised.clear()
draws, outcomes = random.Random(SEED), collections.Counter()
for name, kind in KINDS.items():
    for trial in range(TRIALS):
        raised = []
        with world.split(0) as group:
            call = kind(group)
            results, error = calls_with_a_signal(call, 10 ** draws.uniform(-5.5, -2.5) * (rank == trial % 2))
            if raised:
                assert error is raised[0], f"{name}: {raised[0]!r} became {error!r}"
                # If the interrupted call did not take place, the first of these stands in for it.
                more, error = calls_with_a_signal(call, 0, start=len(results))
                results += more
                outcomes["lost" if error and not isinstance(error, dc.PeerError | dc.MismatchError) else "in step"] += 1
            assert error is None or type(error) in (dc.DistcommError, dc.PeerError, dc.MismatchError), (name, error)
            if name not in ("uneven", "none", "async"):  # There a skipped call meets one with other lengths.
                assert all(np.array_equal(*pair) for pair in results), name
print(f"rank {rank}: {outcomes['in step']} in step, {outcomes['lost']} lost")
