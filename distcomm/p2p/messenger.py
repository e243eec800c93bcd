"""send, recv and sendrecv: they advance apart from collectives, in order per peer and tag.

The first attempt, in native/route/message_attempt.h, runs most calls from start to end. If it cannot, it hands back the
transfers that it has begun, and the call goes on here.
"""

import threading
from typing import Any

import distcomm._native as _native
from distcomm.errors import DistcommError, located, raised_by_handler
from distcomm.gpu.handoff import Handoff
from distcomm.gpu.streams import FOR_MESSAGES
from distcomm.host.mpi import FIRST_USER_TAG
from distcomm.p2p.between_gpus import BetweenGpus
from distcomm.p2p.loading import buffering, load_bytes, loading
from distcomm.p2p.transfers import WATCH_EVERY, Driver, MessageCall, Steps
from distcomm.plan import arguments as check
from distcomm.plan.collectives import RECEIVE, SEND
from distcomm.plan.recipes import Recipe
from distcomm.runtime.agreement import describe_failure
from distcomm.runtime.binding import Binding
from distcomm.runtime.gpu_site import GpuSite
from distcomm.runtime.local import run_local
from distcomm.runtime.member import Member
from distcomm.runtime.sharing import peer_error
from distcomm.runtime.work import Work, finished_work
from distcomm.tensors.trees import Tree, check_read

_Transfers = _native.Transfers
_Sent = tuple[Tree, Any]  # the tree and its destination
_Received = tuple[Any, Tree]  # the source and `out`
_SEND, _RECEIVE = (_native.Recipe(Recipe([step], traffic=None, leafwise=False), None) for step in (SEND, RECEIVE))


def _loaded(begun: _Transfers, received: _Received | None) -> Steps:
    """The steps of a transfer that the first attempt has given its memory."""
    yield from ()
    return begun.finish(received[1]) if received else None


def _check_not_captured(handoff: Handoff) -> None:
    if handoff.captured:
        raise ValueError("a CUDA graph cannot capture a message; use a collective, such as broadcast or all_to_all")


