"""Which MPI library mpi4py loads and which mpiexec belongs to it, found without initialising MPI."""

import ctypes
import enum
import functools
import importlib.util
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from distcomm.errors import DistcommError

_VERSION_BYTES = 1 << 16  # above every library's MPI_MAX_LIBRARY_VERSION_STRING


class Family(enum.Enum):
    """MPIs whose launchers and libraries understand each other. Intel MPI and MVAPICH derive from MPICH."""

    MPICH = "MPICH"
    OPEN_MPI = "Open MPI"


_MPIEXEC_NAMES = {
    # Debian installs both families side by side, under suffixes, and points the plain name at either.
    Family.MPICH: ("mpiexec.mpich", "mpiexec", "mpiexec.hydra"),
    Family.OPEN_MPI: ("mpiexec.openmpi", "mpiexec"),
}
_MPIEXEC_BANNERS = {
    Family.MPICH: (b"HYDRA", b"Intel(R) MPI"),
    Family.OPEN_MPI: (b"Open MPI", b"OpenRTE"),
}


@dataclass(frozen=True)
class Library:
    """An MPI shared library."""

    family: Family
    version: str
    path: Path


class _SymbolInfo(ctypes.Structure):
    """Dl_info of dladdr(3)."""

    _fields_ = (
        ("file", ctypes.c_char_p),
        ("file_address", ctypes.c_void_p),
        ("symbol", ctypes.c_char_p),
        ("symbol_address", ctypes.c_void_p),
    )


@functools.cache
def find_library() -> Library:
    """The library that `import mpi4py.MPI` uses."""
    # Importing the extension would initialise MPI. Opening it as a plain shared object only links it.
    try:
        spec = importlib.util.find_spec("mpi4py.MPI")
        if spec is None:
            raise ImportError("mpi4py has no extension module for this MPI")
        extension = ctypes.CDLL(spec.origin)
    except (ImportError, OSError, RuntimeError) as error:
        raise DistcommError(
            "mpi4py cannot load an MPI library. Run `pip install mpich`, or load your cluster's MPI module, or build "
            f"mpi4py for your MPI with `pip install --force-reinstall --no-binary mpi4py mpi4py`. The cause: {error}"
        ) from error
    version = ctypes.create_string_buffer(_VERSION_BYTES)
    extension.MPI_Get_library_version(version, ctypes.byref(ctypes.c_int()))
    symbol = _SymbolInfo()
    ctypes.CDLL(None).dladdr(extension.PMPI_Get_library_version, ctypes.byref(symbol))
    headline = version.value.decode(errors="replace").strip().partition("\n")[0].partition(",")[0]
    return Library(
        family=Family.OPEN_MPI if hasattr(extension, "ompi_mpi_comm_self") else Family.MPICH,
        version=" ".join(headline.split()),
        path=Path(os.fsdecode(symbol.file)).resolve(),
    )


def family_of(mpiexec: str) -> Family | None:
    """The family that a launcher says it belongs to."""
    banner = subprocess.run([mpiexec, "--version"], stdin=subprocess.DEVNULL, capture_output=True).stdout
    return next((family for family, marks in _MPIEXEC_BANNERS.items() if any(m in banner for m in marks)), None)


@functools.cache
def find_mpiexec() -> str:
    """The launcher installed beside the library, else the first of its family on PATH."""
    library = find_library()
    folders = [str(parent / "bin") for parent in library.path.parents[:4]] + os.get_exec_path()
    for folder in folders:
        for name in _MPIEXEC_NAMES[library.family]:
            mpiexec = shutil.which(name, path=folder)
            if mpiexec and family_of(mpiexec) is library.family:
                return mpiexec
    raise DistcommError(
        f"mpi4py loads {library.version} from {library.path}, but {library.family.value}'s mpiexec is neither beside "
        "it nor on PATH. Add its folder to PATH, or run `pip install mpich` for an MPI that brings its own."
    )
