"""Starting a group: settings that agree, which ranks share a host, and their shared memory."""

import mmap
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from distcomm.errors import CollectiveTimeout, DistcommError, PeerError, located, warn
from distcomm.group import lifetime
from distcomm.group.exits import Exits
from distcomm.host import shm, tuning
from distcomm.host.mpi import Channel, poll
from distcomm.host.transport import HostTransport, has_rdma, island_bytes
from distcomm.launcher import load_mpi
from distcomm.launcher.foreign import join_foreign_ranks
from distcomm.launcher.workers import tell_workers
from distcomm.limits import core_quota
from distcomm.runtime import members
from distcomm.runtime.presence import Presence
from distcomm.runtime.sharing import Refused, check_failures, check_same, quoted, share, together
from distcomm.runtime.site import Site
from distcomm.runtime.work import check_not_forked
from distcomm.schedules.steps import Topology
from distcomm.settings import SHARED, Settings, load_settings
from distcomm.trace import check_folder, timeline

_CORE_QUOTA = core_quota()


def join(comm: Any, config: Any, keywords: Mapping[str, Any]) -> Site:
    check_not_forked()
    settings, failure = Settings(), None
    try:
        settings = load_settings(config, keywords)
        if settings.trace:
            check_folder(settings.trace)
    except (ValueError, TypeError) as error:
        failure = located(error, "init")  # The other ranks must hear of it first.
    if comm is None or comm is getattr(sys.modules.get("mpi4py.MPI"), "COMM_WORLD", None):
        join_foreign_ranks(settings.timeout)
    mpi = load_mpi()
    if not mpi.Is_initialized() or mpi.Is_finalized():
        raise DistcommError("init: MPI is not running: it has been finalised, or mpi4py was told not to initialise it")
    lifetime.install_hooks()
    members.close_dropped()
    comm = mpi.COMM_WORLD if comm is None else comm
    if not isinstance(comm, mpi.Intracomm):
        raise TypeError(f"init: comm must be an mpi4py intracommunicator, not {type(comm).__name__}")
    if comm == mpi.COMM_NULL:
        raise ValueError("init: comm is the null communicator, which has no ranks")

    def watch(_: int, seconds: float) -> None:
        if seconds > settings.timeout:
            members.abort_at_exit("a rank never called init")
            others = [rank for rank in range(comm.Get_size()) if rank != comm.Get_rank()]
            message = f"init: not all ranks arrived within the timeout of {settings.timeout:g} s"
            raise CollectiveTimeout(message, others if len(others) == 1 else ())

    def duplicate() -> Any:
        with making_communicator("init"):
            own, request = comm.Idup()
            poll(request.Test, watch)
        return own

    is_whole_job = comm.Compare(mpi.COMM_WORLD) in (mpi.IDENT, mpi.CONGRUENT)
    if is_whole_job and not lifetime.exits:
        lifetime.exits = Exits(duplicate(), settings.timeout)
    site = start("init", duplicate(), settings, failure)
    if is_whole_job:
        tell_workers(site.place)
    return site


@contextmanager
def making_communicator(call: str) -> Iterator[None]:
    try:
        yield
    except load_mpi().Exception as error:
        cause = str(error).strip().splitlines()[-1]
        raise DistcommError(
            f"{call}: MPI cannot make another communicator, and this rank has {len(members.open_members())} groups "
            f"open. Close the groups that are no longer needed, on all their ranks. MPI says: {cause}"
        ) from None


def start(
    call: str, comm: Any, settings: Settings, failure: Exception | None = None, oversubscribed: bool = False
) -> Site:
    """Takes over a new communicator. `oversubscribed` says that the job is known to have more ranks than cores."""
    comm.Set_errhandler(load_mpi().ERRORS_RETURN)
    presence = Presence(comm, settings.timeout)
    try:
        _check_settings(presence.channel, settings, failure)
        return _open(call, presence, settings, oversubscribed)
    except CollectiveTimeout:
        members.abort_at_exit("a rank was lost during init")
        raise
    except Refused as refused:
        comm.Free()
        if isinstance(refused.error, PeerError):
            raise PeerError(f"{call}: {refused.error}") from None
        raise DistcommError(f"{call}: this rank cannot set the group up: {quoted(refused.error)}") from None
    except (DistcommError, ValueError, TypeError):
        comm.Free()
        raise


