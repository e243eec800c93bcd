"""Carries TCP connections to rank 0's store over MPI, so that nothing has to listen beyond loopback.

A rank on another host connects to a loopback port of its own. Its relay sends the bytes to rank 0's relay, which has
one connection to the store for each of theirs. PyTorch sees an ordinary `TCPStore` at both ends.
"""

import contextlib
import enum
import itertools
import select
import socket
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from distcomm.launcher import load_mpi
from distcomm.runtime import members

_CHUNK_BYTES = 1 << 20
_NUMBER_BYTES = 8  # Each message starts with the number of its connection.
_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.001, 0.01  # in seconds
_DRAIN_SECONDS = 5.0


class _Tag(enum.IntEnum):
    OPEN = 0
    DATA = 1
    END = 2  # The sender has no more bytes for this connection.
    GOODBYE = 3  # This is the sender's last message. Rank 0 answers it with one of its own.


@dataclass
class _Connection:
    socket: socket.socket
    unwritten: bytearray = field(default_factory=bytearray)
    reading: bool = True  # until the socket's stream ends
    receiving: bool = True  # until the other relay's stream ends


class Relay:
    """One rank's relay, on a thread of its own. It takes over `comm`.

    On rank 0, `end` is the store's address and `peers` are the ranks on other hosts. On those, `end` is a listening
    socket and the only peer is rank 0.

    To `members` it is one more group, so the process waits for it before MPI is finalised, unless the job is aborted.
    """

    def __init__(self, comm: Any, peers: list[int], end: tuple[str, int] | socket.socket) -> None:
        self._mpi, self._comm, self._peers, self._end = load_mpi(), comm, set(peers), end
        self._listener = end if isinstance(end, socket.socket) else None
        self._connections: dict[tuple[int, int], _Connection] = {}  # by peer and number
        self._numbers = itertools.count()
        self._sends: list[Any] = []
        self._receives: dict[int, deque[tuple[Any, int, bytearray]]] = {}  # by peer, in the order sent
        self._last_busy = time.monotonic()
        self._leave_by: float | None = None
        self._finished = self._halted = False
        if self._listener:
            self._listener.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="distcomm store relay", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            members.abort_at_exit("the store's relay could not start")
            raise
        members.opened(self)
        # If compiled code finalises MPI, this runs ahead of `lifetime`'s attribute, whose calls are then unlocked.
        self._mpi.COMM_SELF.Set_attr(self._mpi.Comm.Create_keyval(delete_fn=lambda *_: self._halt()), True)

    def close(self, reason: str = "") -> None:
        # The pytest plugin closes a test's groups without a reason. The relay must last until the process leaves.
        if reason:
            self._halt()
            self._leave_by = time.monotonic() + _DRAIN_SECONDS
            members.closed(self)

    def is_dropped(self) -> bool:
        return False

    def retire(self) -> bool:
        """The thread that is leaving does the remaining work. On rank 0, that lasts until every peer has left."""
        self._step()
        return self._finished

    def disown(self) -> None:
        """Closes this process's sockets. A forked child's copies would keep the parent's connections open."""
        for connection in self._connections.values():
            connection.socket.close()
        self._connections.clear()
        if self._listener:
            self._listener.close()
            self._listener = None

    def _halt(self) -> None:
        self._halted = True
        self._thread.join()

    def _run(self) -> None:
        while not self._halted and not self._finished:
            self._step()

    def _step(self) -> None:
        if self._finished:
            return
        # MPI has no way to wait that does not spin, so it is polled, and less often the longer nothing happens.
        sleep = min(max((time.monotonic() - self._last_busy) / 8, _SHORTEST_SLEEP), _LONGEST_SLEEP)
        try:
            messages_came = self._serve_messages()
            sockets_were_ready = self._serve_sockets(0 if messages_came else sleep)
            if messages_came or sockets_were_ready:
                self._last_busy = time.monotonic()
            # `set` does not wait for an answer, so a script's last bytes may still be in its socket.
            if self._listener and self._leave_by and (not sockets_were_ready or time.monotonic() > self._leave_by):
                self.disown()
                self._send(0, _Tag.GOODBYE)
            if not (self._peers or self._connections or self._sends):
                self._comm.Free()
                self._finished = True
        except Exception as error:
            members.abort_at_exit(f"the store's relay failed with {error!r}")
            self.disown()
            self._finished = True

    # From sockets to MPI

    def _serve_sockets(self, timeout: float) -> bool:
        """Waits up to `timeout` seconds for a socket to be ready, and says whether one was."""
        poller, keys = select.poll(), {}
        if self._listener:
            poller.register(self._listener, select.POLLIN)
        for key, connection in self._connections.items():
            events = (select.POLLIN if connection.reading else 0) | (select.POLLOUT if connection.unwritten else 0)
            if events:
                poller.register(connection.socket, events)
                keys[connection.socket.fileno()] = key
        ready = poller.poll(timeout * 1000)
        for descriptor, _ in ready:
            if descriptor in keys:
                self._read(keys[descriptor])
                self._write(keys[descriptor])
            else:
                self._accept()
        return bool(ready)

    def _accept(self) -> None:
        assert self._listener
        try:
            accepted, _ = self._listener.accept()
        except OSError:  # The process may be out of descriptors for now. The client waits in the backlog.
            time.sleep(_LONGEST_SLEEP)
            return
        number = next(self._numbers)
        self._add((0, number), accepted)
        self._send(0, _Tag.OPEN, number)

    def _add(self, key: tuple[int, int], connected: socket.socket) -> None:
        connected.setblocking(False)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connections[key] = _Connection(connected)

    def _read(self, key: tuple[int, int]) -> None:
        (peer, number), connection = key, self._connections[key]
        if not connection.reading:
            return
        try:
            data = connection.socket.recv(_CHUNK_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        connection.reading = bool(data)
        if peer in self._peers:
            self._send(peer, _Tag.DATA if data else _Tag.END, number, data)

    def _send(self, peer: int, tag: _Tag, number: int = 0, data: bytes = b"") -> None:
        self._sends.append(self._comm.Isend(number.to_bytes(_NUMBER_BYTES) + data, peer, tag))

    # From MPI to sockets

    def _serve_messages(self) -> bool:
        """Says whether a message came. Nothing here blocks, so a stalled rank does not hold up the others."""
        came, status = False, self._mpi.Status()
        self._sends = [request for request in self._sends if not request.Test()]
        while message := self._comm.Improbe(status=status):
            text = bytearray(status.Get_count())
            self._receives.setdefault(status.source, deque()).append((message.Irecv(text), status.tag, text))
        for peer, queue in list(self._receives.items()):
            while queue and queue[0][0].Test():
                _, tag, text = queue.popleft()
                self._take((peer, int.from_bytes(text[:_NUMBER_BYTES])), tag, text[_NUMBER_BYTES:])
                came = True
            if not queue:
                del self._receives[peer]
        return came

    def _take(self, key: tuple[int, int], tag: int, data: bytearray) -> None:
        if tag == _Tag.OPEN:
            self._connect(key)
        elif tag == _Tag.GOODBYE:
            self._part_from(key[0])
        elif connection := self._connections.get(key):
            connection.unwritten += data
            connection.receiving = tag == _Tag.DATA
            self._write(key)

    def _connect(self, key: tuple[int, int]) -> None:
        assert isinstance(self._end, tuple)
        try:
            self._add(key, socket.create_connection(self._end))
        except OSError:  # The client sees its connection closed, and PyTorch reports that.
            self._send(key[0], _Tag.END, key[1])

    def _part_from(self, peer: int) -> None:
        self._peers.remove(peer)
        if peer != 0:
            self._send(peer, _Tag.GOODBYE)
        for key in [key for key in self._connections if key[0] == peer]:
            self._take(key, _Tag.END, bytearray())

    def _write(self, key: tuple[int, int]) -> None:
        """Writes what the socket will take. A connection is dropped once both of its streams have ended."""
        connection = self._connections[key]
        try:
            if connection.unwritten:
                del connection.unwritten[: connection.socket.send(connection.unwritten, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            return
        except OSError:
            connection.unwritten.clear()
        if not connection.receiving and not connection.unwritten:
            with contextlib.suppress(OSError):
                connection.socket.shutdown(socket.SHUT_WR)
            if not connection.reading:
                self._connections.pop(key).socket.close()
