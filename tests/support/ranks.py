"""Checks a group's calls against the model. Every rank builds all ranks' inputs, so no answer has to travel."""

import functools
import os
import time

from support import model
from support.kinds import MIXED


@functools.cache
def host_of_world_rank():
    """Collective over the whole job the first time."""
    from mpi4py import MPI

    host = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    lowest = host.allreduce(MPI.COMM_WORLD.rank, MPI.MIN)
    host.Free()
    return MPI.COMM_WORLD.allgather(lowest)


def model_of(group, on_gpu=False, rank=None):
    """Only host tensors under the "auto" transport fold within each host first."""
    by_host = not on_gpu and os.environ.get("DISTCOMM_TRANSPORT", "auto") == "auto"
    hosts = [host_of_world_rank()[member] for member in group.ranks] if by_host else None
    return model.Rank(group.rank if rank is None else rank, group.size, hosts)


def check_call(group, kind, name, make, *args, layouts=("dense", MIXED), **options):
    """Verifies `group.name(make(rank), *args, **options)`."""
    xs = [make(rank) for rank in range(group.size)]
    expected = getattr(model_of(group, kind.on_gpu), name)(xs, *args, **options)
    method = getattr(group, name)

    def call(x, **out):
        return method(x, *args, **options, **out)

    try:
        kind.verify(call, xs[group.rank], expected, layouts, same_kind=xs[group.rank] is not None)
    except Exception as error:
        error.add_note(f"in {name}, with {args} and {options}")
        raise


def assert_still_works(group):
    assert group.all_gather_object(group.rank) == list(range(group.size))
    assert group.all_reduce(group.rank + 1) == group.size * (group.size + 1) // 2


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)
