"""Tests that go wrong on one rank of three. test_world_fixture.py runs them and reads the outcome."""

import os

import pytest

import distcomm as dc

pytestmark = pytest.mark.mpi

RANK = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
groups = []


@pytest.fixture(autouse=True)
def _failing_fixture(request):
    assert not (RANK == 1 and "in_setup" in request.node.name), "no data"
    yield
    assert not (RANK == 1 and "in_teardown" in request.node.name), "cannot clean up"


@pytest.fixture
def barrier_afterwards(world):
    yield
    world.barrier()


@pytest.fixture(scope="module")
def lasting_group():
    with dc.init() as group:
        yield group


def test_fails_before_its_collective(world, lasting_group):
    print("output of rank", world.rank)
    assert world.rank != 1, "the one cause"
    world.barrier()


def test_fails_after_its_collective(world, barrier_afterwards):
    world.barrier()
    assert world.rank != 2


def test_fails_while_peers_wait_in_a_subgroup(world):
    subgroup = world.split(0)
    assert world.rank != 1
    subgroup.barrier()


def test_fails_by_returning_early(world):
    if world.rank:
        world.barrier()


def test_fails_with_no_world():
    assert RANK != 2


def test_errs_in_setup(world):
    world.barrier()


def test_errs_in_teardown(world):
    world.barrier()


def test_skips_midway(world, barrier_afterwards):
    if world.rank == 2:
        pytest.skip("not here")
    world.barrier()


@pytest.mark.skipif(RANK == 1, reason="not on rank 1")
def test_skips_by_marker(world):
    world.barrier()


@pytest.mark.xfail(strict=True)
def test_xfails_on_one_rank(world):
    assert world.rank != 1


@pytest.mark.parametrize("repeat", range(2))
def test_passes_on_a_fresh_group(world, repeat, barrier_afterwards, lasting_group):
    assert all(world is not group for group in groups)
    for group in groups:
        with pytest.raises(dc.DistcommError):
            group.barrier()
    groups.append(world)
    assert world.all_reduce(world.rank + 1) == 6
    assert lasting_group.all_reduce(1) == 3
