"""Signals, failures and rank variables on two hosts, made by launch/local-cluster.sh."""

import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support.commands import REPOSITORY, output_of, write
from support.jobs import Job
from support.scheduler import LISTEN, SAVE, job_processes, signal_all

pytestmark = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")

CLUSTER = REPOSITORY / "launch" / "local-cluster.sh"
RUN = ["distcomm", "run", "-n", "3", "--hosts", "host1:1,host2:2"]

LEAVE_EARLY = """
import os
print("place:", *map(os.environ.get, "RANK LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK MASTER_ADDR".split()))
if os.environ["RANK"] != "2":
    from mpi4py import MPI
"""


def started(script, *arguments, folder):
    # Job puts `python` before the script, and the shell drops it.
    prefix = [CLUSTER, "sh", "-c", f'shift; exec {" ".join(RUN)} "$@"', "sh"]
    return Job(write(folder / "script.py", script), *arguments, folder=folder, launcher="python", prefix=prefix)


def launcher_of(job):
    return job_processes(job.process.pid)[1]


def on_both_hosts(job):
    """Open MPI's daemons leave the process tree, but not their host."""
    cluster = re.search(rb"local-cluster\.\w+", Path(f"/proc/{launcher_of(job)}/environ").read_bytes())[0].decode()
    listings = (subprocess.check_output(["ip", "netns", "pids", f"{cluster}-{host}"]) for host in ("host1", "host2"))
    return [int(pid) for listing in listings for pid in listing.split()]


def test_signals_reach_every_host_once_and_a_second_sigterm_kills(tmp_path):
    sent = ["SIGUSR2", "SIGHUP", "SIGTERM"]
    with started(LISTEN, *sent, folder=tmp_path) as job:
        job.wait_for("ready", count=3)
        for name in sent:
            os.kill(launcher_of(job), signal.Signals[name])
            job.wait_for(f"heard {name} True", count=3, timeout=15)
        time.sleep(1)
        os.kill(launcher_of(job), signal.SIGTERM)
        assert job.finish(timeout=10) == 143
    assert job.output.count("heard") == 9
    assert "<distcomm" not in job.output


@pytest.mark.parametrize("to_all", [False, True], ids=["to the launcher", "to every process"])
def test_a_remote_rank_saves_after_the_others_have_gone(to_all, tmp_path):
    with started(SAVE, "unhandled", folder=tmp_path) as job:
        job.wait_for("ready", count=3)
        signal_all(on_both_hosts(job) if to_all else [launcher_of(job)], signal.SIGTERM)
        assert job.finish(timeout=30) == 143, job.output
    assert job.output.count("saved") == 1, job.output


def test_ranks_know_their_place_and_a_remote_one_that_leaves_early_is_named(tmp_path):
    output = output_of(CLUSTER, *RUN, write(tmp_path / "leave.py", LEAVE_EARLY), timeout=60, exit_code=1)
    assert sorted(re.findall("place: (.*)", output)) == ["0 0 1 0 host1", "1 0 2 1 host1", "2 1 2 1 host1"]
    assert "rank 2 exited with code 0 before starting MPI" in output
