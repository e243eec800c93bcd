import sys

import pytest
import torch
import torch.distributed as dist

import distcomm.torch  # noqa: F401


@pytest.fixture(autouse=True)
def default_group(world, monkeypatch):
    """A new default group for each test. Asking for `world` keeps the ranks in step."""
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # each init_process_group wraps it once more
    dist.init_process_group("distcomm", init_method="distcomm://")
    yield
    dist.destroy_process_group()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """All ranks share GPU 0."""
    if request.param == "cuda":
        torch.cuda.set_device(0)
        torch.cuda.init()  # or DeviceMesh would choose a device by rank
    return request.param


@pytest.fixture
def data(device):
    """`data(rank, *shape)`: small whole numbers that depend on rank and position. Any rank can make any rank's."""

    def make(rank, *shape, dtype=torch.float32):
        generator = torch.Generator().manual_seed(rank)
        return torch.randint(1, 6, shape, generator=generator).to(device, dtype)

    return make
