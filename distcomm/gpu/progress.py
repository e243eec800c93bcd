"""How far the GPU has come with a link's calls. Streams write it to host memory, so reading it needs no CUDA call.

That is how a watchdog sees a graph's replays too, and goes on working when the driver is stuck.
"""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from distcomm.gpu.signals import STAMP, Batch, Page

# The words of the page. INSIDE has the stamp of the call under way, or 0. Every tick writes the stamp to PULSE.
INSIDE, PULSE, CLOSED, PROBE_ARRIVED, PROBE_MAY_GO, FIRST_FREE_WORD = range(6)
MESSAGE_STAMPS = 1 << 31  # Stamps from here on are those of messages, and lower ones are the numbers of collectives.
_REMEMBERED = 4096  # No GPU queues so many calls.


class Enqueued(NamedTuple):
    name: str
    peers: Sequence[int]
    place: int  # in the order of this rank's calls
    captured: bool


class Progress:
    def __init__(self, page: Page) -> None:
        self.page = page
        self.opening, self.closing = [page.write(INSIDE, STAMP)], [page.write(INSIDE, 0)]
        self.pulse = [page.write(PULSE, STAMP)]
        # A graph may outlive its group. A replay then stops here, before it touches memory that has been freed.
        self.gate = Batch([page.write(INSIDE, STAMP), page.wait(CLOSED, 0)])
        self._recent: OrderedDict[int, tuple[str, Sequence[int], int, bool]] = OrderedDict()
        self._captured: dict[int, tuple[str, Sequence[int], int, bool]] = {}
        self._places = count()
        self._latest = 0  # the stamp of the last pulse that was seen

    def expect(self, stamp: int, name: str, peers: Sequence[int], captured: bool) -> None:
        (self._captured if captured else self._recent)[stamp] = name, peers, next(self._places), captured
        if len(self._recent) > _REMEMBERED:
            self._recent.popitem(last=False)

    def find(self, stamp: int) -> Enqueued | None:
        fields = self._recent.get(stamp) or self._captured.get(stamp)
        return Enqueued(*fields) if fields else None

    @property
    def inside(self) -> int:
        return self.page.words[INSIDE]

    @property
    def inside_word(self) -> memoryview:
        return self.page.words[INSIDE : INSIDE + 1]

    def has_moved(self) -> bool:
        """Since this was last asked."""
        words = self.page.words
        if stamp := words[PULSE]:
            self._latest, words[PULSE] = stamp, 0
        return bool(stamp)

    def has_reached(self, stamp: int) -> bool:
        if self.inside == stamp:
            return True
        call, latest = self.find(stamp), self.find(self._latest)
        return bool(call and latest and not call.captured and latest.place >= call.place)

    def close(self) -> None:
        self.page.words[CLOSED] = 1
