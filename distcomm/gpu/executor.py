"""Turns a schedule into what a GPU does: it packs, posts and folds, tick by tick as native/exchange/exchange.h says.

Staging memory never moves, so each tick's tables are built once, with its addresses written into them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import distcomm._native as _native
from distcomm.dtypes import DTYPES, element_size
from distcomm.gpu.links.link import WORK_BYTES, Link, Message, Move, Party, Reduction, Script, Step
from distcomm.gpu.tables import ABSOLUTE, Table, copy_table, fold_table
from distcomm.plan.collectives import Traffic
from distcomm.schedules.choice import SMALL_LANE
from distcomm.schedules.routes import FROM_INBOX, FROM_INPUT, Receive, Route, RoutedStep, routed
from distcomm.schedules.steps import INPUT, PARTIAL, RESULT

_INBOX = 1  # a bank
_PACKS, _UNPACKS = True, False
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
    opening, *steps = link.steps(moves, course.party, first_bank)
    queued: list[Table | Step] = [*before, opening]
    for at, (launches, _) in enumerate(ticks):
        queued += launches
        queued.append(steps[at])
    return Script(course.name, course.party, queued + after, len(moves))


class _Round(NamedTuple):
    batch: _native.Batch
    number: int
    elements: Sequence[int]  # by form


class _Scheduler:
    """Works out an exchange's launches and moves. A chunk is the elements that a lane has in one round."""

    def __init__(self, plan: _native.Plan, course: Course, link: Link, first_bank: int) -> None:
        self._plan, self._course, self._link, self._first_bank = plan, course, link, first_bank
        most = 0
        for elements, longest in plan.gpu_loads():
            for form in course.forms:
                most = max(most, longest * element_size(elements[form]))
        self._slot_bytes = min(link.bank_bytes // course.width // _ALIGNMENT, -(-most // _ALIGNMENT)) * _ALIGNMENT
        batches = plan.gpu_batches(course.lanes, course.recut, course.forms, self._slot_bytes)
        self._rounds = [_Round(batch, number, batch.elements) for batch in batches for number in range(batch.rounds)]
        self.ticks = len(self._rounds) + course.route.stages - 1
        self._packed: dict[tuple[int, int, int], int] = {}  # where inputs were sent from, by tick, stage and lane

    def _round(self, tick: int, stage: int) -> _Round | None:
        return self._rounds[tick - stage] if 0 <= tick - stage < len(self._rounds) else None

    def _inbox(self, place: int) -> int:
        return self._link.banks[_INBOX] + place * self._slot_bytes

    def _source(self, step: RoutedStep, tick: int, folds: bool, rank: int, place: int) -> int | None:
        """Its address; or None if it is this rank's input, and has yet to be packed."""
        link, bank = self._link, self._first_bank + tick
        if rank == FROM_INBOX:
            return self._inbox(place)
        if rank != FROM_INPUT:
            return link.outbox(bank - 1, rank) + place * self._slot_bytes
        if not folds and link.outbox(bank) == link.outbox(bank - 1):
            return None  # The launch that would read it also packs the next chunk there.
        return self._packed.get((tick - 1, step.stage - 1, step.lane))  # That spares packing it again.

    def plan_tick(self, tick: int) -> tuple[list[Table], list[Message]]:
        """The ticks are planned in order."""
        sends: list[Message] = []
        launches: list[Table | None] = []
        passes: list[_native.Pass] = []  # These and the next are independent, so one launch does them all.
        moves: list[tuple[int, int, int]] = []
        chunk_pass, outbox = self._plan.chunk_pass, self._link.outbox(self._first_bank + tick)
        for step in self._course.route.steps:
            lane, round = step.lane, self._round(tick, step.stage)
            if not (round and (count := round.batch.count(round.number, lane))):
                continue
            batch, number, elements = round
            nbytes = count * element_size(elements[step.writes])
            slot = outbox + step.slot * self._slot_bytes if step.slot >= 0 else None
            if slot:
                for peer in step.remote:
                    sends.append(Message(slot, nbytes, peer))
            folds = len(step.sources) > 1 or elements[step.reads] != elements[step.writes]
            folds |= step.writes == RESULT and step.folds
            sources = [self._source(step, tick, folds, rank, place) for rank, place in step.sources]
            if slot and step.sources == _OWN_INPUT and not step.folds:
                self._packed[tick, step.stage, lane] = slot
            if folds or not (sources[0] or slot):
                launches += self._through_work_areas(step, round, count, sources, slot, folds)
                continue
            if slot and sources[0]:
                moves.append((sources[0], slot, nbytes))
            elif slot:
                passes.append(chunk_pass(batch, number, lane, 0, count, _PACKS, ABSOLUTE, slot))
            if step.keep:
                assert sources[0], "no schedule both sends and keeps an input in one step"
                passes.append(chunk_pass(batch, number, lane, 0, count, _UNPACKS, ABSOLUTE, sources[0]))
        launches.append(copy_table(passes, moves))
        return list(filter(None, launches)), sends

    def _through_work_areas(
        self, step: RoutedStep, round: _Round, count: int, sources: list[int | None], slot: int | None, folds: bool
    ) -> Iterator[Table | None]:
        """Packs, folds and unpacks as much of the chunk at a time as a work area holds."""
        course, chunk_pass, (packed, folded) = self._course, self._plan.chunk_pass, self._link.work_areas
        batch, number, elements = round
        reads, writes = elements[step.reads], elements[step.writes]
        room = WORK_BYTES // max(element_size(reads), element_size(writes))
        for start in range(0, count, room):
            length, result = min(room, count - start), packed
            if None in sources:
                yield copy_table([chunk_pass(batch, number, step.lane, start, length, _PACKS, ABSOLUTE, packed)])
            if folds:
                terms = [source + start * element_size(reads) if source else packed for source in sources]
                result = slot + start * element_size(writes) if slot else folded
                divisor = course.divisor if step.writes == RESULT else 1
                yield fold_table(result, terms, length, course.op, reads, writes, divisor)
            if step.keep:
                yield copy_table([chunk_pass(batch, number, step.lane, start, length, _UNPACKS, ABSOLUTE, result)])

    def plan_move(self, tick: int, sends: Sequence[Message]) -> Move:
        course = self._course
        if course.link_reduces:
            partial = self._rounds[tick].elements[PARTIAL]
            count = self._slot_bytes // element_size(partial)
            return Move((), (), Reduction(_SUMMABLE[partial], count, course.lanes > 1))
        receives = []
        for place, receive in enumerate(course.route.receives):
            if round := self._round(tick, receive.stage):
                batch, number, elements = round
                if nbytes := batch.count(number, receive.lane) * element_size(elements[receive.form]):
                    receives.append(Message(self._inbox(place), nbytes, receive.peer))
        return Move(sends, receives)
