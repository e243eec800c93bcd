"""The job's one `TCPStore` server. It has no authentication, so it and its relays listen on loopback only."""

import socket
import uuid
from datetime import timedelta

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

import distcomm as dc
from distcomm.launcher import load_mpi
from distcomm.torch import _gil_holders
from distcomm.torch._relay import Relay

_LOOPBACK = "127.0.0.1"

_port: int | None = None  # where this rank reaches the server


def new_store(world: dc.Group, timeout: timedelta) -> Store:
    """Returns an empty store that all ranks share. All ranks of the job call this together."""
    global _port
    if _port is None:
        _port = _start(world)
    prefix = world.broadcast_object(uuid.uuid4().hex)
    return PrefixStore(prefix, TCPStore(_LOOPBACK, _port, timeout=timeout))


def _start(world: dc.Group) -> int:
    mpi = load_mpi()
    hosts, levels = zip(*world.all_gather_object((socket.gethostname(), mpi.Query_thread())), strict=True)
    far_ranks = [rank for rank, host in enumerate(hosts) if host != hosts[0]]
    if far_ranks and any(levels[rank] != mpi.THREAD_MULTIPLE for rank in [0, *far_ranks]):
        raise dc.DistcommError(
            "on several hosts, distcomm:// needs MPI's thread level 'multiple', which is mpi4py's default: "
            "a background thread carries PyTorch's store between them"
        )
    port: int = world.broadcast_object(_serve() if world.rank == 0 else None)
    if not far_ranks:
        return port

    world.barrier()  # `Dup` has no deadline, so it is entered only when all ranks are on their way.
    comm = mpi.COMM_WORLD.Dup()
    if world.rank == 0:
        Relay(comm, far_ranks, (_LOOPBACK, port))
    elif world.rank in far_ranks:
        listener, port = _listen()
        Relay(comm, [0], listener)
        _gil_holders.divert(port)
    else:
        comm.Free()
    return port


def _serve() -> int:
    """Starts the server and returns its port."""
    listener, port = _listen()
    server = TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    # Other ranks may need it after this one's script has ended. MPI keeps its attributes until it is finalised.
    world = load_mpi().COMM_WORLD
    world.Set_attr(world.Create_keyval(), server)
    return port


def _listen() -> tuple[socket.socket, int]:
    listener = socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN)
    return listener, listener.getsockname()[1]