class Messenger:
    def __init__(self, member: Member, gpu: GpuSite) -> None:
        self._gpu, self._between_gpus = gpu, BetweenGpus(member, gpu)
        self._member, self._presence, self._driver = member, member.presence, Driver(member)
        self._post, self._chunk_bytes = member.site.host.post, member.site.host.message_chunk
        self._issuing, self._sent_last = threading.RLock(), False
        self._threads_inside: set[int] = set()
        self._planner = _native.Planner(0, 1)
        mpi = member.channel.mpi
        self._max_tag = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB) - FIRST_USER_TAG
        attempt = _native.MessageAttempt(self._post, self._planner, _SEND, _RECEIVE, member.size, self._max_tag)
        self._try = None if member.site.timeline else attempt.call  # The first attempt records nothing.
        member.on_retire.append(self._planner.clear)

    def transfer(self, name: str, tag: Any, async_op: bool, sent: _Sent | None, received: _Received | None) -> Any:
        self._member.check_usable(name)
        if (sent and sent[1] is None) or (received and received[0] is None):
            return self._without_neighbour(name, tag, async_op, sent, received)
        if self._threads_inside and threading.get_ident() in self._threads_inside:
            # It could be queued behind a transfer that only the interrupted call can advance.
            raise DistcommError(f"{name}: this thread is inside another message call, as in a signal handler")
        if not async_op:
            return self._issue(name, tag, False, sent, received)
        self._member.check_threads()
        self._driver.start_thread(name)
        with self._issuing:  # The driver must get each line's transfers in the order in which they were begun.
            return self._issue(name, tag, True, sent, received)

    def _without_neighbour(
        self, name: str, tag: Any, async_op: bool, sent: _Sent | None, received: _Received | None
    ) -> Any:
        """Skips each half of the call whose rank is None."""
        if received and received[0] is not None:
            return self.transfer(name, tag, async_op, None, received)
        out = received[1] if received else None
        if not sent or sent[1] is None:
            return finished_work(out) if async_op else out
        sending = self.transfer(name, tag, async_op, sent, None)
        return sending._giving(out) if async_op else out

    def _issue(self, name: str, tag: Any, async_op: bool, sent: _Sent | None, received: _Received | None) -> Any:
        begun, thread = None, threading.get_ident()
        try:
            self._threads_inside.add(thread)
            if sent:
                self._driver.read_notes_now_and_then()
            if self._try and not (sent and self._presence.left):
                found = self._try(sent, received, tag, self._async_patience(sent) if async_op else WATCH_EVERY)
                if type(found) is not _Transfers:
                    return finished_work(found) if async_op else found
                begun = found
            begun = begun or _Transfers(self._post)
            work = self._go_on(name, tag, async_op, sent, received, begun)
        except BaseException as error:
            if begun:
                begun.end()
            raise self._member.fail(name, error) from None
        finally:
            self._threads_inside.discard(thread)
        return work if async_op else work.wait()

    def _async_patience(self, sent: _Sent | None) -> float:
        """A recv waits a moment only after a send. Otherwise its message is probably the answer to the next call."""
        follows_send, self._sent_last = self._sent_last, sent is not None
        return _native.HANDING_OVER if sent or follows_send else 0

    def _go_on(
        self, name: str, tag: Any, async_op: bool, sent: _Sent | None, received: _Received | None, begun: _Transfers
    ) -> Work:
        if begun.failure and raised_by_handler(begun.failure):
            raise begun.failure
        call = MessageCall(
            name, async_op, received is not None and received[1] is None, begun, self._member.site.timeline
        )
        work = call.work
        try:
            self._start(call, tag, sent, received, begun)
        except (ValueError, TypeError) as error:
            if call.transfers or raised_by_handler(error):
                raise
            work._finish(error=located(error, f"{name} on rank {self._member.rank}"))
        else:
            (self._driver.later if async_op else self._driver.now)(call)
        return work

    def _start(
        self, call: MessageCall, tag: Any, sent: _Sent | None, received: _Received | None, begun: _Transfers
    ) -> None:
        tag = check.integer("tag", tag)
        if not 0 <= tag <= self._max_tag:
            raise ValueError(f"tag is {tag}, but must be 0 to {self._max_tag} with this MPI")
        size, duplex = self._member.size, bool(sent and received)
        to = check.rank_in("to", sent[1], size) if sent else 0
        try:
            source = check.rank_in("source", received[0], size) if received else 0
        except (ValueError, TypeError) as error:
            if not sent:
                raise
            return call.add(True, to, tag, *self._refuse(begun, to, tag, error))
        if begun.sending:
            call.add(True, to, tag, begun.sending, _loaded(begun, None))
        elif sent:
            call.add(
                True, to, tag, *self._send(call, begun, sent[0], received[1] if received else None, to, tag, duplex)
            )
        if begun.receiving and begun.loaded:
            call.add(False, source, tag, begun.receiving, _loaded(begun, received))
        elif received:
            tensors = _native.Tensors(None, None, received[1])
            handoff, compiled = self._handoff(call, tensors), begun.receiving or begun.receive(source, tag, duplex)
            steps = self._receiving(call, compiled, tensors, handoff, received[1], source)
            call.add(False, source, tag, compiled, steps)

    def _handoff(self, call: MessageCall, tensors: _native.Tensors) -> Handoff:
        call.handoffs.append(Handoff(tensors, side=FOR_MESSAGES, trusts_streams=self._gpu.trusts_streams))
        return call.handoffs[-1]

    def _send(
        self, call: MessageCall, begun: _Transfers, x: Tree, out: Tree, to: int, tag: int, duplex: bool
    ) -> tuple[_native.Transfer, Steps]:
        """Reads `x` now."""

        def sending() -> Steps:
            if offer and (transport := (yield from self._between_gpus.sending(offer, to, binding, handoff))):
                return call.skip(compiled, transport)
            if to in self._presence.left:
                raise self._presence.departure(to)
            yield from loading(compiled, binding, handoff, self._chunk_bytes, sends=True)

        try:
            tensors = _native.Tensors(None, x, None)
            check_read(tensors)
            if out is not None and tensors.may_overlap(_native.Tensors(None, None, out)):
                tensors = _native.Tensors(None, run_local((("copy",),), x, None), None)
            plan, handoff = self._planner.for_sending(_SEND, tensors), self._handoff(call, tensors)
            _check_not_captured(handoff)
            binding = Binding(plan, tensors, handoff=handoff)
            offer = 0 if to in self._presence.left else self._between_gpus.new_offer(binding, to, call.is_async)
        except Exception as error:
            if raised_by_handler(error):
                raise
            return self._refuse(begun, to, tag, error)
        compiled = begun.send(to, tag, duplex, plan.description, plan.moved_bytes, offer)
        return compiled, sending()

    def _refuse(self, begun: _Transfers, to: int, tag: int, error: Exception) -> tuple[_native.Transfer, Steps]:
        """Tells the receiver why it gets nothing, then raises that."""

        def refusing() -> Steps:
            load_bytes(compiled)
            yield None
            raise error

        compiled = begun.send(to, tag, False, describe_failure(error), 0, 0)
        return compiled, refusing()

    def _receiving(
        self,
        call: MessageCall,
        compiled: _native.Transfer,
        tensors: _native.Tensors,
        handoff: Handoff,
        out: Tree,
        source: int,
    ) -> Steps:
        if failure := _native.failure_in(compiled.description):
            load_bytes(compiled)
            yield None
            raise peer_error([source], failure.decode())
        try:
            check_read(tensors)
            _check_not_captured(handoff)
            plan = self._planner.for_receiving(_RECEIVE, tensors, compiled.description, handoff.device)
            binding = Binding(plan, tensors, handoff=handoff)
        except Exception:
            if compiled.offer:
                self._between_gpus.decline(compiled.offer, source)
            yield from buffering(compiled)
            compiled.put_back()
            raise
        if compiled.offer:
            queued = self._between_gpus.receiving(compiled.offer, source, binding, handoff, call.is_async)
            if transport := (yield from queued):
                call.skip(compiled, transport)
                return binding.finish(out)
        if binding.compared_ties:  # Only the data can show whether such an `out` fits.
            yield from buffering(compiled)
        yield from loading(compiled, binding, handoff, self._chunk_bytes, sends=False)
        if binding.compared_ties:
            try:
                binding.compare_ties(handoff)
            except ValueError:
                if compiled.rewind():
                    compiled.put_back()
                raise
        return binding.finish(out)
