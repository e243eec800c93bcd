"""What the launching process and the ranks' keepers tell each other, and the sockets that carry it on one host.

Each message holds the whole state, so it does no harm if one arrives twice.
"""

import json
import os
import socket
import struct
from dataclasses import asdict, dataclass, field

MAX_BYTES = 1 << 17


@dataclass
class Status:
    """How far a rank has got. Its keeper sends this up."""

    rank: int
    started_mpi: bool = False
    finalizes_mpi: bool = False  # It has called MPI_Finalize, or Python is about to.
    asked_to_stop: bool = False
    code: int = 0  # the first that was not 0; negative for a signal
    raised: bool = False
    follows_a_peer: bool = False  # What it raised was a PeerError, so another rank is the cause.
    finished: bool = False  # The program and its exit handlers are over, though the process may still wait in MPI.
    waits: int = 0  # how many waits for the end of the other ranks it is in, since one can lead to another
    exited: bool = False

    @property
    def deserted(self) -> bool:
        """Whether it has gone without MPI_Finalize, where the other ranks would wait for it for ever."""
        return self.exited and self.started_mpi and not self.finalizes_mpi


@dataclass
class Orders:
    """What the launching process sends down."""

    signals: list[int] = field(default_factory=list)  # all that it has passed on so far
    end: bool = False


def encode(message: Status | Orders) -> bytes:
    return json.dumps(asdict(message)).encode()


def marker(job: str) -> bytes:
    """What precedes a status that travels from another host in mpiexec's standard error."""
    return f"<distcomm {job}>".encode()


def listen(name: str) -> socket.socket:
    """An abstract Unix socket, which no other host can reach and which leaves no file."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(f"\0distcomm-{name}")
    listener.listen(socket.SOMAXCONN)
    return listener


def accept(listener: socket.socket) -> socket.socket | None:
    return _if_own(listener.accept()[0])


def connect(name: str) -> socket.socket | None:
    """None if nothing on this host listens under that name."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if connection.connect_ex(f"\0distcomm-{name}"):
        connection.close()
        return None
    return _if_own(connection)


def is_listening(name: str) -> bool:
    with open("/proc/net/unix", "rb") as sockets:
        return f"@distcomm-{name}\n".encode() in sockets.read()


def receive(connection: socket.socket) -> bytes:
    """The next message, which is empty once the other end has closed."""
    try:
        return connection.recv(MAX_BYTES)
    except ConnectionResetError:  # It closed with messages unread. What it had sent can still be read.
        return connection.recv(MAX_BYTES)


def _if_own(connection: socket.socket) -> socket.socket | None:
    """Abstract sockets have no permissions, so other users are turned away here."""
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user == os.geteuid():
        return connection
    connection.close()
    return None
