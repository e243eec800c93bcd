"""GPU memory shared between the processes of one host, through CUDA IPC.

A rank sends from two banks in turn, and its peers read them where they are. For each bank and reader it has a flag in
its page. Its stream waits until a bank's flags are all 0, fills the bank, and sets them to the call's stamp. A reader's
stream waits for that stamp, reads the bank, and sets its flag to 0 again.

No value depends on the calls before, so a graph can replay them. Ranks that are in different calls never read each
other's data, since their stamps differ. And no kernel spins, which would be slow where processes take turns on a GPU.
"""

from collections.abc import Sequence
from typing import Any

from distcomm.gpu.graphs import Capture
from distcomm.gpu.links.enqueued import EnqueuedLink
from distcomm.gpu.links.link import WORK_BYTES, Context, Move, Party, Script, Step
from distcomm.gpu.progress import FIRST_FREE_WORD
from distcomm.gpu.signals import STAMP, Operation, Page
from distcomm.gpu.tables import Addresses
from distcomm.host import shm
from distcomm.schedules.steps import Topology
from distcomm.tensors import driver
from distcomm.tensors.libraries import load_cupy


class IpcLink(EnqueuedLink):
    # On a shared GPU, the change of process in each tick takes longer than its copies. So these fill the 256 MiB.
    bank_bytes = (128 << 20) - WORK_BYTES

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.topology = Topology([self.group.ranks])
        self.page_words = FIRST_FREE_WORD + 2 * self.channel.size
        self._peer_banks: dict[int, tuple[int, int]] = {}  # by rank
        self._pages: dict[int, Page] = {}
        self._steps: dict[tuple[int, Party, int], list[Step]] = {}

    def offer(self, ranks: tuple[int, ...]) -> Any:
        return self._page_offer and [load_cupy().cuda.runtime.ipcGetMemHandle(self.memory.ptr).hex(), self._page_offer]

    def connect(self, ranks: tuple[int, ...], offers: Sequence[Any]) -> None:
        """Opening a handle also gives this GPU access to the peer's, or fails if there can be none."""
        for rank, offer in zip(ranks, offers, strict=True):
            if not self.is_connected((rank,)):
                handle, page = offer
                self._pages[rank] = Page(shm.Offer(*page), self.page_words)
                self._peer_banks[rank] = self.banks_at(load_cupy().cuda.runtime.ipcOpenMemHandle(bytes.fromhex(handle)))

    def is_connected(self, ranks: tuple[int, ...]) -> bool:
        return all(rank == self.channel.rank or rank in self._peer_banks for rank in ranks)

    def needed_by_graphs(self) -> list[object]:
        return [*super().needed_by_graphs(), *self._pages.values()]

    def disconnect(self) -> None:
        super().disconnect()
        self._pages.clear()
        while self._peer_banks:
            _, (staging, _) = self._peer_banks.popitem()
            driver.call("cuIpcCloseMemHandle", staging)

    def outbox(self, tick: int, rank: int | None = None) -> int:
        return (self.banks if rank is None or rank == self.channel.rank else self._peer_banks[rank])[tick % 2]

    def steps(self, moves: Sequence[Move], party: Party, first_bank: int) -> list[Step]:
        key = len(moves), party, first_bank
        if key not in self._steps:
            ticks = range(first_bank, first_bank + len(moves))
            self._steps[key] = [
                *self.batches([self._before(tick, ticks, party) for tick in range(ticks.start, ticks.stop + 2)])
            ]
        return self._steps[key]

    def _before(self, tick: int, sending: range, party: Party) -> list[Operation]:
        """`sending` are the ticks that fill a bank. The writes come first, so that no peer waits for a wait."""
        if not self.progress:
            return []
        own, rank, operations = self.progress.page, self.channel.rank, []
        if tick - 1 in sending:
            operations += [own.write(self._flag(tick - 1, reader), STAMP) for reader in party.readers]
        if tick - 2 in sending:
            operations += [self._pages[writer].write(self._flag(tick - 2, rank), 0) for writer in party.writers]
        if tick - 1 in sending:
            operations += [self._pages[writer].wait(self._flag(tick - 1, rank), STAMP) for writer in party.writers]
        if tick in sending and party.readers:  # An earlier call may have had other readers.
            operations += [own.wait(self._flag(tick, reader), 0) for reader in self.group.readers]
        return operations

    def _flag(self, tick: int, reader: int) -> int:
        return FIRST_FREE_WORD + tick % 2 * self.channel.size + reader

    def run_collective(self, script: Script, addresses: Addresses, stream: int, capture: Capture | None) -> None:
        super().run_collective(script, addresses, stream, capture)
        if self.progress:  # The next call starts with the other bank, so it need not wait for this one's readers.
            self.first_bank = (self.first_bank + script.moves) % 2
