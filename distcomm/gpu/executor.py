"""Turns a schedule into what a GPU does: it packs, posts and folds, tick by tick as native/exchange/exchange.h says.

Staging memory never moves, so each tick's tables are built once, with its addresses written into them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import distcomm._native as _native
from distcomm.dtypes import DTYPES, element_size
from distcomm.gpu import tables
from distcomm.gpu.links.link import WORK_BYTES, Link, Message, Move, Party, Reduction, Script
from distcomm.gpu.tables import Table
from distcomm.plan.collectives import Traffic
from distcomm.schedules.choice import SMALL_LANE
from distcomm.schedules.routes import FROM_INBOX, FROM_INPUT, Receive, Route, RoutedStep, routed
from distcomm.schedules.steps import INPUT, PARTIAL, RESULT

_INBOX = 1  # a bank
_PACKED, _FOLDED = 0, 1  # the work areas
_ALIGNMENT = 256
_SUMMABLE = {DTYPES[name].element: name for name in ("float32", "float64")}
_OWN_INPUT = [(FROM_INPUT, 0)]


class Course(NamedTuple):
    """This rank's part in an exchange. The last fields are as in a Schedule."""

    name: str
    party: Party
    route: Route
    lanes: int = 1
    width: int = 1
    recut: bool = False
    forms: tuple[int, ...] = (INPUT,)
    op: int = 0
    divisor: int = 1
    link_reduces: bool = False


def collective_course(name: str, plan: _native.Plan, traffic: Traffic, link: Link) -> Course:
    loads, fold, rank = plan.gpu_loads(), traffic.step.fold, link.channel.rank
    op, divisor = (fold.op, fold.divisor) if fold else (0, 1)
    if (
        link.reduces
        and traffic.pattern in ("all_reduce", "reduce_scatter")
        and (fold and fold.name) in ("sum", "mean")
        and all(elements[PARTIAL] in _SUMMABLE for elements, _ in loads)
    ):
        lanes = link.channel.size if traffic.pattern == "reduce_scatter" else 1
        route = _around_reduction(lanes, rank)
        return Course(
            name, link.group, route, lanes, lanes, False, (INPUT, PARTIAL, RESULT), op, divisor, link_reduces=True
        )
    large = sum(longest * element_size(elements[INPUT]) for elements, longest in loads) > SMALL_LANE
    schedule, route = routed(traffic.pattern, link.topology, traffic.root, large, ordered=True, rank=rank)
    forms = (*schedule.forms, RESULT)
    return Course(name, link.group, route, schedule.lanes, schedule.width, schedule.recut, forms, op, divisor)


def _around_reduction(lanes: int, rank: int) -> Route:
    """Widens every lane into the outbox; after the link's own sum, rounds this rank's lane out of the inbox."""
    steps = [RoutedStep(0, lane, _OWN_INPUT, INPUT, PARTIAL, False, lane, False, []) for lane in range(lanes)]
    return Route([*steps, RoutedStep(1, rank % lanes, [(FROM_INBOX, 0)], PARTIAL, RESULT, True, -1, False, [])], [], 2)


def message_course(link: Link, peer: int, sends: bool) -> Course:
    rank, island_of = link.channel.rank, link.topology.island_of
    ranks, is_local = (min(rank, peer), max(rank, peer)), island_of[rank] == island_of[peer]
    if sends:
        step = RoutedStep(0, 0, _OWN_INPUT, INPUT, INPUT, False, 0, is_local, [] if is_local else [peer])
        return Course("send", Party(ranks, (peer,), ()), Route([step], [], 2))
    step = RoutedStep(1, 0, [(peer if is_local else FROM_INBOX, 0)], INPUT, INPUT, True, -1, False, [])
    receives = [] if is_local else [Receive(0, 0, peer, INPUT, True)]
    return Course("recv", Party(ranks, (), (peer,)), Route([step], receives, 2))


def write_script(
    plan: _native.Plan, course: Course, link: Link, first_bank: int, before: list[Table], after: list[Table]
) -> Script:
    """`before` and `after` are the tables of the plan's own passes."""
    scheduler = _Scheduler(plan, course, link, first_bank)
    ticks = [scheduler.plan_tick(tick) for tick in range(scheduler.ticks)]
    moves = [scheduler.plan_move(tick, sends) for tick, (_, sends) in enumerate(ticks[:-1])]
    launches = [before, *(launched for launched, _ in ticks), after]
    return Script(course.name, course.party, launches, link.steps(moves, course.party, first_bank))


class _Chunk(NamedTuple):
    """Some of the elements that a lane has in one round."""

    batch: _native.Batch
    round: int
    lane: int
    elements: int
    start: int = 0


