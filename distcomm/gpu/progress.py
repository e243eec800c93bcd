"""How far the GPU has come with a link's calls. Streams write it to host memory, so reading it needs no CUDA call.

That is how a watchdog sees a graph's replays too, and goes on working when the driver is stuck.
"""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from distcomm.gpu.signals import TAG, Batch, Page

# The words of the page. INSIDE has the tag of the call under way, or 0. Every tick writes the tag to PULSE.
INSIDE, PULSE, CLOSED, PROBED, FIRST_FREE_WORD = range(5)
MESSAGE_TAGS = 1 << 31  # Tags from here on are those of messages, and lower ones are the numbers of collectives.
_REMEMBERED = 4096  # No GPU queues so many calls.


class Enqueued(NamedTuple):
    name: str
    peers: Sequence[int]
    place: int  # in the order of this rank's calls
    captured: bool


class Progress:
    def __init__(self, page: Page) -> None:
        self.page = page
        self.opening, self.closing = [page.write(INSIDE, TAG)], [page.write(INSIDE, 0)]
        self.pulse = [page.write(PULSE, TAG)]
        # A graph may outlive its group. A replay then stops here, before it touches memory that has been freed.
        self.gate = Batch([page.write(INSIDE, TAG), page.wait(CLOSED, 0)])
        self._recent: OrderedDict[int, tuple[str, Sequence[int], int, bool]] = OrderedDict()
        self._captured: dict[int, tuple[str, Sequence[int], int, bool]] = {}
        self._places = count()
        self._latest = 0  # the tag of the last pulse that was seen

    def expect(self, tag: int, name: str, peers: Sequence[int], captured: bool) -> None:
        (self._captured if captured else self._recent)[tag] = name, peers, next(self._places), captured
        if len(self._recent) > _REMEMBERED:
            self._recent.popitem(last=False)

    def find(self, tag: int) -> Enqueued | None:
        fields = self._recent.get(tag) or self._captured.get(tag)
        return Enqueued(*fields) if fields else None

    @property
    def inside(self) -> int:
        return self.page.words[INSIDE]

    def has_moved(self) -> bool:
        """Since this was last asked."""
        words = self.page.words
        if tag := words[PULSE]:
            self._latest, words[PULSE] = tag, 0
        return bool(tag)

    def has_reached(self, tag: int) -> bool:
        if self.inside == tag:
            return True
        call, latest = self.find(tag), self.find(self._latest)
        return bool(call and latest and not call.captured and latest.place >= call.place)

    def close(self) -> None:
        self.page.words[CLOSED] = 1
