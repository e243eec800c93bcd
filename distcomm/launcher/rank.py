"""What mpiexec starts for each rank of `distcomm run`: set the process up, then run the user's program.

It is run by path and imports nothing of distcomm, because thread counts must be set before NumPy loads.
"""

import atexit
import contextlib
import fcntl
import os
import runpy
import stat
import sys
import termios
import time
from urllib.parse import unquote_to_bytes

FAILURE_FILE = "_DISTCOMM_FAILURE_FILE"  # names a file by which a rank tells the launching process that it has failed
HOSTS_NAMED = "_DISTCOMM_HOSTS_NAMED"

_READ_SECONDS = 3  # how long the launcher may take to read a failing rank's output
_FORWARD_SECONDS = 0.2  # for it to pass that on, which cannot be seen from here


def share_cores() -> None:
    """Decided here, not by the launching process, because hosts differ in cores and in ranks."""
    ranks = int(os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") or os.environ.get("MPI_LOCALNRANKS") or 1)
    cores = len(os.sched_getaffinity(0))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // ranks)))  # OpenBLAS and MKL follow it too
    if ranks > cores:
        os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")


def run(arguments: list[str]) -> dict[str, object]:
    """Do what `python ARGUMENTS` does, and return the program's globals."""
    is_module = arguments[0] == "-m"
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(arguments[0]))
    sys.argv = arguments[1:] if is_module else arguments
    if is_module:
        return runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    return runpy.run_path(sys.argv[0], run_name="__main__")


def mpi_is_loaded() -> bool:
    return "mpi4py.MPI" in sys.modules


def let_output_leave() -> None:
    """Call before an abort, on which MPICH's launcher drops whatever output it has not yet read."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    deadline = time.monotonic() + _READ_SECONDS
    with contextlib.suppress(KeyboardInterrupt):
        while (_has_unread(1) or _has_unread(2)) and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(_FORWARD_SECONDS)


def _has_unread(fd: int) -> bool:
    try:
        return stat.S_ISFIFO(os.fstat(fd).st_mode) and any(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))
    except OSError:  # the program has closed it
        return False


class FailureReport:
    """Tells mpiexec that this rank has failed; and the launching process too, in case mpiexec gets stuck."""

    def __init__(self) -> None:
        self._path, self._pid = os.environ.pop(FAILURE_FILE, ""), os.getpid()
        self._hosts_named = bool(os.environ.pop(HOSTS_NAMED, ""))
        self._failed, self._early_code = False, 0
        atexit.register(self._at_exit)  # first, so that it runs after the program's own handlers

    def end_job(self, exit_code: int) -> None:
        """Stops the other ranks from waiting for this one in MPI_Init or MPI_Finalize."""
        self._failed = True
        if mpi_is_loaded():
            from mpi4py.run import set_abort_status

            set_abort_status(exit_code)  # the abort itself comes after every exit handler
            if self._hosts_named:
                self._write("")  # now: an abort over a cut link may never return
        else:
            self._early_code = exit_code

    def _at_exit(self) -> None:
        if not self._failed or os.getpid() != self._pid:
            return
        let_output_leave()
        if self._early_code:
            self._write(str(self._early_code % 256))
            if "PMI_FD" in os.environ:
                # MPICH's launcher overlooks a rank that exits before MPI_Init, so send what MPI_Abort would have sent.
                os.write(int(os.environ["PMI_FD"]), b"cmd=abort exitcode=%d\n" % self._early_code)

    def _write(self, text: str) -> None:
        if self._path and os.getpid() == self._pid:  # not in a forked child
            with contextlib.suppress(OSError), open(self._path, "w") as file:  # only the launching host has the folder
                file.write(text)


if __name__ == "__main__":
    share_cores()
    report = FailureReport()
    # Whole lines, at once: blocks would be lost in an abort, and single words would mix with other ranks' words.
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    arguments = [os.fsdecode(unquote_to_bytes(word.removeprefix("+"))) for word in sys.argv[1:]]
    try:
        program_globals = run(arguments)  # kept, so that its objects live as long as under plain `python`
    except SystemExit as request:
        # Once MPI runs, an exit is orderly: the other ranks may have a report to finish.
        if request.code and not mpi_is_loaded():
            report.end_job(request.code if isinstance(request.code, int) else 1)
        raise
    except Exception:
        report.end_job(1)
        raise
