"""GPU memory handed straight to an MPI that says it is CUDA-aware."""

from typing import Any

from distcomm.gpu.links.blocking import BlockingLink
from distcomm.gpu.links.link import Move
from distcomm.host.mpi import GPU_TAG


class CudaMpiLink(BlockingLink):
    def move(self, move: Move, stream: int, stamp: int) -> None:
        self.synchronise(stream, stamp)
        sends, receives = move.sends, move.receives
        comm, memory = self.channel.comm, self.channel.memory

        def post() -> list[Any]:
            requests = [comm.Irecv(memory(address, nbytes), peer, GPU_TAG) for address, nbytes, peer in receives]
            return requests + [comm.Isend(memory(address, nbytes), peer, GPU_TAG) for address, nbytes, peer in sends]

        self.channel.wait(post, self.memory)
