import os
from pathlib import Path

import pytest
from support.ranks import host_of_world_rank

from distcomm.runtime.agreement import Agreement


@pytest.fixture(scope="session", autouse=True)
def _learn_the_hosts():
    """It blocks in MPI, so it runs before any test can leave a rank behind."""
    host_of_world_rank()


@pytest.fixture(scope="session", autouse=True)
def _let_nccl_share_a_gpu():
    """NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts."""
    from mpi4py import MPI

    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("DISTCOMM_GPU_TRANSPORT") == "nccl":
            patch.setenv("NCCL_HOSTID", f"rank{MPI.COMM_WORLD.rank}")
            patch.setenv("NCCL_SOCKET_IFNAME", "lo")
            patch.setenv("NCCL_IB_DISABLE", "1")
        yield


@pytest.fixture
def last(world):
    """The last rank, for tests in which it does something else than its peers."""
    if world.size == 1:
        pytest.skip("needs two ranks")
    return world.size - 1


@pytest.fixture
def descriptions(monkeypatch):
    """The stages of each call that this rank has described to the others."""
    described, unwatched = [], Agreement._describe
    monkeypatch.setattr(Agreement, "_describe", lambda *given: described.append(given[1].stages) or unwatched(*given))
    return described


@pytest.fixture
def shared_folder(world, tmp_path):
    return Path(world.broadcast_object(str(tmp_path)))


@pytest.fixture
def queued():
    """For tests of the transports that only queue their work."""
    if os.environ.get("DISTCOMM_GPU_TRANSPORT") in ("host", "mpi"):
        pytest.skip("this transport waits for the data")
