"""Starting a group: settings that agree, which ranks share a host, and their shared memory."""

import mmap
import os
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from distcomm.errors import CollectiveTimeout, DistcommError, located
from distcomm.group import lifetime
from distcomm.group.agreement import check_failures, check_same, share
from distcomm.group.presence import Presence
from distcomm.group.work import check_not_forked
from distcomm.launcher import load_mpi
from distcomm.schedules.steps import Topology
from distcomm.settings import SHARED, Settings, load_settings
from distcomm.trace import Timeline, check_folder, timeline
from distcomm.transports import shm
from distcomm.transports.host import HostTransport, choose_framing, describe_machine, island_bytes
from distcomm.transports.mpi import Channel, poll


@dataclass
class Site:
    """What a rank has once its group has started."""

    settings: Settings
    presence: Presence
    hosts: Topology
    host: HostTransport
    world_ranks: list[int]
    timeline: Timeline | None


def join(comm: Any, config: Any, keywords: Mapping[str, Any]) -> Site:
    check_not_forked()
    mpi = load_mpi()
    if not mpi.Is_initialized() or mpi.Is_finalized():
        raise DistcommError("init: MPI is not running: it has been finalised, or mpi4py was told not to initialise it")
    lifetime.install_hooks()
    lifetime.sweep()
    comm = mpi.COMM_WORLD if comm is None else comm
    if not isinstance(comm, mpi.Intracomm):
        raise TypeError(f"init: comm must be an mpi4py intracommunicator, not {type(comm).__name__}")
    if comm == mpi.COMM_NULL:
        raise ValueError("init: comm is the null communicator, which has no ranks")
    settings, failure = Settings(), None
    try:
        settings = load_settings(config, keywords)
        if settings.trace:
            check_folder(settings.trace)
    except (ValueError, TypeError) as error:
        failure = located(error, "init")  # the other ranks must hear of it first

    def watch(_: int, seconds: float) -> None:
        if seconds > settings.timeout:
            lifetime.doom("a rank never called init")
            others = [rank for rank in range(comm.Get_size()) if rank != comm.Get_rank()]
            message = f"init: not all ranks arrived within the timeout of {settings.timeout:g} s"
            raise CollectiveTimeout(message, others if len(others) == 1 else ())

    own, request = comm.Idup()
    poll(request.Test, watch)
    return start(own, settings, failure)


def start(comm: Any, settings: Settings, failure: Exception | None = None, crowded: bool = False) -> Site:
    """Takes over a new communicator. `crowded` says that the job is known to have more ranks than cores."""
    mpi = load_mpi()
    comm.Set_errhandler(mpi.ERRORS_RETURN)
    presence = Presence(comm, settings.timeout)
    channel = presence.channel
    try:
        shared = {name: getattr(settings, name) for name in SHARED}
        said = share(channel, error=failure and f"{type(failure).__name__}: {failure}", **shared)
        if failure:
            raise failure
        check_failures(said)
        for name in SHARED:
            check_same(said, name, f"the setting {name}")

        neighbours = comm.Split_type(mpi.COMM_TYPE_SHARED)  # blocking, but everyone is here
        said = share(
            channel,
            host=_translate(neighbours, comm)[0],
            cores=sorted(os.sched_getaffinity(0)),
            machine=describe_machine(),
            job=f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}" if channel.rank == 0 else "",
        )
        neighbours.Free()
        members: dict[int, list[int]] = {}
        for rank, fields in enumerate(said):
            members.setdefault(fields["host"], []).append(rank)
        hosts = Topology(list(members.values()))
        crowded |= any(len(ranks) > len({core for r in ranks for core in said[r]["cores"]}) for ranks in hosts.islands)
        topology, memory = _share_memory(channel, hosts, settings.transport)
    except CollectiveTimeout:
        lifetime.doom("a rank was lost during init")
        raise
    except (DistcommError, ValueError, TypeError):
        comm.Free()
        raise
    events = timeline(settings.trace, said[0]["job"], mpi.COMM_WORLD.Get_rank()) if settings.trace else None
    framing = choose_framing(hosts, [fields["machine"] for fields in said])
    host = HostTransport(channel, hosts, topology, memory, crowded, framing)
    return Site(settings, presence, hosts, host, _translate(comm, mpi.COMM_WORLD), events)


def _translate(comm: Any, into: Any) -> list[int]:
    own, other = comm.Get_group(), into.Get_group()
    ranks: list[int] = own.Translate_ranks(None, other)
    own.Free()
    other.Free()
    return ranks


def _share_memory(channel: Channel, hosts: Topology, transport: str) -> tuple[Topology, mmap.mmap]:
    if transport == "shm" and len(hosts.islands) > 1:
        raise ValueError(f"init: transport 'shm' needs one host, but the ranks are on {len(hosts.islands)}; use 'auto'")
    if transport != "mpi" and len(hosts.islands) < hosts.size:
        try:
            return hosts, _attach_all(channel, hosts)
        except OSError as error:
            if transport == "shm":
                raise ValueError(f"init: transport 'shm' cannot work: {error}") from None
            if channel.rank == 0:
                warnings.warn(f"distcomm: using MPI messages, which are slower: {error}", RuntimeWarning, stacklevel=1)
    alone = Topology([[rank] for rank in range(hosts.size)])
    return alone, shm.private(island_bytes(alone, channel.rank))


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
