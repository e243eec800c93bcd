"""Moves a message from one GPU to another through a link, as a collective of two would.

The sender's envelope has an offer in the place of its bytes. The two ranks then settle, in notes, whether they can use
a link, connect it if need be, and queue their halves. If they cannot, the bytes follow the envelope through the host.
The generators here yield whenever they wait for the peer, so that their thread can attend to other messages.
"""

from collections.abc import Callable
from itertools import count
from typing import Any

from distcomm.errors import DistcommError, raised_by_handler
from distcomm.gpu.executor import message_course, write_script
from distcomm.gpu.handoff import Handoff
from distcomm.gpu.links.enqueued import EnqueuedLink
from distcomm.gpu.progress import MESSAGE_STAMPS
from distcomm.gpu.queue_lock import QueueLock, beside_torchs_nccl
from distcomm.gpu.streams import current_stream, on_device
from distcomm.p2p.polling import Waiting, until
from distcomm.runtime import members
from distcomm.runtime.binding import Binding
from distcomm.runtime.gpu_site import GpuSite, equipment
from distcomm.runtime.member import Member
from distcomm.tensors.view import HOST

# A message of up to so many bytes need not wait for its receiver on the host. So its sender waits only so long here.
_SHORT, _PATIENCE = 1 << 20, 1.0


class _Talk:
    """The notes that two ranks exchange about one offer."""

    def __init__(self, member: Member, peer: int, offer: int) -> None:
        self._presence, self.peer, self.offer = member.presence, peer, offer
        self.ranks = min(member.rank, peer), max(member.rank, peer)

    def say(self, value: Any) -> None:
        self._presence.post(self.peer, self.offer, value)

    def heard(self) -> list[Any]:
        self._presence.read_notes()
        return self._presence.collect(self.peer, self.offer)

    def hear(self) -> Waiting[Any]:
        (value,) = yield from until(self.heard)
        return value

    def both(self, action: Callable[[], Any]) -> Waiting[list[Any] | None]:
        """What the action gives on each rank, in their order; or None if it has failed on either."""
        try:
            own = [action()]
        except (RuntimeError, OSError, MemoryError, DistcommError) as error:
            if raised_by_handler(error):
                raise
            own = []
        self.say(own)
        theirs = yield from self.hear()
        if not (own and theirs):
            return None
        return [*own, *theirs] if self.peer == self.ranks[1] else [*theirs, *own]


