"""The launching process's line to the ranks' keepers.

Keepers on this host connect to a Unix socket. Those on other hosts report through mpiexec's standard error, and get
their orders from an errand.
"""

import contextlib
import json
import queue
import selectors
import socket
import subprocess
import time

from distcomm.launcher import messages
from distcomm.launcher.messages import Orders, Status
from distcomm.launcher.mpiexec import Mpiexec

_ERRAND_SECONDS = 2  # how long this host's ranks wait for a signal, so that all hosts get it at about the same time


class Keepers:
    """`stack` closes the sockets and ends the errands."""

    def __init__(self, job: str, mpiexec: Mpiexec, stack: contextlib.ExitStack) -> None:
        self._job, self._mpiexec, self._stack = job, mpiexec, stack
        self._listener = stack.enter_context(messages.listen(job))
        self._selector = stack.enter_context(selectors.DefaultSelector())
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._local: dict[socket.socket, Status | None] = {}
        self._relayed = queue.SimpleQueue[bytes]()
        self._orders, self._ordered_at = Orders(), 0.0
        self._sent_here: dict[socket.socket, bytes] = {}
        self._sent_away = messages.encode(self._orders)
        self._errand: subprocess.Popen[bytes] | None = None
        self._any_remote = False
        self.lost_one = False  # A keeper has gone before its rank did, as when mpiexec aborts the job.

    @property
    def any_connected(self) -> bool:
        return bool(self._local)

    def relayed(self, status: bytes) -> None:
        """Takes a status from another host, on any thread."""
        self._relayed.put(status)

    def pass_on(self, number: int) -> None:
        self._orders.signals.append(int(number))
        self._ordered_at = time.monotonic()

    def end(self) -> None:
        self._orders.end = True

    def exchange(self, seconds: float) -> list[Status]:
        """Send the orders that are due, and return the statuses that have come, waiting up to `seconds` for one."""
        self._send()
        statuses = []
        while ready := self._selector.select(seconds):
            seconds = 0
            statuses += [status for key, _ in ready if (status := self._read(key.fileobj))]
        while not self._relayed.empty():
            self._any_remote = True
            with contextlib.suppress(ValueError):  # Other output has cut into it. The next one says it all again.
                statuses.append(Status(**json.loads(self._relayed.get())))
        return statuses

    def send_now(self) -> None:
        self._ordered_at -= _ERRAND_SECONDS
        self._send()

    def _read(self, source: object) -> Status | None:
        assert isinstance(source, socket.socket)
        if source is self._listener:
            if keeper := messages.accept(self._listener):
                self._selector.register(self._stack.enter_context(keeper), selectors.EVENT_READ)
                self._local[keeper] = None
        elif message := messages.receive(source):
            self._local[source] = Status(**json.loads(message))
            return self._local[source]
        else:
            self._selector.unregister(source)
            last = self._local.pop(source)
            self.lost_one |= not (last and last.exited)
        return None

    def _send(self) -> None:
        orders = messages.encode(self._orders)
        if self._any_remote and orders != self._sent_away:
            words, quiet = ["errands", "deliver", self._job, orders.decode()], subprocess.DEVNULL
            errand = self._mpiexec.running(words, stdin=quiet, stdout=quiet, stderr=quiet)
            self._errand, self._sent_away = self._stack.enter_context(errand), orders
        under_way = self._errand is not None and self._errand.poll() is None
        if under_way and not self._orders.end and time.monotonic() < self._ordered_at + _ERRAND_SECONDS:
            return
        for keeper in self._local:
            if self._sent_here.get(keeper) != orders:
                self._sent_here[keeper] = orders
                with contextlib.suppress(OSError):  # It has just ended.
                    keeper.send(orders, socket.MSG_DONTWAIT)
