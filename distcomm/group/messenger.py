"""send, recv and sendrecv: they advance apart from collectives, in order per peer and tag."""

import threading
from collections.abc import Callable
from typing import Any

from distcomm import _native
from distcomm.engines.streams import Handoff
from distcomm.errors import located
from distcomm.group.agreement import describe_failure
from distcomm.group.calls import hold_out
from distcomm.group.halves import Half, described_result, load_nothing
from distcomm.group.member import Member
from distcomm.group.transfers import WATCH_EVERY, Driver, MessageCall, Steps
from distcomm.group.work import Work, finished_work
from distcomm.local import run_local
from distcomm.plan import arguments as check
from distcomm.plan_cache import PlanCache
from distcomm.tensors.trees import Tree, read_views
from distcomm.tensors.view import HOST
from distcomm.transports.mpi import FIRST_USER_TAG

_Begun = _native.Begun
_Sent = tuple[Tree, Any]  # the tree and its destination
_Received = tuple[Any, Tree]  # the source and `out`


def _keeping(begun: _Begun | None, steps: Steps) -> Steps:
    """The same steps. They keep `begun`, which would end its transfers if it were freed."""
    return (yield from steps)


def _loaded(begun: _Begun, sends: bool) -> Steps:
    """The steps of a transfer that the shortcut has given its one load. They keep `begun` too."""
    yield from ()
    return None if sends else begun.finish()


class Messenger:
    def __init__(self, member: Member) -> None:
        self._member, self._presence, self._driver = member, member.presence, Driver(member)
        self._post, self._chunk_bytes = member.site.host.post, member.site.host.message_chunk
        self._issuing, self._sent_last = threading.RLock(), False
        self._halves: PlanCache[Half] = PlanCache()
        mpi = member.channel.mpi
        self._max_tag = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB) - FIRST_USER_TAG
        calls = _native.MessageCalls(self._post, self._halves.shortcuts, member.size, self._max_tag)
        self._replay = None if member.site.timeline else calls.replay  # it records nothing
        member.on_retire.append(self._halves.clear)

    def transfer(self, name: str, tag: Any, async_op: bool, sent: _Sent | None, received: _Received | None) -> Any:
        self._member.check_usable(name)
        if not async_op:
            return self._issue(name, tag, False, sent, received)
        self._member.check_threads()
        with self._issuing:  # the driver must get each line's transfers in the order in which they were begun
            return self._issue(name, tag, True, sent, received)

    def _issue(self, name: str, tag: Any, async_op: bool, sent: _Sent | None, received: _Received | None) -> Any:
        member = self._member
        try:
            if sent:
                self._driver.read_notes_now_and_then()
            begun = None
            may_change = async_op and received and isinstance(received[1], list | tuple | dict)
            if self._replay and not may_change and not (sent and self._presence.left):
                begun = self._replay(sent, received, tag, self._async_patience(sent) if async_op else WATCH_EVERY)
                if type(begun) is not _Begun:
                    return finished_work(lambda: begun) if async_op else begun
        except BaseException as error:
            raise member.fail(name, error) from None
        work = Work(async_op and received is not None and received[1] is None)
        call = MessageCall(name, work, member.site.timeline)
        try:
            self._start(call, tag, sent, received, begun)
            (self._driver.later if async_op else self._driver.now)(call)
        except BaseException as error:
            if call.transfers or not isinstance(error, ValueError | TypeError):
                for compiled in call.transfers:
                    self._post.end(compiled)
                raise member.fail(name, error) from None
            work._finish(error=located(error, f"{name} on rank {member.rank}"))
        return work if async_op else work.wait()

    def _async_patience(self, sent: _Sent | None) -> float:
        """A recv waits a moment only after a send. Otherwise its message is probably the answer to the next call."""
        follows_send, self._sent_last = self._sent_last, sent is not None
        return _native.HANDING_OVER if sent or follows_send else 0

    def _start(
        self, call: MessageCall, tag: Any, sent: _Sent | None, received: _Received | None, begun: _Begun | None
    ) -> None:
        """Goes on from what the shortcut has begun, if anything."""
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
            return call.add(True, to, tag, *self._refuse(to, tag, error))
        if begun and begun.sending:
            call.add(True, to, tag, begun.sending, _loaded(begun, sends=True))
        elif sent:
            call.add(True, to, tag, *self._send(sent[0], received[1] if received else None, to, tag, duplex))
        if begun and begun.receiving and begun.loaded:
            call.add(False, source, tag, begun.receiving, _loaded(begun, sends=False))
        elif received:
            held = hold_out(received[1])
            compiled = (begun.receiving if begun else None) or self._post.receive(source, tag, duplex)
            call.add(
                False, source, tag, compiled, _keeping(begun, self._receiving(compiled, *held, received[1], source))
            )

    def _send(self, x: Tree, out: Tree, to: int, tag: int, duplex: bool) -> tuple[_native.Transfer, Steps]:
        """Reads `x` now."""

        def plan() -> Half:
            return Half(read_views(tensors, x, None)[0], None, None, self._chunk_bytes, packing=True)

        def sending() -> Steps:
            if to in self._presence.left:
                raise self._presence.departure(to)
            yield from half.loading(compiled, binding, handoff)

        try:
            tensors = _native.Tensors(None, x, None)
            half = self._half(tensors, HOST, plan)
            if out is not None and _native.may_overlap(tensors, _native.Tensors(None, None, out)):
                return self._send(run_local((("densify",),), x, None), None, to, tag, duplex)
            handoff = Handoff(tensors)
            with half.placement.entered(handoff):
                binding = half.bind(tensors, None)
            compiled = self._post.send(to, tag, duplex, half.description, half.nbytes)
        except Exception as error:
            return self._refuse(to, tag, error)
        return compiled, sending()

    def _refuse(self, to: int, tag: int, error: Exception) -> tuple[_native.Transfer, Steps]:
        """Tells the receiver why it gets nothing, then raises that."""

        def refusing() -> Steps:
            load_nothing(compiled)
            yield
            raise error

        compiled = self._post.send(to, tag, False, describe_failure(error), 0)
        return compiled, refusing()

    def _receiving(
        self,
        compiled: _native.Transfer,
        tensors: _native.Tensors,
        handoff: Handoff,
        out: Tree,
        callers_out: Tree,
        source: int,
    ) -> Steps:
        def plan() -> Half:
            result = described_result(compiled.description, source, handoff.device)
            return Half(None, result, read_views(tensors, None, out)[1], self._chunk_bytes, packing=False)

        try:
            compiled.qualify(tensors)
            half = self._half(tensors, handoff.device, plan)
            with half.placement.entered(handoff):
                binding = half.bind(tensors, out)
        except Exception:
            load_nothing(compiled)
            yield
            raise
        yield from half.loading(compiled, binding, handoff)
        result = half.finish(binding)
        return result if out is None else callers_out

    def _half(self, tensors: _native.Tensors, device: int, plan: Callable[[], Half]) -> Half:
        """`device` is where the sender's GPU tensors go."""
        on_device = device.to_bytes(2, signed=True)
        half = self._halves.get(tensors, b"") or self._halves.get(tensors, on_device)
        if half is None or not tensors.complete:
            half = plan()
            suffix = b"" if half.placement.device == HOST else on_device
            self._halves.put(tensors, suffix, half, half.weight, half.shortcut())
        return half
