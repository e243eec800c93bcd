"""Runs a schedule on GPU memory: packs, posts and folds, tick by tick as native/exchange.h describes.

Staging memory never moves, so each tick's tables are built once, with its addresses written into them.
"""

from collections.abc import Callable
from functools import partial

from distcomm.dtypes import DTYPES, element_size
from distcomm.engines import cuda
from distcomm.engines.streams import cupy_stream
from distcomm.plan.lanes import INPUT, PARTIAL, RESULT, Batch, Lanes
from distcomm.plan.runs import DST, SRC, Run, chunked
from distcomm.schedules.routes import FROM_INBOX, FROM_INPUT, Route, RoutedStep
from distcomm.schedules.steps import Schedule
from distcomm.transports.link import Link, Message

_INBOX, _PACKED, _FOLDED = 1, 2, 3  # banks
_ALIGNMENT = 256
_SUMMABLE = {DTYPES[name].element: name for name in ("float32", "float64")}

Action = Callable[[cuda.Addresses, int], object]


def _around_reduction(lanes: int, rank: int) -> Route:
    """Widens every lane into the outbox; after the link's own sum, rounds this rank's lane out of the inbox."""
    steps = [RoutedStep(0, lane, [(FROM_INPUT, 0)], INPUT, PARTIAL, False, lane, False, []) for lane in range(lanes)]
    return Route([*steps, RoutedStep(1, rank % lanes, [(FROM_INBOX, 0)], PARTIAL, RESULT, True, -1, False, [])], [], 2)


class GpuExchange:
    def __init__(self, lanes: Lanes, link: Link, schedule: Schedule, route: Route, digest: int) -> None:
        self._lanes, self._link, self._digest = lanes, link, digest
        traffic, keys, size = lanes.traffic, lanes.keys(on_gpu=True), link.channel.size
        count, width, recut = schedule.lanes, schedule.width, schedule.recut
        self._link_reduces = (
            link.reduces
            and traffic.pattern in ("all_reduce", "reduce_scatter")
            and traffic.op in ("sum", "mean")
            and all(key.elements[PARTIAL] in _SUMMABLE for key in keys)
        )
        forms = (*schedule.forms, RESULT)
        if self._link_reduces:
            count = width = size if traffic.pattern == "reduce_scatter" else 1
            route, recut, forms = _around_reduction(count, link.channel.rank), False, (INPUT, PARTIAL, RESULT)
        longest = max(traffic.longest[key] * element_size(key.elements[form]) for key in keys for form in forms)
        self._slot_bytes = min(link.bank_bytes // width // _ALIGNMENT, -(-longest // _ALIGNMENT)) * _ALIGNMENT
        batches = lanes.batches(True, count, recut, forms, self._slot_bytes, size)
        self._rounds = [(batch, round) for batch in batches for round in range(batch.rounds)]
        self._chunks: dict[tuple[int, int, int], list[list[Run]]] = {}
        self._actions: list[Action] = []
        ticks = len(self._rounds) + route.stages - 1
        for tick in range(ticks):
            sends = self._plan_steps(route, tick)
            if tick < ticks - 1:
                self._plan_move(route, tick, sends)
        self._chunks.clear()

    def run(self, addresses: cuda.Addresses, stream: int) -> bool:
        """False if the header round failed; no output has been touched then."""
        if not self._link.wire.agree(self._digest):
            return False
        with cupy_stream(stream), self._link.turn():
            for action in self._actions:
                action(addresses, stream)
        return True

    def _chunk(self, tick: int, stage: int, lane: int) -> tuple[Batch, int, int] | None:
        """The batch, the round within it and the number of elements, if there are any."""
        if not 0 <= tick - stage < len(self._rounds):
            return None
        batch, round = self._rounds[tick - stage]
        return (batch, round, batch.chunk_length(lane, round)) if batch.chunk_length(lane, round) else None

    def _runs(self, batch: Batch, lane: int, round: int, side: int, address: int) -> list[Run]:
        """Packs a chunk to `address` if that is the DST side; unpacks it if the SRC."""
        key = (id(batch), lane, side)
        if key not in self._chunks:
            stream, form = (batch.inputs[lane], INPUT) if side == DST else (batch.outputs[lane], RESULT)
            assert stream is not None
            chunk_bytes = batch.chunk * element_size(batch.elements[form])
            self._chunks[key] = chunked(self._lanes.runs(stream, side), side, chunk_bytes, batch.rounds)
        return [run.moved(side, cuda.ABSOLUTE, address) for run in self._chunks[key][round]]

    def _copy(self, runs: list[Run]) -> None:
        if runs:
            self._actions.append(cuda.copy_table(runs).run)

    def _plan_steps(self, route: Route, tick: int) -> list[Message]:
        link, sends = self._link, []
        independent: list[Run] = []  # copies that one launch can do
        for step in route.steps:
            if not (chunk := self._chunk(tick, step.stage, step.lane)):
                continue
            batch, round, count = chunk
            nbytes = count * element_size(batch.elements[step.writes])
            slot = link.outbox(tick) + step.slot * self._slot_bytes if step.slot >= 0 else 0
            sends += [Message(slot, nbytes, peer) for peer in step.remote]
            folds = len(step.sources) > 1 or batch.elements[step.reads] != batch.elements[step.writes]
            folds |= step.folds and step.writes == RESULT
            sources = []
            for mate, number in step.sources:
                if mate != FROM_INPUT:
                    bank = link.bank(_INBOX) if mate == FROM_INBOX else link.outbox(tick - 1, mate)
                    sources.append(bank + number * self._slot_bytes)
                elif slot and not folds:
                    sources.append(slot)
                    independent += self._runs(batch, step.lane, round, DST, slot)
                else:
                    sources.append(link.bank(_PACKED))
                    self._copy(self._runs(batch, step.lane, round, DST, link.bank(_PACKED)))
            result = sources[0]
            if folds:
                result, divisor = slot or link.bank(_FOLDED), batch.divisor if step.writes == RESULT else 1
                elements = batch.elements[step.reads], batch.elements[step.writes]
                self._actions.append(cuda.fold_table(result, sources, count, batch.op, *elements, divisor).run)
            elif slot and slot != result:
                independent.append(Run(cuda.ABSOLUTE, cuda.ABSOLUTE, result, slot, 1, 1, ((nbytes, 1, 1),)))
            if step.keep:  # at most one step of a tick leaves what it keeps in the last two banks
                independent += self._runs(batch, step.lane, round, SRC, result)
        self._copy(independent)
        return sends

    def _plan_move(self, route: Route, tick: int, sends: list[Message]) -> None:
        link = self._link
        if self._link_reduces:
            batch, _ = self._rounds[tick]
            count = self._slot_bytes // element_size(batch.elements[PARTIAL])
            move = partial(link.reduce, _SUMMABLE[batch.elements[PARTIAL]], count, len(batch.lengths) > 1)
        else:
            receives = []
            for number, receive in enumerate(route.receives):
                if chunk := self._chunk(tick, receive.stage, receive.lane):
                    nbytes = chunk[2] * element_size(chunk[0].elements[receive.form])
                    receives.append(Message(link.bank(_INBOX) + number * self._slot_bytes, nbytes, receive.peer))
            move = partial(link.move, sends, receives)  # type: ignore[assignment, unused-ignore]
        self._actions.append(lambda *_: move())
