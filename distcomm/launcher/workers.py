"""Worker processes that a rank starts with multiprocessing. They are no ranks, and must leave MPI alone."""

import json
import os
import sys
from typing import NamedTuple

_VARIABLE = "_DISTCOMM_PARENT"

# The fields of a Place, as each launcher gives them.
_LAUNCHERS_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


class Place(NamedTuple):
    """A rank's place in a group."""

    rank: int
    size: int
    local_rank: int
    local_size: int


def tell_workers(place: Place) -> None:
    os.environ[_VARIABLE] = json.dumps([os.getpid(), *place])


def place_of_parent() -> Place | None:
    """That of the rank whose worker this process is, if it is one."""
    if not (multiprocessing := sys.modules.get("multiprocessing")):
        return None
    # A spawned process, and the fork server, import the script before they know of their parent.
    importing = getattr(multiprocessing.current_process(), "_inheriting", False)
    if _VARIABLE in os.environ:
        pid, *place = json.loads(os.environ[_VARIABLE])
        return Place(*place) if pid != os.getpid() and (importing or multiprocessing.parent_process()) else None
    # The worker was started before the rank got to this line of the script.
    for names in _LAUNCHERS_VARIABLES if importing else ():
        if all(name in os.environ for name in names):
            place = [int(os.environ[name]) for name in names]
            os.environ[_VARIABLE] = json.dumps([os.getppid(), *place])  # for any later `init`
            return Place(*place)
    return None
