"""The checks that every rank of a job goes through together, from starting a group to using it."""

import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType

import distcomm
from distcomm.cli.doctor.findings import Finding, ok, problem, warning
from distcomm.cli.doctor.gpus import check_gpus
from distcomm.cli.doctor.hosts import check_hosts, look_around
from distcomm.cli.doctor.reduction import check_all_reduce
from distcomm.runtime.site import Site

_REACH_PEERS = (
    "check that every rank is alive and that the hosts reach each other on all ports; "
    "with several networks, name one in UCX_NET_DEVICES or FI_TCP_IFACE"
)


def check_job(mpi: ModuleType, timeout: float) -> Iterator[Finding]:
    yield _check_threads(mpi)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            world = distcomm.init(timeout=timeout)
    except distcomm.CollectiveTimeout as error:
        yield problem("job", str(error), _REACH_PEERS)
        return
    except (distcomm.DistcommError, ValueError) as error:
        remedy = "correct the DISTCOMM_ variables or the file that DISTCOMM_CONFIG names, alike on every host"
        yield problem("settings", str(error), remedy)
        return

    with world:
        site = world._member.site
        try:
            yield from check_hosts(world.all_gather_object(look_around()), site.hosts.islands)
            yield _explain_transport(site, [str(each.message) for each in caught])
            remedy = "run again with DISTCOMM_TRANSPORT=mpi, which rules out distcomm's shared memory"
            yield check_all_reduce(world, "all_reduce", remedy)
            yield from check_gpus(world)
        except distcomm.DistcommError as error:
            yield problem("job", str(error), _REACH_PEERS)


def _check_threads(mpi: ModuleType) -> Finding:
    level = mpi.Query_thread()
    if level == mpi.THREAD_MULTIPLE:
        return ok("threads", "MPI's level is 'multiple'")
    name = {mpi.THREAD_SINGLE: "single", mpi.THREAD_FUNNELED: "funneled", mpi.THREAD_SERIALIZED: "serialized"}[level]
    return warning(
        "threads",
        f"MPI's level is {name!r}, and async calls need 'multiple'",
        "unset MPI4PY_RC_THREAD_LEVEL and MPI4PY_RC_THREADS, or use an MPI that was built for threads",
    )


def _explain_transport(site: Site, complaints: Sequence[str]) -> Finding:
    name, hosts = site.host.name, site.hosts
    if site.settings.transport != "auto" and hosts.size > 1:
        return ok("transport", f"{name}, as the setting transport asks")
    if len(site.host.topology.islands) > len(hosts.islands):
        return warning(
            "transport",
            f"{name}, since shared memory failed: {' '.join(complaints)}",
            "run a host's ranks as one user and in one container, so that they can open each other's /proc/PID/fd",
        )
    reason = {
        "shm": "all ranks are on one host",
        "mpi": "no two ranks share a host",
        "shm+mpi": "ranks share memory within a host, and MPI connects the hosts",
    }[name]
    return ok("transport", f"{name}, since {reason}")
