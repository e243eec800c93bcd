"""Short jobs that mpiexec runs in the same places as the ranks. Through them distcomm reaches other hosts.

That needs no open port, and works wherever the ranks themselves can be started.
"""

import contextlib
import os
import re
import socket
import time

from distcomm.launcher import messages
from distcomm.launcher.variables import LOOPBACK, Layout, free_port, own_rank

_START_SECONDS = 2  # how long to wait for a keeper that is still starting


def survey() -> None:
    """Say where this rank will run. The parent is the daemon that MPI keeps for each of its hosts."""
    os.write(1, f"rank {own_rank()} host {socket.gethostname()} daemon {os.getppid()} port {free_port()}\n".encode())


def read_survey(output: str, ranks: int) -> Layout | None:
    """None unless every rank has answered."""
    found = re.findall(r"rank (\d+) host (\S+) daemon (\d+) port (\d+)", output)
    answers = sorted((int(rank), name, daemon, int(port)) for rank, name, daemon, port in found)
    if len(answers) != ranks:
        return None
    numbers: dict[tuple[str, str], int] = {}
    host_of_rank = [numbers.setdefault((name, daemon), len(numbers)) for _, name, daemon, _ in answers]
    _, first, _, port = answers[0]
    return Layout(LOOPBACK if all(name == first for name, _ in numbers) else first, port, host_of_rank)


def deliver(job: str, orders: str) -> None:
    """Hand the launching process's orders to this rank's keeper, unless it has ended."""
    deadline = time.monotonic() + _START_SECONDS
    while not (keeper := messages.connect(f"{job}-{own_rank()}")):
        if time.monotonic() > deadline:
            return
        time.sleep(0.05)
    with keeper, contextlib.suppress(OSError):
        keeper.send(orders.encode())
