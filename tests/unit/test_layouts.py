"""Layouts, and the boxes that they are lowered to, for many ranks in one process."""

import math
import pickle
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.resharding import moves, piece

import distcomm as dc
from distcomm.plan.boxes import Pieces, lower


def test_layouts_are_values():
    layout = dc.Layout(0, "copy", ranks=np.arange(4).reshape(2, 2), halo=1)
    assert {layout} == {dc.Layout(np.int64(0), "copy", ranks=[[0, 1], [2, 3]], halo=[1, 0])}
    assert layout == pickle.loads(pickle.dumps(layout)) != dc.Layout(0)
    with pytest.raises(AttributeError):
        layout.halo = 2


@pytest.mark.parametrize(
    ("axes", "options", "error", "words"),
    [
        ((0,), {"ranks": [0, 1, 0]}, ValueError, "0 twice"),
        ((0,), {"ranks": [-1]}, ValueError, "-1, which is negative"),
        ((0,), {"ranks": []}, ValueError, "full grid"),
        ((0, 1), {"ranks": [0, 1]}, ValueError, "grid with 2 dimension"),
        ((0, 1), {"ranks": [[0, 1], [2]]}, ValueError, "full grid"),
        ((), {"ranks": [[0, 1]]}, ValueError, "flat list"),
        ((0, 1), {}, ValueError, "ranks must give a grid"),
        ((0,), {"halo": -1}, ValueError, "must not be negative"),
        ((0,), {"halo": [1, 1]}, ValueError, "one for each"),
        ((None,), {"halo": 1}, ValueError, "no axis is cut"),
        ((0, 0), {"ranks": [[0]], "halo": 1}, ValueError, "cut once"),
        ((None, 0), {"ranks": [[0]]}, ValueError, "only cut"),
        ((0,), {"shape": (2, -1)}, ValueError, "must not be negative"),
        (("rows",), {}, TypeError, "each of axes"),
        ((0,), {"ranks": [0.5]}, TypeError, "each of ranks"),
        ((0,), {"periodic": "yes"}, TypeError, "True or False"),
    ],
)
def test_a_bad_layout(axes, options, error, words):
    with pytest.raises(error, match=words):
        dc.Layout(*axes, **options)


def elements(array, frame, box):
    """The flat indices of a box within its piece."""
    shape, first = frame or (array.shape, 0)
    along = [np.arange(start, start + extent) for start, extent in zip(*box, strict=True)]
    return np.ravel(np.ravel_multi_index(np.ix_(*along), shape)) - first if shape else np.zeros(1, int)


def check_move(shape, source, target, size, per_host=3):
    """Every element arrives once, from the nearest holder, and only if it is needed. Gives what each rank sent."""
    whole, hosts = np.arange(math.prod(shape)).reshape(shape), [rank // per_host for rank in range(size)]
    held = {rank: piece(whole, source, rank, size, past_edge=-1, halos=False) for rank in range(size)}
    held = {rank: each for rank, each in held.items() if each is not None}
    holders = defaultdict(set)
    for rank, each in held.items():
        for element in each[each >= 0].tolist():
            holders[element].add(rank)
    sources = Pieces(source, {rank: each.shape for rank, each in held.items()})
    plans = [lower("", sources, Pieces(target, {}), rank, hosts) for rank in range(size)]

    lanes, loads = defaultdict(list), Counter()
    for sender, plan in enumerate(plans):
        for receiver, box in plan.sent:
            sent = held[sender].reshape(-1)[elements(held[sender], plan.source_frame, box)]
            assert all(receiver not in holders[element] for element in sent.tolist())
            assert hosts[sender] == hosts[receiver] or all(hosts[each] != hosts[receiver] for each in holders[sent[0]])
            lanes[sender, receiver].append(sent)
            loads[sender] += len(sent)
    assert len({plan.longest for plan in plans}) == 1
    assert all(sum(map(len, lane)) <= plans[0].longest for lane in lanes.values())

    for rank, plan in enumerate(plans):
        expected = piece(whole, target, rank, size, past_edge=-1)
        assert plan.shape == getattr(expected, "shape", None)
        arrivals = [(box, lanes[lane - size, rank].pop(0)) for lane, box in plan.kept]
        for read, written in plan.copied:
            arrivals.append((written, held[rank].reshape(-1)[elements(held[rank], plan.source_frame, read)]))
        if expected is not None:
            found = np.full(expected.size, -1)
            for box, data in arrivals:
                places = elements(expected, plan.target_frame, box)
                assert (found[places] == -1).all()
                found[places] = data
            assert found.tolist() == expected.reshape(-1).tolist() and plan.has_gaps == (-1 in found)
    assert not any(lanes.values())
    return loads


@settings(max_examples=300)
@given(st.integers(1, 13).flatmap(lambda size: st.tuples(moves(size), st.just(size))))
def test_drawn_moves(case):
    check_move(*case[0], case[1])


GRID = np.arange(1024).reshape(32, 32)


@pytest.mark.parametrize(
    ("shape", "source", "target"),
    [
        ((33, 35, 37), dc.Layout(0, 1, ranks=GRID), dc.Layout(0, 2, ranks=GRID)),
        ((70, 64), *[dc.Layout(0, 1, ranks=GRID, halo=1, periodic=True)] * 2),
        ((50, 41), dc.Layout(None, shape=(50, 41)), dc.Layout("copy", 1, ranks=GRID)),
    ],
    ids=["pencils", "halos", "by numel"],
)
def test_a_thousand_ranks(shape, source, target):
    check_move(shape, source, target, 1024, per_host=8)


def test_holders_of_copies_share_the_load():
    loads = check_move((24,), dc.Layout(ranks=range(4)), dc.Layout(0, ranks=range(4, 12)), 12, per_host=1)
    assert loads == dict.fromkeys(range(4), 6)