class BetweenGpus:
    def __init__(self, member: Member, gpu: GpuSite) -> None:
        self._member, self._gpu = member, gpu
        self._offers = count(member.rank, member.size)  # No two ranks use the same number.
        self._unreachable = {member.rank}  # Messages with these peers go through the host.
        self._equipment: dict[str, Any] | None = None

    def new_offer(self, binding: Binding, peer: int, async_op: bool) -> int:
        """It is 0 if the message must go through the host. Otherwise it is also the message's stamp on the GPU."""
        return MESSAGE_STAMPS + next(self._offers) % MESSAGE_STAMPS if self._is_fit(binding, peer, async_op) else 0

    def _is_fit(self, binding: Binding, peer: int, async_op: bool) -> bool:
        plan, gpu = binding.plan, self._gpu
        if not (binding.gpu and plan.all_on_gpu and plan.moved_bytes) or binding.compared_ties:
            return False
        if (gpu.name or self._member.site.settings.gpu_transport) not in ("auto", "nccl", "ipc"):
            return False
        # A background thread cannot queue its work in the order of the program.
        if async_op and beside_torchs_nccl():
            return False
        return self._can_reach(peer, plan.device)

    def _can_reach(self, peer: int, device: int) -> bool:
        return self._gpu.device in (HOST, device) and peer not in self._unreachable

    def _own_equipment(self, device: int) -> dict[str, Any]:
        if self._equipment is None or self._gpu.device == HOST:
            self._equipment = equipment(self._member.site, device)
        return self._equipment

    def sending(self, offer: int, peer: int, binding: Binding, handoff: Handoff) -> Waiting[str | None]:
        """Gives the transport that the message has been queued on, or None if it must go through the host."""
        talk = _Talk(self._member, peer, offer)
        patience = min(_PATIENCE, self._member.presence.timeout / 2)
        heard = yield from until(talk.heard, patience=patience if binding.plan.moved_bytes <= _SHORT else float("inf"))
        if not heard:
            talk.say(None)
        if not (heard and heard[0]):
            return None
        talk.say(own := self._own_equipment(binding.plan.device))
        return (yield from self._with_locks(talk, [own, heard[0]], binding, handoff, sends=True))

    def receiving(
        self, offer: int, peer: int, binding: Binding, handoff: Handoff, async_op: bool
    ) -> Waiting[str | None]:
        """The same, for the other end."""
        talk = _Talk(self._member, peer, offer)
        if not self._is_fit(binding, peer, async_op):
            self.decline(offer, peer)
            return None
        if talk.heard():  # The sender has withdrawn its offer.
            return None
        talk.say(own := self._own_equipment(binding.plan.device))
        theirs = yield from talk.hear()
        return (yield from self._with_locks(talk, [own, theirs], binding, handoff, sends=False)) if theirs else None

    def decline(self, offer: int, peer: int) -> None:
        talk = _Talk(self._member, peer, offer)
        if not talk.heard():
            talk.say(None)

    def _with_locks(
        self, talk: _Talk, said: list[Any], binding: Binding, handoff: Handoff, sends: bool
    ) -> Waiting[str | None]:
        """The rank that is first in the whole job locks first, so that waits for queue locks form no circle."""
        lock, world_ranks = QueueLock(), self._member.site.world_ranks
        is_first = world_ranks[self._member.rank] < world_ranks[talk.peer]
        try:
            peer_is_fit = is_first or (yield from talk.hear())
            yield from until(lock.try_to_acquire)
            # Another message may meanwhile have chosen this rank's GPU, or failed to reach the peer.
            talk.say(is_fit := self._can_reach(talk.peer, binding.plan.device))
            if is_first:
                peer_is_fit = yield from talk.hear()
            if not (is_fit and peer_is_fit):
                return None
            name = self._gpu.transport_for_pair(said)
            if name and (link := (yield from self._link(talk, name, binding.plan.device))):
                self._enqueue(link, talk, binding, handoff, sends)
                return name
            self._unreachable.add(talk.peer)
            return None
        finally:
            lock.release()

    def _link(self, talk: _Talk, name: str, device: int) -> Waiting[EnqueuedLink | None]:
        """Links change only while all their ranks hold the queue lock, so the two find the same."""
        gpu, ranks = self._gpu, talk.ranks
        if link := gpu.connected_link(name, ranks):
            return link

        def offer() -> Any:
            with on_device(device):
                return gpu.open(name, device).offer(ranks)

        def connect() -> None:
            with on_device(device):
                gpu.open(name, device).connect(ranks, offers or ())

        offers = yield from talk.both(offer)
        return gpu.connected_link(name, ranks) if offers and (yield from talk.both(connect)) else None

    def _enqueue(self, link: EnqueuedLink, talk: _Talk, binding: Binding, handoff: Handoff, sends: bool) -> None:
        gpu, plan, key = binding.gpu, binding.plan, (link, talk.peer)
        assert gpu and binding.addresses
        handoff.side = self._gpu.side_stream
        try:
            with gpu.placement.entered(handoff):
                if key not in gpu.message_scripts:
                    course = message_course(link, talk.peer, sends)
                    gpu.message_scripts[key] = write_script(plan, course, link, 0, [], [])
                link.enqueue(gpu.message_scripts[key], binding.addresses, current_stream(), talk.offer, None)
                handoff.hold(binding.tensors, plan.moved_bytes)
        except BaseException as error:  # The peer queues its half in any case.
            members.abort_at_exit(f"a message stopped while it queued its GPU work: {error!r}")
            raise self._member.fail("a message", error) from None
