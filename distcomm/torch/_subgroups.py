"""Communicators for `new_group`, made by the members alone and without touching the program's own messages."""

import contextlib
import hashlib
import itertools
import json
import threading
import time
from collections.abc import Iterator
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store, _DistributedBackendOptions

import distcomm as dc
from distcomm.launcher import load_mpi

_POLL_SECONDS = 0.005

_private_world: Any = None
_proposals = itertools.count()
_creation_lock = threading.Lock()


def prepare(world: dc.Group) -> None:
    """Copies COMM_WORLD for later subgroups. That takes every rank, and PyTorch brings only members to `new_group`."""
    global _private_world
    if _private_world is None:
        world.barrier()  # `Dup` has no deadline, so it is entered only when all ranks are on their way.
        _private_world = load_mpi().COMM_WORLD.Dup()


@contextlib.contextmanager
def communicator(options: _DistributedBackendOptions) -> Iterator[Any]:
    """Gives a communicator of the group's members, and frees it afterwards."""
    mpi, members, store = load_mpi(), options.global_ranks_in_group, _store_of_this_call(options)
    number = _meet(store, options)
    with contextlib.ExitStack() as stack:
        everyone = mpi.COMM_WORLD.Get_group()
        stack.callback(everyone.Free)
        subset = everyone.Incl(members)
        stack.callback(subset.Free)
        if _private_world is not None:
            # Open MPI sends ordinary tagged messages on the parent here, so the parent must not be the program's.
            comm = _private_world.Create_group(subset, number % mpi.COMM_WORLD.Get_attr(mpi.TAG_UB))
        else:
            stack.enter_context(_one_at_a_time(store, members))
            comm = _create_without_parent(subset, number)
        stack.callback(comm.Free)
        yield comm


def _create_without_parent(subset: Any, number: int) -> Any:
    """This serves a default group that distcomm had no part in, where COMM_WORLD could not be copied."""
    try:
        return load_mpi().Intracomm.Create_from_group(subset, f"distcomm-{number}")
    except NotImplementedError:
        raise dc.DistcommError(
            "new_group: this MPI lacks MPI_Comm_create_from_group, so the default group must be started with "
            'init_process_group(..., init_method="distcomm://")'
        ) from None


@contextlib.contextmanager
def _one_at_a_time(store: Store, members: list[int]) -> Iterator[None]:
    """In Open MPI 5, `Create_from_group` can hang if another thread is in MPI, so subgroups start one at a time.

    The members take their locks in order of rank, so two subgroups never each hold a lock that the other needs.
    """
    rank = load_mpi().COMM_WORLD.rank
    previous = max((member for member in members if member < rank), default=None)
    # A blocking `wait` would keep the other threads from using the store.
    while previous is not None and not store.check([f"locked/{previous}"]):
        time.sleep(_POLL_SECONDS)
    with _creation_lock:
        store.set(f"locked/{rank}", "")
        yield


def _store_of_this_call(options: _DistributedBackendOptions) -> Store:
    """PyTorch may reuse a destroyed group's name and keys, for the same members or for others."""
    name = hashlib.sha256(repr(options.global_ranks_in_group).encode()).hexdigest()
    visit = options.store.add(f"{name}/visits of {options.group_rank}", 1)
    return PrefixStore(f"{name}/{visit}", options.store)


def _meet(store: Store, options: _DistributedBackendOptions) -> int:
    """Waits for all members, and returns a number that they share and that no other subgroup of the job has.

    MPI's calls have no deadline and ignore Ctrl-C, so either all members enter them or none does. The first member
    to see everyone, or to give up, writes the outcome for all.
    """
    members, world = options.global_ranks_in_group, load_mpi().COMM_WORLD
    store.add(f"arrived/{options.group_rank}", 1)
    store.add("arrivals", 1)

    deadline = time.monotonic() + options.timeout.total_seconds()
    missing: list[int] = []
    while store.add("arrivals", 0) < len(members):
        if time.monotonic() > deadline or store.check(["outcome"]):
            missing = [member for index, member in enumerate(members) if not store.add(f"arrived/{index}", 0)]
            break
        time.sleep(_POLL_SECONDS)
    proposal = json.dumps([next(_proposals) * world.size + world.rank, missing])
    number, missing = json.loads(store.compare_set("outcome", "", proposal))
    if missing:
        message = f"new_group({members}): ranks {missing} did not call it within {options.timeout}"
        raise dc.CollectiveTimeout(message, missing)
    return int(number)
