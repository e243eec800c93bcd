"""Checks of the MPI library and its launchers, which need no running job."""

import shutil
from collections.abc import Iterator

from distcomm.cli.doctor.findings import Finding, ok, problem, warning
from distcomm.errors import DistcommError
from distcomm.launcher.library import family_of, find_library, find_mpiexec


def check_installation(must_launch: bool) -> Iterator[Finding]:
    """A job that something else has started, such as srun, does without mpiexec."""
    try:
        library = find_library()
    except DistcommError as error:
        yield problem("MPI library", "none can be loaded", str(error))
        return
    yield ok("MPI library", f"{library.version}, from {library.path}")

    try:
        yield ok("mpiexec", f"{find_mpiexec()}, which belongs to the library")
    except DistcommError as error:
        yield (problem if must_launch else warning)("mpiexec", "`distcomm run` cannot start jobs", str(error))

    if (mpirun := shutil.which("mpirun")) and (family := family_of(mpirun)) is not library.family:
        yield warning(
            "mpirun on PATH",
            f"{mpirun} belongs to {family.value if family else 'an unknown MPI'}, not to {library.family.value}",
            f"start jobs with `distcomm run`, or put the folder of {library.family.value}'s launcher first on PATH",
        )
