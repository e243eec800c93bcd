"""Makes one MPI job of processes that are already running on one host.

They meet at a socket of rank 0, which then has MPI's own launcher start a placeholder for each. A placeholder hands its
identity to the real process, which starts MPI with it. placeholder.py has that side.
"""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from distcomm.errors import CollectiveTimeout, DistcommError, name_ranks, warn
from distcomm.launcher import messages
from distcomm.launcher.mpiexec import RANK_PREFIXES, Mpiexec
from distcomm.launcher.rank import mpi_files
from distcomm.launcher.startup import load_mpi

_POLL_SECONDS = 0.01
_WARN_AFTER = _LAUNCH_SECONDS = 60

_Found = TypeVar("_Found")
_launchers: list[subprocess.Popen[bytes]] = []  # Each ends by itself, just after this process.


class Meeting(NamedTuple):
    name: str  # All processes of the job have the same, and no other job of the host has it.
    rank: int
    size: int


def join(meeting: Meeting, timeout: float) -> None:
    """Starts MPI, unless this process is in such a job already."""
    if not 0 <= meeting.rank < meeting.size:
        raise DistcommError(f"this process is said to be rank {meeting.rank} of only {meeting.size}")
    if (mpi := sys.modules.get("mpi4py.MPI")) and mpi.Is_initialized():
        if mpi.Is_finalized() or mpi.COMM_WORLD.Get_size() > 1:
            return
        raise DistcommError(
            f"this process is rank {meeting.rank} of {meeting.size}, but it has already started MPI as a job of its "
            "own. Import mpi4py.MPI only after `dc.init` or `init_process_group`; with Lightning, import "
            f"distcomm.torch before making the Trainer. Or start the job with `distcomm run -n {meeting.size}`."
        )
    job = _lead(meeting, timeout) if meeting.rank == 0 else _follow(meeting, timeout)
    placeholder = _poll(lambda: messages.connect(f"{job}-{meeting.rank}"), _LAUNCH_SECONDS)
    if not placeholder:
        raise DistcommError("MPI's launcher has not started the process that was to let this one join the job")
    with placeholder:
        _take_identity(placeholder)
        load_mpi()
        with contextlib.suppress(OSError):  # If another rank has died, the placeholder is about to end this one.
            placeholder.send(json.dumps(sorted(mpi_files(os.getpid()))).encode())


def _poll(look: Callable[[], _Found | None], seconds: float) -> _Found | None:
    start, warned = time.monotonic(), False
    while not (found := look()) and (waited := time.monotonic() - start) < seconds:
        if waited > _WARN_AFTER and not warned:
            warned = True
            warn("this process is still waiting for the others that RANK and WORLD_SIZE speak of")
        time.sleep(_POLL_SECONDS)
    return found


def _lead(meeting: Meeting, timeout: float) -> str:
    """MPI's start has no deadline, so it begins only when all processes are here. Gives the placeholders' job."""
    pids, followers = {0: os.getpid()}, []
    with contextlib.ExitStack() as stack:
        try:
            listener = stack.enter_context(messages.listen(meeting.name))
        except OSError as error:
            raise DistcommError(f"another process is rank 0 of a job with this MASTER_PORT: {error}") from None
        listener.setblocking(False)

        def all_have_come() -> bool:
            with contextlib.suppress(BlockingIOError):
                while len(pids) < meeting.size:
                    if (follower := messages.accept(listener)) and (said := messages.receive(follower)):
                        followers.append(stack.enter_context(follower))
                        rank, size, pid = json.loads(said)
                        if size != meeting.size or pids.setdefault(rank, pid) != pid:
                            raise DistcommError(f"a process that is rank {rank} of {size} has no place in this job")
            return len(pids) == meeting.size

        try:
            if not _poll(all_have_come, timeout):
                raise _did_not_arrive([rank for rank in range(meeting.size) if rank not in pids], timeout)
            job = _start_placeholders([pids[rank] for rank in range(meeting.size)])
            answer = {"job": job}
        except BaseException as error:
            answer = {"error": f"rank 0 could not join the processes: {error or repr(error)}"[:1000]}
            raise
        finally:
            for follower in followers:
                with contextlib.suppress(OSError):
                    follower.send(json.dumps(answer).encode())
    return job


def _follow(meeting: Meeting, timeout: float) -> str:
    leader = _poll(lambda: messages.connect(meeting.name), timeout)
    if not leader:
        raise _did_not_arrive([0], timeout)
    with leader:
        leader.send(json.dumps([meeting.rank, meeting.size, os.getpid()]).encode())
        answer: dict[str, str] = json.loads(messages.receive(leader) or "{}")
    if "job" not in answer:
        raise DistcommError(answer.get("error", "rank 0 has ended before the processes were joined"))
    return answer["job"]


def _did_not_arrive(missing: list[int], timeout: float) -> CollectiveTimeout:
    return CollectiveTimeout(f"init: {name_ranks(missing)} did not arrive within the timeout of {timeout:g} s", missing)


def _start_placeholders(pids: list[int]) -> str:
    job = secrets.token_hex(8)
    with tempfile.TemporaryFile() as output:
        words = ["placeholder", "hold_place", job, *map(str, pids)]
        launcher = Mpiexec(len(pids), {}, {}).start_here(words, output)
        _launchers.append(launcher)

        def is_up() -> bool:
            return launcher.poll() is not None or messages.is_listening(f"{job}-0")

        if not _poll(is_up, _LAUNCH_SECONDS) or launcher.poll() is not None:
            launcher.kill()
            output.seek(0)
            raise DistcommError(f"MPI's launcher has failed: {output.read().decode(errors='replace').strip()}")
    return job


def _take_identity(placeholder: socket.socket) -> None:
    text, descriptors, _, _ = socket.recv_fds(placeholder, messages.MAX_BYTES, 1)
    if not text:
        raise DistcommError("another process of the job has ended before all had joined")
    for name in [name for name in os.environ if name.startswith(RANK_PREFIXES) and not name.startswith("TORCH")]:
        del os.environ[name]  # These are those of an outer job of one task, as under `srun torchrun`.
    os.environ.update(json.loads(text))
    for descriptor in descriptors:  # MPICH talks to its launcher through it.
        os.set_inheritable(descriptor, False)
        os.environ["PMI_FD"] = str(descriptor)
