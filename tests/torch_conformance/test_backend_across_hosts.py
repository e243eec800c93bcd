"""The backend on the two hosts of launch/local-cluster.sh."""

import os
import shutil
from pathlib import Path

import pytest
from support.commands import REPOSITORY, output_of, run_command, write

pytestmark = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")

LAUNCH = [REPOSITORY / "launch" / "local-cluster.sh", "distcomm", "run", "-n", 3, "--hosts", "host1:2,host2:1"]
SCENARIOS = Path(__file__).with_name("store_scenarios.py")

TWO_TESTS = """
import pytest, torch.distributed as dist, distcomm.torch
from datetime import timedelta

@pytest.mark.parametrize("turn", range(2))
def test_store(world, turn):
    store, rank, size = next(dist.rendezvous("distcomm://", timeout=timedelta(seconds=20)))
    store.set(str(rank), "here")
    assert store.get(str((rank + 1) % size)) == b"here"

if __name__ == "__main__":
    raise SystemExit(pytest.main(["--with-mpi", "-p", "no:cacheprovider", __file__]))
"""


def test_the_store_and_a_subgroup_span_hosts():
    output = output_of(*LAUNCH, REPOSITORY / "tests" / "torch_backend" / "backend_scenarios.py", "share_the_store")
    assert "['host1', 'host1', 'host2'] 3" in output


@pytest.mark.parametrize(
    "scenario",
    [
        "listen_on_loopback",
        "use_every_call",
        "drop_clones",
        "start_gloo",
        "stay_idle",
        "outlive_rank_0",
        "finalize_in_the_script",
        "finalize_in_the_script early",
        "fork",
    ],
)
def test_the_store_is_relayed(scenario):
    output = output_of(*LAUNCH, SCENARIOS, *scenario.split(), timeout=60)
    assert output.count("all is well") == 3, output


def test_a_wait_that_is_under_way_at_exit_ends_with_an_error():
    assert "the wait has ended" in output_of(*LAUNCH, SCENARIOS, "exit_while_a_thread_waits", timeout=60)


@pytest.mark.parametrize("rank", [0, 2])
def test_an_uncaught_exception_ends_ranks_that_wait_for_the_store(rank):
    process = run_command(*LAUNCH, SCENARIOS, "raise_on", rank, timeout=60)
    assert process.returncode not in (0, 124), process.stdout  # 124 means that the job ran out of time.
    assert "KeyError: 'lost'" in process.stdout


def test_a_low_thread_level_is_refused_on_every_rank():
    output = output_of(*LAUNCH, SCENARIOS, "lack_threads", env={"MPI4PY_RC_THREAD_LEVEL": "funneled"}, timeout=60)
    assert output.count("all is well") == 3, output


def test_the_relay_outlasts_a_test_whose_groups_the_pytest_plugin_closes(tmp_path):
    output = output_of(*LAUNCH, write(tmp_path / "test_twice.py", TWO_TESTS), folder=tmp_path, timeout=60)
    assert "2 passed" in output