def _check_settings(channel: Channel, settings: Settings, failure: Exception | None) -> None:
    said = share(channel, error=quoted(failure), **{name: getattr(settings, name) for name in SHARED})
    if failure:
        raise failure
    check_failures(said)
    for name in SHARED:
        check_same(said, name, f"the setting {name}")


def _open(call: str, presence: Presence, settings: Settings, oversubscribed: bool) -> Site:
    """Whatever can fail on one rank alone is done `together`, so that no rank is left waiting for it."""
    mpi, channel, comm = load_mpi(), presence.channel, presence.channel.comm
    with making_communicator(call):
        neighbours = comm.Split_type(mpi.COMM_TYPE_SHARED)  # blocking, but everyone is here
    leader = _translate(neighbours, comm)[0]
    neighbours.Free()

    def describe_host() -> dict[str, Any]:
        job = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}" if channel.rank == 0 else ""
        cores = sorted(os.sched_getaffinity(0))
        machine = {"cores": cores, "quota": _CORE_QUOTA, "rdma": has_rdma(), "chunking": tuning.current.chunking}
        return {"host": leader, "job": job, **machine}

    said = together(channel, describe_host)
    by_host: dict[int, list[int]] = {}
    for rank, fields in enumerate(said):
        by_host.setdefault(fields["host"], []).append(rank)
    hosts = Topology(list(by_host.values()))
    oversubscribed |= any(_outnumber_cores([said[rank] for rank in ranks]) for ranks in hosts.islands)
    shared = _share_memory(channel, hosts, settings.transport)
    made: list[HostTransport] = []

    def make_transport() -> None:
        topology = Topology([[rank] for rank in range(hosts.size)]) if shared is None else hosts
        memory = shm.private(island_bytes(topology, channel.rank)) if shared is None else shared
        rdma, chunking = all(fields["rdma"] for fields in said), tuning.Chunking(*said[0]["chunking"])
        made.append(HostTransport(channel, hosts, topology, memory, oversubscribed, rdma, chunking))

    together(channel, make_transport)
    events = timeline(settings.trace, said[0]["job"], mpi.COMM_WORLD.Get_rank()) if settings.trace else None
    return Site(settings, presence, hosts, made[0], _translate(comm, mpi.COMM_WORLD), events)


def _outnumber_cores(ranks: list[dict[str, Any]]) -> bool:
    cores = {core for fields in ranks for core in fields["cores"]}
    return len(ranks) > min(len(cores), max(fields["quota"] for fields in ranks))


def _translate(comm: Any, into: Any) -> list[int]:
    own, other = comm.Get_group(), into.Get_group()
    ranks: list[int] = own.Translate_ranks(None, other)
    own.Free()
    other.Free()
    return ranks


def _share_memory(channel: Channel, hosts: Topology, transport: str) -> mmap.mmap | None:
    """None if the ranks exchange nothing but MPI messages."""
    if transport == "shm" and len(hosts.islands) > 1:
        raise ValueError(f"init: transport 'shm' needs one host, but the ranks are on {len(hosts.islands)}; use 'auto'")
    if transport != "mpi" and len(hosts.islands) < hosts.size:
        try:
            return _attach_all(channel, hosts)
        except OSError as error:
            if transport == "shm":
                raise ValueError(f"init: transport 'shm' cannot work: {error}") from None
            if channel.rank == 0:
                warn(f"using MPI messages, which are slower: {error}")
    return None


def _attach_all(channel: Channel, hosts: Topology) -> mmap.mmap:
    """Raises OSError on every rank if any cannot attach."""
    leader, nbytes = hosts.islands[hosts.island_of[channel.rank]][0], island_bytes(hosts, channel.rank)
    own, memory, problem = None, None, None
    try:
        own = shm.create(nbytes) if channel.rank == leader else None
    except OSError as error:
        problem = str(error)
    offer = share(channel, offer=own)[leader]["offer"]
    try:
        memory = offer and shm.attach(shm.Offer(*offer), nbytes)
    except OSError as error:
        problem = str(error)
    said = share(channel, problem=problem)
    if own:
        os.close(own.descriptor)
    for rank, fields in enumerate(said):
        if fields["problem"]:
            raise OSError(f"rank {rank} cannot share memory with its host's ranks ({fields['problem']})")
    assert memory is not None
    return memory
