"""Jobs on two hosts, made by launch/local-cluster.sh."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from support.commands import REPOSITORY, output_of, run_command, write
from support.jobs import OPEN_MPI_SETTINGS

pytestmark = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")

HERE = Path(__file__).parent
CLUSTER = REPOSITORY / "launch" / "local-cluster.sh"

WHERE_AM_I = """
import os, socket, sys, distcomm
world = distcomm.init()
places = world.all_gather_object((socket.gethostname(), world.local_size, os.environ.get("DISTCOMM_TIMEOUT")))
if world.rank == 0:
    print(places, sys.argv[1:])
"""


def across_hosts(ranks):
    return [CLUSTER, "distcomm", "run", "-n", ranks, "--hosts", "host1,host2"]


@pytest.mark.parametrize("launcher", ["distcomm run", "mpirun.sh"])
def test_a_hostfile_places_the_ranks_and_settings_reach_them(launcher, tmp_path):
    write(tmp_path / "where.py", WHERE_AM_I)
    write(tmp_path / "hosts", "# uneven\nhost1:1\nhost2:2\n")
    start, env = {
        "distcomm run": (["distcomm", "run", "-n", 3, "--hostfile"], {}),
        "mpirun.sh": ([REPOSITORY / "launch" / "mpirun.sh"], OPEN_MPI_SETTINGS),
    }[launcher]
    output = output_of(
        CLUSTER, *start, "hosts", "where.py", "a b", folder=tmp_path, env=env | {"DISTCOMM_TIMEOUT": "77"}
    )
    assert "[('host1', 1, '77'), ('host2', 2, '77'), ('host2', 2, '77')] ['a b']" in output


def test_the_cluster_returns_the_exit_code_and_leaves_nothing():
    script = 'ssh host2 "sleep 600 & echo pid \\$!"; echo "folder $(dirname "$(command -v ssh)")"; exit 3'
    output = output_of(CLUSTER, "sh", "-c", script, exit_code=3)
    pid, folder = re.search(r"pid (\d+)\nfolder (.+)", output).groups()
    assert not Path("/proc", pid, "cwd").exists()
    assert not Path(folder).exists()
    assert Path(folder).name not in output_of("ip", "netns", "list")


def test_doctor_sees_both_hosts():
    output = output_of(CLUSTER, "distcomm", "doctor", "-n", 4, "--hosts", "host1,host2")
    assert "4 ranks on 2 hosts: host1 (2), host2 (2)" in output


@pytest.mark.parametrize("ranks", [2, 4])
def test_each_byte_crosses_the_link_once(ranks, tmp_path):
    output_of(*across_hosts(ranks), HERE / "link_traffic.py", tmp_path / "ratios")
    ratios = json.loads((tmp_path / "ratios").read_text())
    print(f"{ranks} ranks, [sent, received] over the least possible:", ratios)
    for call in ("reduce_scatter", "all_gather", "all_reduce"):
        assert all(1 <= ratio <= 1.05 for ratio in ratios[call]), ratios


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_cut_link_raises_on_every_rank_and_ends_the_job(ranks, tmp_path):
    timeout = 4
    command = [*across_hosts(ranks), HERE / "link_cut.py", tmp_path]
    process = run_command(*command, env={"DISTCOMM_TIMEOUT": str(timeout)}, timeout=120)
    assert process.returncode not in (0, 124), process.stdout
    assert "CollectiveTimeout" in process.stdout
    for rank in range(ranks):
        raised = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert raised["error"] in ("CollectiveTimeout", "PeerError")
        assert raised["seconds"] < timeout + 2


def test_the_multi_rank_suite_passes_across_hosts():
    suite = ["-m", "pytest", "--with-mpi", "-q", "tests/ranks"]
    summary = re.search(r"\d+ passed.*", output_of(*across_hosts(4), *suite, folder=REPOSITORY, timeout=1200))
    assert summary
    print(summary[0])
