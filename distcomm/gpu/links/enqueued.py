"""What the transports that only queue work share: the order of their calls, and the words that a watchdog reads."""

import os
from collections.abc import Sequence
from typing import Any

from distcomm.gpu import signals
from distcomm.gpu.graphs import Capture
from distcomm.gpu.links.link import Context, Link, Script
from distcomm.gpu.progress import FIRST_FREE_WORD, MESSAGE_STAMPS, PROBE_ARRIVED, PROBE_MAY_GO, Progress
from distcomm.gpu.queue_lock import QueueLock
from distcomm.gpu.signals import Batch, Operation, Page
from distcomm.gpu.tables import Addresses
from distcomm.host import shm
from distcomm.tensors.driver import has_happened, record, wait_for
from distcomm.tensors.libraries import load_cupy

_EXTERNAL = 1  # With this flag, a graph waits for or records an event each time that it is replayed.


class EnqueuedLink(Link):
    """Its calls share the staging memory, so each waits for the one before, whatever their streams."""

    page_words = FIRST_FREE_WORD
    progress: Progress | None = None  # A group of one has none, since it waits for nobody.
    _page_offer: shm.Offer | None = None

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._queue_lock = QueueLock()
        self._last_call: Any = load_cupy().cuda.Event(disable_timing=True)

    def allocate(self) -> None:
        super().allocate()
        if self.channel.size > 1:
            self._page_offer = shm.create(signals.page_bytes(self.page_words))
            page = Page(self._page_offer, self.page_words)
            signals.probe(page, PROBE_ARRIVED, PROBE_MAY_GO, self.context.device, self.context.timeout())
            self.progress = Progress(page)

    def is_connected(self, ranks: tuple[int, ...]) -> bool:
        raise NotImplementedError

    def check_errors(self) -> None:
        """Raises if the transport has failed in the background. It makes no CUDA call."""

    def is_idle(self) -> bool:
        return has_happened(self._last_call)

    def disconnect(self) -> None:
        if self.progress:
            self.progress.close()

    def release(self) -> None:
        if self._page_offer:
            os.close(self._page_offer.descriptor)
        self.progress = self._page_offer = None
        super().release()

    def needed_by_graphs(self) -> list[object]:
        return [self._last_call, self.progress]

    def batches(self, operations: Sequence[Sequence[Operation]]) -> list[Batch]:
        """The steps for a transport's own operations, with those that report progress."""
        if not (progress := self.progress):
            return [Batch(())] * len(operations)
        first, *middle, last = operations
        return [
            Batch([*progress.opening, *progress.pulse, *first]),
            *(Batch([*progress.pulse, *each]) for each in middle),
            Batch([*last, *progress.closing]),
        ]

    def run_collective(self, script: Script, addresses: Addresses, stream: int, capture: Capture | None) -> None:
        stamp = self.wire.finished % (MESSAGE_STAMPS - 1) + 1
        if self.progress:
            timeout = self.context.timeout()
            self._queue_lock.run_with_all(self.wire, timeout, self.enqueue, script, addresses, stream, stamp, capture)
        else:
            self.enqueue(script, addresses, stream, stamp, capture)

    def enqueue(self, script: Script, addresses: Addresses, stream: int, stamp: int, capture: Capture | None) -> None:
        """All ranks of the call hold their queue locks, and give it the same stamp."""
        try:
            if self.progress:
                self.progress.expect(stamp, script.name, script.party.ranks, capture is not None)
            if capture:
                self._capture(script, addresses, stream, stamp, capture)
                return
            wait_for(self._last_call, stream)
            try:
                script.play(addresses, stream, stamp)
            finally:
                record(stream, self._last_call)
        except BaseException as error:
            if self.progress:  # The other ranks' streams wait for ever.
                self.context.abort_at_exit(f"{script.name} stopped while it queued its GPU work: {error!r}")
            raise

    def _capture(self, script: Script, addresses: Addresses, stream: int, stamp: int, capture: Capture) -> None:
        if capture.last_call:  # Within a graph, too, the calls of all groups have one order.
            wait_for(capture.last_call, stream)
        if not capture.has_link_part(self._last_call):
            wait_for(self._last_call, stream, _EXTERNAL)
            if self.progress:
                self.progress.gate(stream, stamp)
        capture.keep_link_parts(*self.needed_by_graphs())
        script.play(addresses, stream, stamp)
        record(stream, self._last_call, _EXTERNAL)
        capture.last_call = record(stream)
