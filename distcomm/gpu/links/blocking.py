"""What the transports over MPI share. MPI knows nothing of streams, so the host waits for the data."""

from collections.abc import Sequence
from functools import partial

from distcomm.gpu.graphs import Capture
from distcomm.gpu.links.link import Link, Move, Party, Script, Step
from distcomm.gpu.tables import Addresses
from distcomm.tensors.driver import is_idle


class BlockingLink(Link):
    def steps(self, moves: Sequence[Move], party: Party, first_bank: int) -> list[Step]:
        return [lambda *_: None, *(partial(self.move, move) for move in moves), self.synchronise]

    def run_collective(self, script: Script, addresses: Addresses, stream: int, capture: Capture | None) -> None:
        script.play(addresses, stream, 0)

    def move(self, move: Move, stream: int, stamp: int) -> None:
        raise NotImplementedError

    def synchronise(self, stream: int, stamp: int) -> None:
        self.channel.until(partial(is_idle, stream))
