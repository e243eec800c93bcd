"""One tensor that is the `out` of several results. test_in_place.py has tied weights whose results are equal."""

import tracemalloc

import numpy as np
import pytest
from support.data import values
from support.kinds import assert_same
from support.ranks import assert_still_works, model_of

import distcomm as dc

pytestmark = pytest.mark.mpi

DIFFER = r"out\[0\] and out\[1\] are the same memory, but their results differ"


@pytest.mark.parametrize("mode", ["blocking", "async", "bound"])
@pytest.mark.parametrize("tied_on", ["all ranks", "rank 0"])
def test_results_are_compared_in_every_call(world, kind, mode, tied_on):
    """Rank 0's inputs are tied too, but the last rank's are not, and it changes one element of them."""
    x, tied = values((70_001,)), tied_on == "all ranks" or world.rank == 0
    first, second = kind.make([x, x])
    xs = [first, second if world.rank == world.size - 1 else first]
    out = [kind.poisoned(x, "strided")] * 2 if tied else kind.poisoned([x, x])
    call = {
        "blocking": lambda: world.all_reduce(xs, "max", out=out),
        "async": lambda: world.all_reduce(xs, "max", out=out, async_op=True).wait(),
        "bound": dc.Pipeline(world).all_reduce("max").bind(xs, out=out),
    }[mode]
    for _ in range(2):
        second[-1:] = kind.make(x[-1:])
        assert_same(call(), [x, x])
        second[-1:] = 1e30
        with pytest.raises(ValueError if tied else dc.PeerError, match=rf"all_reduce #\d+.*{DIFFER}"):
            call()
    assert_still_works(world)


def test_a_list_of_one_tensor_for_every_ranks(world, kind, last):
    out = [kind.poisoned(np.zeros(1))] * world.size
    assert_same(world.all_gather_list(kind.make(np.ones(1)), out=out), [np.ones(1)] * world.size)
    with pytest.raises(ValueError, match=DIFFER):
        world.all_gather_list(kind.make(np.full(1, float(world.rank))), out=out)
    assert_still_works(world)


def test_ranks_whose_ties_are_other_pairs(world, last):
    a, b = np.zeros(3), np.ones(3)
    tree = [a, a, b] if world.rank == last else [a, b, b]
    with pytest.raises(ValueError, match="results differ"):
        world.all_reduce(tree, out=tree)


@pytest.mark.parametrize("length", [3, 700_000])
def test_a_message_is_not_lost(world, kind, length):
    x = values((length,))
    out = [kind.poisoned(x)] * 2
    assert_same(world.sendrecv(kind.make([x, x]), world.rank, world.rank, out=out), [x, x])
    with pytest.raises(ValueError, match=DIFFER):
        world.sendrecv(kind.make([x, -x]), world.rank, world.rank, out=out)
    with pytest.raises(ValueError, match=DIFFER):
        world.recv(world.rank, out=out)
    assert_same(world.recv(world.rank), [x, -x])


def test_weights_that_are_tied_on_all_ranks_need_no_copy(world):
    xs = [values((1_000_003,), seed=rank) for rank in range(world.size)]
    tree = dict.fromkeys(("embed", "head"), xs[world.rank].copy())
    tracemalloc.start()
    try:
        world.all_reduce(tree, out=tree)
        assert tracemalloc.get_traced_memory()[1] < xs[0].nbytes // 2
    finally:
        tracemalloc.stop()
    assert_same(tree["head"], model_of(world).all_reduce(xs))
