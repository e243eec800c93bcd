"""For test_resources.py: `resource_scenarios.py RESOURCE` makes every kind of call while that resource has run out.

It runs out on rank 1 alone, and then on both ranks. Each call must give its result or a clear error, well within the
timeout, and the group must work afterwards.
"""

import contextlib
import gc
import os
import resource
import signal
import sys
import threading
import time
import warnings

import numpy as np
from mpi4py import MPI

import distcomm as dc

TIMEOUT = 20
LONG = 10_000_000  # Elements. The C library maps a result this long anew, so a limit on mappings refuses it.


@contextlib.contextmanager
def limit(which, most):
    before = resource.getrlimit(which)
    resource.setrlimit(which, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(which, before)


@contextlib.contextmanager
def no_threads():
    before = threading.stack_size(1 << 46)  # No process has room for such a stack.
    try:
        yield
    finally:
        threading.stack_size(before)


def no_files():
    return limit(resource.RLIMIT_NOFILE, 0)


def no_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    return limit(resource.RLIMIT_FSIZE, 0)


def no_memory():
    """MPI and the interpreter keep a little, since neither survives without."""
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    return limit(resource.RLIMIT_AS, used + (6 << 20))


@contextlib.contextmanager
def no_communicators():
    taken = []
    with contextlib.suppress(MPI.Exception):
        while True:
            taken.append(MPI.COMM_SELF.Dup())
    try:
        yield
    finally:
        for comm in taken:
            comm.Free()


def in_new_group(make):
    with make() as group:
        return group.all_reduce(1)


def gradient_step(world):
    with dc.GradientSync(world, {"w": np.ones(3)}, "sum") as sync:
        sync.push("w", np.ones(3))
        return sync.wait()["w"][0]


def message_to_self(world, x, **options):
    received = world.sendrecv(x, world.rank, world.rank, **options)
    return 2 * (received.wait() if options else received)[-1]


LONG_ONES = np.broadcast_to(1.0, LONG)

# Each gives 2.
CALLS = {
    "init": lambda world: in_new_group(lambda: dc.init(timeout=TIMEOUT)),
    "split": lambda world: in_new_group(lambda: world.split(0)),
    "all_reduce": lambda world: world.all_reduce(LONG_ONES)[-1],
    "all_gather_list": lambda world: len(world.all_gather_list(LONG_ONES)),
    "async all_reduce": lambda world: world.all_reduce(np.ones(5), async_op=True).wait()[0],
    "all_gather_object": lambda world: len(world.all_gather_object(LONG_ONES)),
    "sendrecv": lambda world: message_to_self(world, np.ones(5000)),
    "async sendrecv": lambda world: message_to_self(world, np.ones(5000), async_op=True),
    "kernel": lambda world: dc.tile(np.full(1, 2.0), LONG)[-1],
    "async pipeline": lambda world: dc.Pipeline().tile(2)(np.ones(1), async_op=True).wait().sum(),
    "GradientSync": gradient_step,
    "close": lambda world: world.close() or 2,
}
RESOURCES = {
    "thread": no_threads,
    "file": no_files,
    "disk": no_disk,
    "memory": no_memory,
    "communicator": no_communicators,
}


def attempt(call, exhausted):
    with dc.init(timeout=TIMEOUT, trace="traces") as world:
        world.barrier()
        gc.collect()
        start = time.monotonic()
        try:
            with exhausted():
                assert CALLS[call](world) == 2
            outcome = "result"
        except (dc.DistcommError, MemoryError) as error:
            outcome = f"{type(error).__name__}: {error}"
        assert time.monotonic() - start < TIMEOUT, outcome
        assert call == "close" or world.all_reduce(world.rank, async_op=True).wait() == 1
    return outcome


if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)  # A warning must not end a call even then.
    rank = MPI.COMM_WORLD.rank
    for where in ("rank 1", "both"):
        exhausted = RESOURCES[sys.argv[1]] if rank == 1 or where == "both" else contextlib.nullcontext
        for call in CALLS:
            os.write(1, f"{where}, {call}, on rank {rank}: {attempt(call, exhausted)}\n".encode())