class _Scheduler:
    """Works out an exchange's launches and moves."""

    def __init__(self, plan: _native.Plan, course: Course, link: Link, first_bank: int) -> None:
        self._plan, self._course, self._link, self._first_bank = plan, course, link, first_bank
        loads = plan.gpu_loads()
        most = max(longest * element_size(elements[form]) for elements, longest in loads for form in course.forms)
        self._slot_bytes = min(link.bank_bytes // course.width // _ALIGNMENT, -(-most // _ALIGNMENT)) * _ALIGNMENT
        batches = plan.gpu_batches(course.lanes, course.recut, course.forms, self._slot_bytes)
        self._rounds = [(batch, round) for batch in batches for round in range(batch.rounds)]
        self.ticks = len(self._rounds) + course.route.stages - 1

    def _chunk(self, tick: int, stage: int, lane: int) -> _Chunk | None:
        if not 0 <= tick - stage < len(self._rounds):
            return None
        batch, round = self._rounds[tick - stage]
        count = batch.count(round, lane)
        return _Chunk(batch, round, lane, count) if count else None

    def _pass(self, chunk: _Chunk, address: int, packs: bool) -> _native.Pass:
        """Packs a chunk to `address`, or unpacks it from there."""
        batch, round, lane, elements, start = chunk
        return self._plan.chunk_pass(batch, round, lane, start, elements, packs, tables.ABSOLUTE, address)

    def _outbox(self, tick: int, slot: int, rank: int | None = None) -> int:
        return self._link.outbox(self._first_bank + tick, rank) + slot * self._slot_bytes

    def _inbox(self, slot: int) -> int:
        return self._link.bank(_INBOX) + slot * self._slot_bytes

    def _packed_before(self, step: RoutedStep, tick: int, folds: bool) -> int | None:
        """Where the step's own input lies, if the last tick has sent it. That spares packing it again."""
        if not folds and self._outbox(tick, 0) == self._outbox(tick - 1, 0):
            return None  # The launch that would read it also packs the next chunk there.
        for sent in self._course.route.steps:
            if (sent.stage, sent.lane, sent.sources) == (step.stage - 1, step.lane, _OWN_INPUT):
                return self._outbox(tick - 1, sent.slot) if sent.slot >= 0 and not sent.folds else None
        return None

    def plan_tick(self, tick: int) -> tuple[list[Table], list[Message]]:
        sends: list[Message] = []
        launches: list[Table | None] = []
        passes: list[_native.Pass] = []  # These and the next are independent, so one launch does them all.
        moves: list[tuple[int, int, int]] = []
        for step in self._course.route.steps:
            if not (chunk := self._chunk(tick, step.stage, step.lane)):
                continue
            elements = chunk.batch.elements
            nbytes = chunk.elements * element_size(elements[step.writes])
            slot = self._outbox(tick, step.slot) if step.slot >= 0 else None
            if slot:
                sends += [Message(slot, nbytes, peer) for peer in step.remote]
            folds = len(step.sources) > 1 or elements[step.reads] != elements[step.writes]
            folds |= step.folds and step.writes == RESULT
            sources = [self._source(step, tick, folds, *source) for source in step.sources]
            if folds or not (sources[0] or slot):
                launches += self._through_work_areas(step, chunk, sources, slot, folds)
                continue
            if slot and sources[0]:
                moves.append((sources[0], slot, nbytes))
            elif slot:
                passes.append(self._pass(chunk, slot, packs=True))
            if step.keep:
                assert sources[0], "no schedule both sends and keeps an input in one step"
                passes.append(self._pass(chunk, sources[0], packs=False))
        launches.append(tables.copy_table(passes, moves))
        return [table for table in launches if table], sends

    def _source(self, step: RoutedStep, tick: int, folds: bool, rank: int, number: int) -> int | None:
        """Its address; or None if it is this rank's input, and has yet to be packed."""
        if rank == FROM_INPUT:
            return self._packed_before(step, tick, folds)
        return self._inbox(number) if rank == FROM_INBOX else self._outbox(tick - 1, number, rank)

    def _through_work_areas(
        self, step: RoutedStep, chunk: _Chunk, sources: list[int | None], slot: int | None, folds: bool
    ) -> Iterator[Table | None]:
        """Packs, folds and unpacks as much of the chunk at a time as a work area holds."""
        course, packed, folded = self._course, self._link.work_area(_PACKED), self._link.work_area(_FOLDED)
        reads, writes = (chunk.batch.elements[form] for form in (step.reads, step.writes))
        room = WORK_BYTES // max(element_size(reads), element_size(writes))
        for start in range(0, chunk.elements, room):
            piece = _Chunk(chunk.batch, chunk.round, chunk.lane, min(room, chunk.elements - start), start)
            if None in sources:
                yield tables.copy_table([self._pass(piece, packed, packs=True)])
            result = packed
            if folds:
                terms = [source + start * element_size(reads) if source else packed for source in sources]
                result = slot + start * element_size(writes) if slot else folded
                divisor = course.divisor if step.writes == RESULT else 1
                yield tables.fold_table(result, terms, piece.elements, course.op, reads, writes, divisor)
            if step.keep:
                yield tables.copy_table([self._pass(piece, result, packs=False)])

    def plan_move(self, tick: int, sends: Sequence[Message]) -> Move:
        course = self._course
        if course.link_reduces:
            partial = self._rounds[tick][0].elements[PARTIAL]
            count = self._slot_bytes // element_size(partial)
            return Move((), (), Reduction(_SUMMABLE[partial], count, course.lanes > 1))
        receives = []
        for number, receive in enumerate(course.route.receives):
            if chunk := self._chunk(tick, receive.stage, receive.lane):
                nbytes = chunk.elements * element_size(chunk.batch.elements[receive.form])
                receives.append(Message(self._inbox(number), nbytes, receive.peer))
        return Move(sends, receives)
