"""Checks of the hosts that a job runs on: placement, cores, versions, instruction sets and /dev/shm."""

import os
import platform
import socket
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version

import distcomm._native as _native
from distcomm.cli.doctor.findings import Finding, by_rank, counted, ok, problem, warning
from distcomm.launcher.library import find_library
from distcomm.launcher.startup import free_in_dev_shm
from distcomm.limits import core_quota

_SHM_PER_RANK = 16 << 20  # Open MPI's default segment, which is more than MPICH's


@dataclass(frozen=True)
class Place:
    """What one rank sees of its host."""

    name: str
    cores: frozenset[int]
    host_cores: int
    versions: str
    instruction_set: str
    shm_free: int
    core_quota: int = sys.maxsize  # a container's CPU limit, which its ranks share


def look_around() -> Place:
    return Place(
        name=socket.gethostname(),
        cores=frozenset(os.sched_getaffinity(0)),
        host_cores=os.cpu_count() or 1,
        versions=f"distcomm {version('distcomm')}, {find_library().version}",
        instruction_set=f"{_native.instruction_set()} ({platform.machine()})",
        shm_free=free_in_dev_shm() or 0,
        core_quota=core_quota(),
    )


def check_hosts(places: Sequence[Place], islands: Sequence[Sequence[int]]) -> Iterator[Finding]:
    """`places` is by rank, and `islands` lists each host's ranks."""
    hosts = [[places[rank] for rank in island] for island in islands]
    listed = ", ".join(f"{host[0].name} ({len(host)})" for host in hosts)
    yield ok("hosts", f"{counted(len(places), 'rank')} on {counted(len(hosts), 'host')}: {listed}")
    yield _check_cores(hosts)

    versions = [place.versions for place in places]
    if len(set(versions)) == 1:
        yield ok("versions", versions[0])
    else:
        yield problem("versions", by_rank(versions), "give every host the same Python environment and the same MPI")
    yield ok("instruction set", by_rank(place.instruction_set for place in places))
    yield check_shm(*min(((host[0], len(host)) for host in hosts), key=lambda pair: pair[0].shm_free / pair[1]))


def _check_cores(hosts: Sequence[Sequence[Place]]) -> Finding:
    for host in hosts:
        cores = len({core for place in host for core in place.cores})
        if len(host) > cores:
            return warning(
                "cores",
                f"{len(host)} ranks share {counted(cores, 'core')} on {host[0].name}, so they take turns",
                "for speed, start at most one rank a core",
            )
        if len(host) > (quota := max(place.core_quota for place in host)):
            return warning(
                "cores",
                f"{len(host)} ranks share a CPU limit of {counted(quota, 'core')} on {host[0].name}",
                "for speed, start at most one rank a core, or raise the limit, as with `docker run --cpus`",
            )
    for host in hosts:
        if host[0].host_cores >= 2 * len(host) and any(len(place.cores) == 1 for place in host):
            return warning(
                "cores",
                f"ranks on {host[0].name} are bound to one core each, which async calls must share with the program",
                "use `distcomm run`, `mpirun --bind-to none` or `srun --cpus-per-task=2`",
            )
    return ok("cores", "at least one for each rank")


def check_shm(place: Place, ranks: int) -> Finding:
    text = f"{place.shm_free >> 20} MiB free on {place.name}"
    if ranks == 1 or place.shm_free >= ranks * _SHM_PER_RANK:
        return ok("/dev/shm", f"{text}; only MPI's own transport uses it")
    return warning(
        "/dev/shm",
        f"{text}, little for MPI's own transport between {ranks} ranks; distcomm's shared memory is not there",
        f"give it {ranks * _SHM_PER_RANK >> 20} MiB or more, as with `docker run --shm-size=1g`",
    )
