"""Lets frameworks see the job that a process is in, when the backend is imported."""

import os
import socket
import sys
from collections.abc import Callable
from types import ModuleType

import distcomm as dc
from distcomm.launcher import launched_by
from distcomm.launcher.foreign import is_mpis_rank
from distcomm.launcher.rank import ImportHook
from distcomm.launcher.variables import LOOPBACK, free_port, mark_as_taken
from distcomm.launcher.workers import place_of_parent
from distcomm.runtime import work

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT")
_LIGHTNINGS_MPI_MODULES = ("lightning.fabric.plugins.environments.mpi", "lightning_fabric.plugins.environments.mpi")


def prepare() -> None:
    if not launched_by():
        _keep_lightning_from_starting_mpi()
    elif work.forked or place_of_parent() or all(name in os.environ for name in _VARIABLES):
        return
    elif is_mpis_rank():
        _set_missing(_meet())
    elif "WORLD_SIZE" not in os.environ:  # A lone rank leaves MPI alone, since it may yet spawn the job's processes.
        _set_missing((0, 1, 0, 1, 0, LOOPBACK, free_port()))


def _set_missing(values: tuple[object, ...]) -> None:
    for name, value in zip(_VARIABLES, values, strict=True):
        os.environ.setdefault(name, str(value))
    os.environ.update(mark_as_taken(os.environ))


def _meet() -> tuple[object, ...]:
    """The ranks must meet to learn rank 0's address and port."""
    with dc.init() as world:
        hosts = world._member.site.hosts
        address = LOOPBACK if len(hosts.islands) == 1 else socket.gethostname()
        master = world.broadcast_object((address, free_port()) if world.rank == 0 else None)
        return (world.rank, world.size, world.local_rank, world.local_size, hosts.island_of[world.rank], *master)


def _keep_lightning_from_starting_mpi() -> None:
    """Lightning starts MPI just to learn that MPI's launcher did not start the process. It could not be joined then."""

    def without_mpi(load: Callable[[ModuleType], None], module: ModuleType) -> None:
        load(module)
        vars(module)["_MPI4PY_AVAILABLE"] = False

    for name in _LIGHTNINGS_MPI_MODULES:
        if name in sys.modules:
            without_mpi(lambda _: None, sys.modules[name])
        else:
            ImportHook(name, without_mpi)
