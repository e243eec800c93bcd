"""The environment variables of a rank: its place in the job, under torchrun's names, and its number of threads."""

import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from distcomm.limits import usable_cores

LOOPBACK = "127.0.0.1"
_TAKEN = "_DISTCOMM_TAKEN_PLACE"


@dataclass(frozen=True)
class Layout:
    """Where rank 0 can be reached, and the number of each rank's host, if the hosts have been surveyed."""

    address: str
    port: int
    host_of_rank: list[int]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def own_rank() -> int:
    return _from_mpiexec("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID")


def rank_variables(ranks: int, layout: Layout) -> dict[str, str]:
    """Decided on the rank's own host, because hosts differ in cores and in ranks."""
    rank, cores = own_rank(), usable_cores()
    local_ranks = _from_mpiexec("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    defaults = {
        "OMP_NUM_THREADS": str(max(1, cores // local_ranks)),  # OpenBLAS and MKL follow it too.
        "UCX_DEBUG_SIGNO": "0",  # UCX, which MPI loads, would take SIGHUP for a request to log more, and carry on.
    }
    if local_ranks > cores:
        defaults["OMPI_MCA_mpi_yield_when_idle"] = "1"
    place = {
        "RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_RANK": _from_mpiexec("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"),
        "LOCAL_WORLD_SIZE": local_ranks,
        "GROUP_RANK": layout.host_of_rank[rank] if layout.host_of_rank else rank // local_ranks,
        "MASTER_ADDR": LOOPBACK if local_ranks == ranks else layout.address,
        "MASTER_PORT": layout.port,
    }
    variables = defaults | dict(os.environ) | {name: str(value) for name, value in place.items()}
    return variables | mark_as_taken(variables)


def mark_as_taken(variables: Mapping[str, str]) -> dict[str, str]:
    """One more variable, which says that these describe an MPI rank, and not the programs that inherit them."""
    return {_TAKEN: repr([variables.get(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT")])}


def place_is_taken() -> bool:
    return mark_as_taken(os.environ).items() <= os.environ.items()


def _from_mpiexec(*names: str) -> int:
    return next(int(os.environ[name]) for name in names if name in os.environ)
