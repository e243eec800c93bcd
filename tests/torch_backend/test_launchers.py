"""The backend under each launcher and rendezvous. A job that quietly ran alone, or on gloo, fails these."""

import importlib.metadata
import importlib.util
from pathlib import Path

import pytest
from support.commands import output_of
from support.jobs import OPEN_MPI_SETTINGS

from distcomm.launcher.variables import free_port

SCRIPT = Path(__file__).with_name("launch_scenarios.py")
TORCHRUN = ["python", "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")


def check(*words):
    output = output_of(*words, env=OPEN_MPI_SETTINGS | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"})
    assert output.count("distcomm on 2 ranks") == 2, output


@pytest.mark.parametrize(
    "launcher", [["distcomm", "run", "-n", 2], ["mpiexec", "-n", 2, "python"]], ids=["run", "plain"]
)
def test_the_default_rendezvous(launcher):
    check(*launcher, SCRIPT, "imported")


@pytest.mark.parametrize("init_method", ["env://", "distcomm://"])
def test_torchrun(init_method):
    check(*TORCHRUN, f"--master-port={free_port()}", SCRIPT, "imported", init_method)


@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_spawn(scheme, tmp_path):
    check(
        "python", SCRIPT, "spawn", f"tcp://127.0.0.1:{free_port()}" if scheme == "tcp" else f"file://{tmp_path}/store"
    )


@pytest.mark.parametrize("words", [["named", "nccl"], ["named", "mpi"], ["mesh"]], ids=" ".join)
def test_a_script_that_knows_nothing_of_distcomm(words):
    check("distcomm", "run", "--torch", "-n", 2, SCRIPT, *words)


def test_the_entry_point():
    if tuple(map(int, importlib.metadata.version("torch").split(".")[:2])) < (2, 14):
        pytest.skip("PyTorch has entry points for backends from 2.14 on")
    check(*TORCHRUN, f"--master-port={free_port()}", SCRIPT, "named", "distcomm")
