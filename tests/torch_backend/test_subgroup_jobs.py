"""Subgroups keep apart from the program's own MPI messages and from each other, however the job was started."""

import importlib.util
import socket
from pathlib import Path

import pytest
from support.jobs import Job

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.parametrize(
    ("scenario", "backend", "scheme"),
    [
        ("beside_own_messages", "distcomm", "distcomm"),
        ("beside_own_messages", "distcomm", "file"),
        ("beside_own_messages", "gloo", "distcomm"),
        ("beside_own_messages", "gloo", "file"),
        ("beside_own_messages", "gloo", "env"),
        ("from_threads", "distcomm", "distcomm"),
        ("from_threads", "gloo", "file"),
        ("come_too_late", "distcomm", "distcomm"),
    ],
)
def test_subgroups_keep_apart(scenario, backend, scheme, tmp_path):
    script = Path(__file__).with_name("subgroup_scenarios.py")
    method = f"file://{tmp_path}/store" if scheme == "file" else f"{scheme}://"
    env = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with Job(script, scenario, backend, method, folder=tmp_path, ranks=3, env=env) as job:
        code = job.finish(timeout=120)
    if backend == "gloo" and scheme != "distcomm" and "lacks MPI_Comm_create_from_group" in job.output:
        pytest.skip("this MPI cannot make a communicator without a parent")
    assert code == 0, job.output
    assert job.output.count("all is well") == 3
