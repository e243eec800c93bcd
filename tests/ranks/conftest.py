from pathlib import Path

import pytest
from support.ranks import host_of_world_rank


@pytest.fixture(scope="session", autouse=True)
def _learn_the_hosts():
    """It blocks in MPI, so it runs before any test can leave a rank behind."""
    host_of_world_rank()


@pytest.fixture
def last(world):
    """The last rank, for tests in which it does something else than its peers."""
    if world.size == 1:
        pytest.skip("needs two ranks")
    return world.size - 1


@pytest.fixture
def shared_folder(world, tmp_path):
    return Path(world.broadcast_object(str(tmp_path)))
