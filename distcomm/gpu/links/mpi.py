"""GPU memory handed straight to an MPI that says it is CUDA-aware."""

from collections.abc import Sequence
from typing import Any

from distcomm.gpu.links.link import Link, Message
from distcomm.host.mpi import GPU_TAG


class CudaMpiLink(Link):
    def move(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        self.synchronise()  # MPI knows nothing of streams
        comm, memory = self.channel.comm, self.channel.memory

        def post() -> list[Any]:
            requests = [comm.Irecv(memory(address, nbytes), peer, GPU_TAG) for address, nbytes, peer in receives]
            return requests + [comm.Isend(memory(address, nbytes), peer, GPU_TAG) for address, nbytes, peer in sends]

        self.channel.wait(post, self.memory)
