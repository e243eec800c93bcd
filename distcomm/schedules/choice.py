"""The schedule of each collective, chosen only from values that all ranks share."""

from collections.abc import Sequence

from distcomm.schedules import folds
from distcomm.schedules.spreads import spread, spread_stages
from distcomm.schedules.steps import INPUT, OWN_INPUT, PARTIAL, RESULT, Pattern, Schedule, Step, Topology, arrival_lanes

# Below this, a lane's time is its number of stages rather than its bytes.
SMALL_LANE = 16 << 10


def choose(pattern: Pattern, topology: Topology, root: int, large: bool, ordered: bool) -> Schedule:
    everyone = range(topology.size)
    if pattern == "all_gather":
        return _spreading(topology, everyone, fanout=1 if large else 2)
    if pattern == "broadcast":
        return _spreading(topology, [root], fanout=2)
    if pattern in ("gather", "scatter", "all_to_all"):
        return _personal(pattern, topology.size, root)
    if pattern == "all_reduce" and (topology.size <= 2 or (len(topology.islands) == 1 and not large)):
        return _one_shot(topology.size)
    cut = pattern == "reduce_scatter" or (large and topology.size > 2)
    return _reduction(pattern, topology, everyone if cut else [root], root, large, ordered)


def _spreading(topology: Topology, owners: Sequence[int], fanout: int) -> Schedule:
    def steps(rank: int) -> list[Step]:
        own = [Step(1, lane, [OWN_INPUT], keep=True) for lane, owner in enumerate(owners) if owner == rank]
        spreading = (
            spread(topology, rank, owner, Step(0, lane, [OWN_INPUT]), fanout) for lane, owner in enumerate(owners)
        )
        return own + [step for step in spreading if step.to or step.keep]

    width = (
        1 if len(topology.islands) == 1 else max(1, len(owners) - 1 + (len(topology.islands) > 2 or not topology.flat))
    )
    return Schedule(steps, len(owners), 1 + spread_stages(topology, fanout), width, (INPUT,))


def _personal(pattern: Pattern, size: int, root: int) -> Schedule:
    """Each byte has one sender and one receiver, so it goes straight there."""

    def steps(rank: int) -> list[Step]:
        if pattern == "gather":
            sends, receives = {rank: root}, dict(enumerate(range(size if rank == root else 0)))
        elif pattern == "scatter":
            sends, receives = dict(enumerate(range(size if rank == root else 0))), {rank: root}
        else:
            sends, receives = (
                dict(enumerate(range(size))),
                dict(zip(arrival_lanes(rank, size), range(size), strict=True)),
            )
        sent = [Step(0, lane, [OWN_INPUT], [peer]) for lane, peer in sends.items() if peer != rank]
        return sent + [
            Step(1, lane, [OWN_INPUT if peer == rank else peer], keep=True) for lane, peer in receives.items()
        ]

    return Schedule(steps, 2 * size if pattern == "all_to_all" else size, 2, max(1, size - 1), (INPUT,), private=True)


def _one_shot(size: int) -> Schedule:
    """Every rank folds everything: one stage fewer, and no more bytes between two ranks."""

    def steps(rank: int) -> list[Step]:
        others = [peer for peer in range(size) if peer != rank]
        fold = Step(1, 0, [OWN_INPUT if peer == rank else peer for peer in range(size)], keep=True, writes=RESULT)
        return [Step(0, 0, [OWN_INPUT], others), fold] if others else [fold]

    return Schedule(steps, 1, 2, 1, (INPUT,), one_shot=True)


def _reduction(
    pattern: Pattern, topology: Topology, owners: Sequence[int], root: int, large: bool, ordered: bool
) -> Schedule:
    """Each lane is folded at its owner, which keeps it, sends it to the root, or spreads it."""
    islands, fanout = len(topology.islands), 1 if large else 2
    if not ordered and large and islands > 2:
        fold, last = folds.ring, islands
    else:
        fold, last = (folds.direct, 1) if topology.flat else (folds.two_level, 2)
    forwards = pattern == "all_reduce" or (pattern == "reduce" and len(owners) > 1)

    def steps(rank: int) -> list[Step]:
        all_steps = []
        for lane, owner in enumerate(owners):
            folding = fold(topology, rank, lane, owner)
            result = folding.pop()._replace(keep=True) if rank == owner else Step(last, lane, [], writes=RESULT)
            all_steps += folding
            if pattern == "all_reduce":
                all_steps.append(spread(topology, rank, owner, result, fanout))
            elif rank == owner:
                all_steps.append(result._replace(keep=False, to=[root]) if forwards and rank != root else result)
            elif forwards and rank == root:
                all_steps.append(Step(last + 1, lane, [owner], keep=True, reads=RESULT, writes=RESULT))
        return all_steps

    stages = last + 1 + (spread_stages(topology, fanout) if pattern == "all_reduce" else forwards)
    lanes = len(owners)
    if islands == 1:
        width = max(1, lanes - 1 + forwards)
    elif fold is folds.direct:
        width = topology.size - 1 + forwards * lanes
    else:
        width = (1 + (fold is folds.ring) + forwards) * lanes + islands
    forms = (INPUT, *(PARTIAL,) * (fold is not folds.direct), *(RESULT,) * forwards)
    return Schedule(steps, lanes, stages, width, forms, recut=pattern != "reduce_scatter" and lanes > 1)
