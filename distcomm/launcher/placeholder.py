"""What MPI's launcher starts in the place of a process that is already running, as joining.py describes.

The placeholder lives as long as that process. If one dies in the middle of the job, MPI's launcher therefore ends the
job, by killing the other placeholders. Each has a watcher in a session of its own, which then ends its real process.
"""

import contextlib
import json
import os
import select
import signal
import socket
from pathlib import Path

from distcomm.launcher import messages
from distcomm.launcher.variables import own_rank
from distcomm.launcher.verdict import GRACE_SECONDS

_IDENTITY = (
    "PMI_",
    "PMIX_",
    "OMPI_",
    "PRTE_",
    "ORTE_",
    "OPAL_",
    "MPI_LOCAL",
    "MPIR_CVAR",
    "I_MPI_",
    "HYDRA_",
    "HWLOC_",
)


def hold_place(job: str, *pids: str) -> None:
    rank = own_rank()
    process = os.pidfd_open(int(pids[rank]))
    lifeline, held = os.pipe()
    with messages.listen(f"{job}-{rank}") as listener:
        connection = None
        while not connection:
            if process in select.select([listener.fileno(), process], [], [])[0]:
                os._exit(1)
            connection = messages.accept(listener)
    if not os.fork():
        os.close(held)
        _watch(process, connection, lifeline)
        os._exit(0)
    identity = {name: value for name, value in os.environ.items() if name.startswith(_IDENTITY)}
    descriptors = [int(os.environ["PMI_FD"])] if "PMI_FD" in os.environ else []
    socket.send_fds(connection, [json.dumps(identity).encode()], descriptors)
    select.select([process], [], [])


def _watch(process: int, connection: socket.socket, lifeline: int) -> None:
    os.setsid()
    for descriptor in {0, 1, 2, int(os.environ.get("PMI_FD", 0))}:  # MPI's launcher would wait for them to close.
        os.close(descriptor)
    os.read(lifeline, 1)
    # The process's own launcher gets some time to end it first, and to name the one that failed.
    if not select.select([process], [], [], GRACE_SECONDS)[0]:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(process, signal.SIGKILL)
    connection.setblocking(False)
    with contextlib.suppress(OSError):
        for path in json.loads(messages.receive(connection) or "[]"):  # MPI removes its files only if all goes well.
            Path(path).unlink(missing_ok=True)
