"""Running a job: mpiexec's command line and environment, and making sure that it ends."""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from distcomm.launcher.hosts import place
from distcomm.launcher.library import Family, find_library, find_mpiexec
from distcomm.launcher.rank import FAILURE_FILE, HOSTS_NAMED

_RANK_SCRIPT = Path(__file__).with_name("rank.py")
_GRACE_SECONDS = 3  # for each of two signals, which keeps a Ctrl-C under ten seconds
_PR_SET_PDEATHSIG = 1

# MPICH gives remote ranks the whole environment; Open MPI only the variables that it is told to.
_FORWARDED_PREFIXES = ("DISTCOMM_", "PYTHON", "MPI4PY_", "OMP_", "NCCL_", "UCX_", "FI_", "LD_LIBRARY_PATH")

# What a launcher tells its own ranks. A job started by one of those ranks must not take them for its own.
_RANK_PREFIXES = ("PMI_", "PMIX_RANK", "PMIX_NAMESPACE", "PMIX_SERVER_", "OMPI_COMM_WORLD_", "OMPI_UNIVERSE_SIZE")


def launch(
    arguments: Sequence[str],
    ranks: int,
    *,
    hosts: list[str] | None = None,
    tag_output: bool = False,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> int:
    """Run `python ARGUMENTS` (a script, or `-m` and a module, then its arguments) on `ranks` ranks.

    Returns the job's exit code. `hosts` holds entries such as "node1:4"; `env` adds variables on every rank.
    The job is ended before any exception leaves, be it KeyboardInterrupt or subprocess.TimeoutExpired.
    """
    if ranks < 1:
        raise ValueError(f"a job needs at least 1 rank, not {ranks}")
    env = env or {}
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_RANK_PREFIXES)}
    forwarded = sorted({name for name in environment if name.startswith(_FORWARDED_PREFIXES)}.union(env))
    placement = "" if hosts is None else ",".join(f"{name}:{count}" for name, count in place(hosts, ranks).items())
    command = [find_mpiexec(), "-n", str(ranks), *_options(placement, tag_output, forwarded)]
    # mpiexec acts on words such as ":" and "--mca" wherever they stand, and drops empty ones.
    command += [sys.executable, str(_RANK_SCRIPT), *("+" + quote(os.fsencode(word)) for word in arguments)]
    if hosts is None and find_library().family is Family.MPICH:
        return _supervise(command, {**environment, **env}, timeout, None)
    with tempfile.TemporaryDirectory(prefix="distcomm-") as folder:
        failed = Path(folder, "failed")
        reporting = {FAILURE_FILE: str(failed), HOSTS_NAMED: "" if hosts is None else "1"}
        return _supervise(command, {**environment, **env, **reporting}, timeout, failed)


def _options(placement: str, tag_output: bool, forwarded: list[str]) -> list[str]:
    if find_library().family is Family.MPICH:
        return (["-hosts", placement] if placement else []) + (["-prepend-rank"] if tag_output else [])
    # Open MPI's default binds a rank to one core, which its background thread would have to share.
    options = ["--oversubscribe", "--bind-to", "none", "--allow-run-as-root"]
    options += ["--host", placement] if placement else []
    options += ["--tag-output"] if tag_output else []
    return options + [word for name in forwarded for word in ("-x", name)]


def _supervise(command: list[str], environment: dict[str, str], timeout: float | None, failed: Path | None) -> int:
    prctl = ctypes.CDLL(None).prctl
    # In a session of its own, mpiexec gets each signal once, from here: a second makes it quit without cleaning up.
    # If this process is killed outright, the kernel sends the signal.
    mpiexec = subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL if _in_background() else None,
        start_new_session=True,
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
    )
    try:
        code = _wait_until_failure(mpiexec, timeout, failed) if failed else mpiexec.wait(timeout)
    except BaseException as error:
        _end(mpiexec, signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM)
        raise
    finally:
        if find_library().family is Family.OPEN_MPI:
            # A launcher that was killed or crashed leaves this, and the next one to get its process id cannot start.
            shutil.rmtree(Path(tempfile.gettempdir(), f"ompi.{mpiexec.pid}"), ignore_errors=True)
    return code if code >= 0 else 128 - code


def _wait_until_failure(mpiexec: subprocess.Popen[bytes], timeout: float | None, failed: Path) -> int:
    """Once a rank has failed, do not wait long.

    Open MPI's launcher waits on for a host that it cannot reach, and can hang or crash while it ends a rank that is
    still connecting to it.
    """
    start = time.monotonic()
    while not failed.exists():
        with contextlib.suppress(subprocess.TimeoutExpired):
            mpiexec.wait(0.1)
            break
        if timeout is not None and time.monotonic() - start > timeout:
            raise subprocess.TimeoutExpired(mpiexec.args, timeout)
    try:
        code = mpiexec.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        _end(mpiexec, signal.SIGTERM)
        code = 1
    return int(failed.read_text() or code) if failed.exists() else code


def _in_background() -> bool:
    """Whether standard input is a terminal that is some other job's to read, as after `distcomm run ... &`."""
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:
        return False


def _end(mpiexec: subprocess.Popen[bytes], first: signal.Signals) -> None:
    """Ranks blocked inside MPI never run Python's SIGINT handler, so ask twice and then insist."""
    for request in (first, signal.SIGTERM):
        mpiexec.send_signal(request)
        with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            mpiexec.wait(_GRACE_SECONDS)
    mpiexec.kill()
    mpiexec.wait()
