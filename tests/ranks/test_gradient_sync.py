import numpy as np
import pytest
from support.data import BFLOAT16, values
from support.kinds import MIXED, assert_same
from support.ranks import assert_still_works, model_of

import distcomm as dc

pytestmark = pytest.mark.mpi

LIKE = {
    "embed": ((300, 40), "float32"),
    "scale": ((), "float32"),
    "w": ((7, 9), BFLOAT16),
    "none": ((0, 2), "float32"),
    "b": ((9,), "float64"),
}


def gradients(*seed):
    return {name: values(shape, dtype, (*seed, i)) for i, (name, (shape, dtype)) in enumerate(LIKE.items())}


@pytest.mark.parametrize(
    "options",
    [{}, {"op": "sum", "bucket_size": 1}, {"shard": True, "dtype": "float32", "bucket_size": 200}],
    ids=str,
)
def test_steps_in_any_order_with_gradients_missing(world, kind, options):
    sync, rank = dc.GradientSync(world, like=kind.make(gradients(0)), **options), model_of(world, kind.on_gpu)
    reduction = {"op": options.get("op", "mean"), "dtype": options.get("dtype")}
    for step in range(4):
        grads = [gradients(step, peer) for peer in range(world.size)]
        pushed = [
            np.random.default_rng((step, peer)).permutation(list(LIKE))[: (5, 3, 0, 5)[step]]
            for peer in range(world.size)
        ]
        for name in pushed[world.rank].tolist():
            sync.push(name, kind.make(grads[world.rank][name], MIXED))
        xs = [
            {n: g if n in names else np.zeros_like(g) for n, g in x.items()}
            for x, names in zip(grads, pushed, strict=True)
        ]
        result = sync.wait()
        shard = options.get("shard")
        reduced = rank.reduce_scatter(xs, axis=None, **reduction) if shard else rank.all_reduce(xs, **reduction)
        used = set(np.concatenate(pushed).tolist())
        assert_same(result, {name: grad if name in used else None for name, grad in reduced.items()})
        assert list(result) == list(LIKE) and all(kind.owns(result[name]) for name in used)


@pytest.mark.parametrize("shard", [False, True])
def test_only_a_gradient_that_no_rank_pushed_is_none(world, shard):
    """A gradient of zeros is still a gradient. Odd ranks list the names in another order."""
    names = ["frozen", "zero", "on the last rank"][:: -1 if world.rank % 2 else 1]
    with dc.GradientSync(world, dict.fromkeys(names, np.ones(world.size)), "sum", shard) as sync:
        sync.push("zero", np.zeros(world.size))
        if world.rank == world.size - 1:
            sync.push("on the last rank", np.ones(world.size))
        length = 1 if shard else world.size
        assert_same(sync.wait(), {"frozen": None, "zero": np.zeros(length), "on the last rank": np.ones(length)})


def test_buckets_travel_on_a_group_of_their_own(world):
    sync = dc.GradientSync(world, like=gradients(0), op="max", bucket_size=1)
    for position, (name, grad) in enumerate(reversed(gradients(1).items())):
        if position == world.rank % len(LIKE):
            assert_still_works(world)
        sync.push(name, grad)
    assert_same(sync.wait(), gradients(1))


def test_full_buckets_leave_before_wait(world, last):
    """The others' `wait` can only return if the last rank's buckets left on their own."""
    sync = dc.GradientSync(world, like=gradients(0), op="max", bucket_size=1)
    for name, grad in gradients(1).items():
        sync.push(name, grad)
    if world.rank == last:
        world.barrier()
    assert_same(sync.wait(), gradients(1))
    if world.rank != last:
        world.barrier()


def test_a_refused_push_changes_nothing(world):
    sync, grads = dc.GradientSync(world, like=gradients(0), op="max"), gradients(1)
    sync.push("b", grads["b"])
    if world.rank == 0:
        for error, name, grad in (
            (ValueError, "b", -grads["b"]),
            (ValueError, "unknown", grads["b"]),
            (ValueError, "w", grads["w"].T),
            (TypeError, "w", grads["w"].astype("float32")),
        ):
            with pytest.raises(error, match=name):
                sync.push(name, grad)
    for name in list(LIKE)[:-1]:
        sync.push(name, grads[name])
    assert_same(sync.wait(), grads)


def test_bad_arguments(world):
    for options in ({"like": [np.ones(1)]}, {"like": {"a": {"b": np.ones(1)}}}, {"op": "summ"}, {"bucket_size": -1}):
        with pytest.raises((ValueError, TypeError)):
            dc.GradientSync(world, **{"like": gradients(0)} | options).wait()
    assert_still_works(world)


def test_ranks_disagree_on_the_parameters(world, last):
    with pytest.raises(dc.MismatchError, match="weight"):
        dc.GradientSync(world, like={"weight": np.ones(3 + (world.rank == last))}).wait()
    assert_still_works(world)
