"""mpiexec's command line and environment, and its process."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

from distcomm.launcher.library import Family, find_library, find_mpiexec
from distcomm.launcher.processes import die_with_parent
from distcomm.launcher.signals import deafen

_BOOT = [sys.executable, "-S", "-P", str(Path(__file__).with_name("boot.py"))]

# MPICH gives remote ranks the whole environment; Open MPI only the variables that it is told to.
_FORWARDED_PREFIXES = ("DISTCOMM_", "PYTHON", "MPI4PY_", "OMP_", "NCCL_", "UCX_", "FI_", "LD_LIBRARY_PATH")

# What a launcher tells its own ranks. A job started by one of those ranks must not take them for its own.
RANK_PREFIXES = (
    *("PMI_", "PMIX_RANK", "PMIX_NAMESPACE", "PMIX_SERVER_", "OMPI_COMM_WORLD_", "OMPI_UNIVERSE_SIZE"),
    "TORCHELASTIC_",
)

# With a variable that starts like any of these, mpiexec chooses hosts by itself.
HOST_LISTS = (
    *("SLURM_JOB", "SLURM_NODELIST", "PBS_NODEFILE", "LSB_JOBID", "PE_HOSTFILE", "LOADL_HOSTFILE", "COBALT_NODEFILE"),
    *("HYDRA_HOST_FILE", "I_MPI_HYDRA_HOST_FILE", "PRTE_MCA_prte_default_hostfile", "OMPI_MCA_orte_default_hostfile"),
)

_DEFAULTS = {
    "I_MPI_PIN": "off",  # Intel MPI would bind each rank to cores of its own.
    "SLURM_OVERLAP": "1",  # Slurm would make an errand wait until the ranks have ended.
    # Open MPI would blame the first rank that distcomm ends, whichever has failed. Version 4 has the other name.
    "PRTE_MCA_prte_allowed_exit_without_sync": "1",
    "OMPI_MCA_orte_allowed_exit_without_sync": "1",
}
if not any(" " in word for word in _BOOT):  # Open MPI splits this command at spaces.
    _DEFAULTS["PRTE_MCA_prte_launch_agent"] = " ".join([*_BOOT, "signals", "run_deaf", "prted"])


class Mpiexec:
    """Starts functions of this package on `ranks` processes, in the same places each time."""

    def __init__(self, ranks: int, placement: Mapping[str, int], env: Mapping[str, str]) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(RANK_PREFIXES)}
        # This loads the library, which may take over signals, so it has to come before distcomm catches them.
        self._program, self._ranks = find_mpiexec(), ranks
        self._environment = {**_DEFAULTS, **inherited, **env}
        self._forwarded = sorted({name for name in inherited if name.startswith(_FORWARDED_PREFIXES)}.union(env))
        self._hosts = [f"{name}:{count}" for name, count in placement.items()]

    @contextlib.contextmanager
    def running(
        self, words: Sequence[str], *, tag_output: bool = False, **streams: Any
    ) -> Iterator[subprocess.Popen[bytes]]:
        """`words` are those of boot.py. Leaving the block kills mpiexec, and the ranks' keepers then do the rest."""
        with contextlib.ExitStack() as stack:
            command = self._command(words, self._options(tag_output, stack))
            process = subprocess.Popen(
                command, env=self._environment, start_new_session=True, preexec_fn=_prepare, **streams
            )
            stack.enter_context(process)
            stack.callback(_kill, process)
            yield process

    def start_here(self, words: Sequence[str], output: IO[bytes]) -> subprocess.Popen[bytes]:
        """Starts the processes on this host, whatever a scheduler has allotted. They may outlive this process."""
        # Here it is Open MPI's launcher that must end the job when a process has gone without finalising.
        environment = {
            name: value
            for name, value in self._environment.items()
            if not name.startswith(HOST_LISTS) and not name.endswith("allowed_exit_without_sync")
        }
        with contextlib.ExitStack() as stack:
            command = self._command(words, self._options(False, stack))
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        return subprocess.Popen(command, env=environment, start_new_session=True, preexec_fn=deafen, **streams)

    def _command(self, words: Sequence[str], options: list[str]) -> list[str]:
        # mpiexec acts on words such as ":" and "--mca" wherever they stand, and drops empty ones.
        quoted = ["+" + quote(os.fsencode(word)) for word in words]
        return [self._program, *options, "-n", str(self._ranks), *_BOOT, *quoted]

    def _options(self, tag_output: bool, stack: contextlib.ExitStack) -> list[str]:
        library = find_library()
        if library.family is Family.OPEN_MPI:
            # Open MPI's default binds a rank to one core, which its background thread would have to share.
            options = ["--oversubscribe", "--bind-to", "none", "--allow-run-as-root"]
            options += ["--host", ",".join(self._hosts)] if self._hosts else []
            options += ["--tag-output"] if tag_output else []
            return options + [word for name in self._forwarded for word in ("-x", name)]
        options = ["-prepend-rank"] if tag_output else []
        if self._hosts:
            # Intel MPI takes counts only from a file. One with no name cannot be left behind.
            file = stack.enter_context(tempfile.TemporaryFile("w", buffering=1))  # noqa: SIM115
            file.write("\n".join(self._hosts) + "\n")
            options += ["-machinefile", f"/proc/{os.getpid()}/fd/{file.fileno()}"]
        return options


def _prepare() -> None:
    deafen()
    die_with_parent()


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        process.kill()
    process.wait()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # An ssh to a host that cannot be reached would stay.
    if find_library().family is Family.OPEN_MPI:
        # A launcher that was killed or crashed leaves this, and the next one to get its process id cannot start.
        shutil.rmtree(Path(tempfile.gettempdir(), f"ompi.{process.pid}"), ignore_errors=True)
        for session in Path(tempfile.gettempdir()).glob(f"ompi.*.{os.geteuid()}/pid.{process.pid}"):  # version 4
            shutil.rmtree(session, ignore_errors=True)
            with contextlib.suppress(OSError):  # Other jobs may be using it.
                session.parent.rmdir()
