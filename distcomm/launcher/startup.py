"""Starting MPI in a rank, and refusing to when it could only crash or run alone."""

import os
import shutil
import sys
from dataclasses import dataclass
from types import ModuleType

from distcomm.errors import DistcommError
from distcomm.launcher.library import Family, find_library
from distcomm.launcher.workers import place_of_parent


@dataclass(frozen=True)
class Launcher:
    """What started this process, and how many ranks it says it started."""

    name: str
    ranks: int


_OPEN_MPI = "Open MPI's mpiexec"
_MPICH = "MPICH's mpiexec"
_SLURM = "Slurm's srun"


def launched_by() -> Launcher | None:
    """The launcher of this process, going by the environment; None for a plain `python script.py`."""
    env = os.environ
    found = []
    if "OMPI_COMM_WORLD_SIZE" in env:
        found.append(Launcher(_OPEN_MPI, int(env["OMPI_COMM_WORLD_SIZE"])))
    # srun sets PMI_SIZE too, but only MPICH's launcher sets MPI_LOCALNRANKS.
    if "PMI_SIZE" in env and ("MPI_LOCALNRANKS" in env or "SLURM_STEP_NUM_TASKS" not in env):
        found.append(Launcher(_MPICH, int(env["PMI_SIZE"])))
    # A program run by hand in the shell of `srun --pty` is not one of that step's tasks.
    if "SLURM_STEP_NUM_TASKS" in env and "SLURM_PTY_PORT" not in env:
        found.append(Launcher(_SLURM, int(env["SLURM_STEP_NUM_TASKS"])))
    # A job started from inside another inherits the outer launcher's variables, so the library's own comes first.
    own = _OPEN_MPI if found and find_library().family is Family.OPEN_MPI else _MPICH
    return min(found, key=lambda launcher: launcher.name != own, default=None)


def load_mpi() -> ModuleType:
    """Import `mpi4py.MPI`, which initialises MPI. Raises DistcommError if the ranks cannot find each other."""
    if "mpi4py.MPI" not in sys.modules and place_of_parent():
        raise DistcommError("this process is a worker that a rank has spawned; only the rank itself may start MPI")
    library = find_library()
    launcher = launched_by()
    # MPICH dies of these inside the import, so they cannot wait for the check below.
    if launcher and library.family is Family.MPICH and "mpi4py.MPI" not in sys.modules:
        if launcher.name == _OPEN_MPI:
            raise _wrong_launcher(launcher)
        _check_room_for_mpich()
    from mpi4py import MPI

    running = MPI.Is_initialized() and not MPI.Is_finalized()
    if launcher and launcher.ranks > 1 and running and MPI.COMM_WORLD.size == 1:
        raise _wrong_launcher(launcher)
    return MPI


def free_in_dev_shm() -> int | None:
    """Bytes, or None if this process cannot write there."""
    return shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else None


def _check_room_for_mpich() -> None:
    ranks = int(os.environ.get("MPI_LOCALNRANKS", 1))
    if ranks > 1 and (free := free_in_dev_shm()) is not None and free < ranks << 20:
        raise DistcommError(
            f"/dev/shm has {free:,} bytes free, but MPICH cannot start without 1 MiB there for each of this host's "
            f"{ranks} ranks. Free some, or enlarge it, as with `docker run --shm-size=1g`."
        )


def _wrong_launcher(launcher: Launcher) -> DistcommError:
    library = find_library()
    remedy = f"{library.family.value}'s own mpiexec"
    if launcher.name == _SLURM:
        remedy = f"`srun --mpi={'pmix' if library.family is Family.OPEN_MPI else 'pmi2'}`"
    return DistcommError(
        f"wrong launcher: {launcher.name} started this job, but mpi4py loads {library.version} from {library.path}, "
        f"whose ranks cannot find each other under it. Start the job with `distcomm run -n {launcher.ranks} ...` "
        f"or with {remedy}."
    )
