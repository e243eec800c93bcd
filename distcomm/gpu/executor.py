"""Runs a schedule on GPU memory: packs, posts and folds, tick by tick as native/exchange/exchange.h describes.

Staging memory never moves, so each tick's tables are built once, with its addresses written into them.
"""

from collections.abc import Callable
from functools import partial

import distcomm._native as _native
from distcomm.dtypes import DTYPES, element_size
from distcomm.gpu import tables
from distcomm.gpu.links.link import Link, Message
from distcomm.gpu.runs import Run, read_run
from distcomm.gpu.streams import cupy_stream
from distcomm.plan.collectives import Traffic
from distcomm.schedules.choice import SMALL_LANE
from distcomm.schedules.routes import FROM_INBOX, FROM_INPUT, Route, RoutedStep, routed
from distcomm.schedules.steps import INPUT, PARTIAL, RESULT

_INBOX, _PACKED, _FOLDED = 1, 2, 3  # banks
_ALIGNMENT = 256
_SUMMABLE = {DTYPES[name].element: name for name in ("float32", "float64")}

Action = Callable[[tables.Addresses, int], object]


def _around_reduction(lanes: int, rank: int) -> Route:
    """Widens every lane into the outbox; after the link's own sum, rounds this rank's lane out of the inbox."""
    steps = [RoutedStep(0, lane, [(FROM_INPUT, 0)], INPUT, PARTIAL, False, lane, False, []) for lane in range(lanes)]
    return Route([*steps, RoutedStep(1, rank % lanes, [(FROM_INBOX, 0)], PARTIAL, RESULT, True, -1, False, [])], [], 2)


class GpuExchange:
    def __init__(self, plan: _native.Plan, traffic: Traffic, link: Link) -> None:
        self._link, self._digest = link, plan.digest
        self._actions = _Scheduler(plan, traffic, link).actions

    def run(self, addresses: tables.Addresses, stream: int) -> bool:
        """False if the header round failed; no output has been touched then."""
        if not self._link.wire.agree(self._digest):
            return False
        with cupy_stream(stream), self._link.turn():
            for action in self._actions:
                action(addresses, stream)
        return True


class _Scheduler:
    """Works out an exchange's launches and moves, in their order."""

    def __init__(self, plan: _native.Plan, traffic: Traffic, link: Link) -> None:
        self._plan, self._link = plan, link
        loads, fold, rank = plan.gpu_loads(), traffic.step.fold, link.channel.rank
        self._op, self._divisor = (fold.op, fold.divisor) if fold else (0, 1)
        large = sum(longest * element_size(elements[INPUT]) for elements, longest in loads) > SMALL_LANE
        schedule, route = routed(traffic.pattern, link.topology, traffic.root, large, ordered=True, rank=rank)
        lanes, width, recut, forms = schedule.lanes, schedule.width, schedule.recut, (*schedule.forms, RESULT)
        self._link_reduces = (
            link.reduces
            and traffic.pattern in ("all_reduce", "reduce_scatter")
            and (fold and fold.name) in ("sum", "mean")
            and all(elements[PARTIAL] in _SUMMABLE for elements, _ in loads)
        )
        if self._link_reduces:
            lanes = width = link.channel.size if traffic.pattern == "reduce_scatter" else 1
            route, recut, forms = _around_reduction(lanes, rank), False, (INPUT, PARTIAL, RESULT)
        self._lanes = lanes
        most = max(longest * element_size(elements[form]) for elements, longest in loads for form in forms)
        self._slot_bytes = min(link.bank_bytes // width // _ALIGNMENT, -(-most // _ALIGNMENT)) * _ALIGNMENT
        batches = plan.gpu_batches(lanes, recut, forms, self._slot_bytes)
        self._rounds = [(batch, round) for batch in batches for round in range(batch.rounds)]
        self.actions: list[Action] = []
        ticks = len(self._rounds) + route.stages - 1
        for tick in range(ticks):
            sends = self._plan_steps(route, tick)
            if tick < ticks - 1:
                self._plan_move(route, tick, sends)

    def _chunk(self, tick: int, stage: int, lane: int) -> tuple[_native.Batch, int, int] | None:
        """The batch, the round within it and the number of elements, if there are any."""
        if not 0 <= tick - stage < len(self._rounds):
            return None
        batch, round = self._rounds[tick - stage]
        count = batch.count(round, lane)
        return (batch, round, count) if count else None

    def _runs(self, batch: _native.Batch, lane: int, round: int, address: int, packs: bool) -> list[Run]:
        """Packs a chunk to `address`, or unpacks it from there."""
        return list(
            map(read_run, self._plan.chunk_pass(batch, round, lane, packs, tables.ABSOLUTE, address).gpu_runs())
        )

    def _copy(self, runs: list[Run]) -> None:
        if runs:
            self.actions.append(tables.copy_table(runs).run)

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
            for local_rank, number in step.sources:
                if local_rank != FROM_INPUT:
                    bank = link.bank(_INBOX) if local_rank == FROM_INBOX else link.outbox(tick - 1, local_rank)
                    sources.append(bank + number * self._slot_bytes)
                elif slot and not folds:
                    sources.append(slot)
                    independent += self._runs(batch, step.lane, round, slot, packs=True)
                else:
                    sources.append(link.bank(_PACKED))
                    self._copy(self._runs(batch, step.lane, round, link.bank(_PACKED), packs=True))
            result = sources[0]
            if folds:
                result, divisor = slot or link.bank(_FOLDED), self._divisor if step.writes == RESULT else 1
                elements = batch.elements[step.reads], batch.elements[step.writes]
                self.actions.append(tables.fold_table(result, sources, count, self._op, *elements, divisor).run)
            elif slot and slot != result:
                independent.append(Run(tables.ABSOLUTE, tables.ABSOLUTE, result, slot, 1, 1, ((nbytes, 1, 1),)))
            if step.keep:  # at most one step of a tick leaves what it keeps in the last two banks
                independent += self._runs(batch, step.lane, round, result, packs=False)
        self._copy(independent)
        return sends

    def _plan_move(self, route: Route, tick: int, sends: list[Message]) -> None:
        link = self._link
        if self._link_reduces:
            batch, _ = self._rounds[tick]
            count = self._slot_bytes // element_size(batch.elements[PARTIAL])
            move = partial(link.reduce, _SUMMABLE[batch.elements[PARTIAL]], count, self._lanes > 1)
        else:
            receives = []
            for number, receive in enumerate(route.receives):
                if chunk := self._chunk(tick, receive.stage, receive.lane):
                    nbytes = chunk[2] * element_size(chunk[0].elements[receive.form])
                    receives.append(Message(link.bank(_INBOX) + number * self._slot_bytes, nbytes, receive.peer))
            move = partial(link.move, sends, receives)  # type: ignore[assignment, unused-ignore]
        self.actions.append(lambda *_: move())
