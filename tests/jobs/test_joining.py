"""Processes that another launcher started become one MPI job. The tests stand in for that launcher."""

import contextlib
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.jobs import PATH

SCRIPT = """
import os, signal, sys, time
import numpy as np
fault = sys.argv[1]
if fault == "early MPI":
    from mpi4py import MPI
import distcomm as dc

world = dc.init(timeout=float(sys.argv[2]))
assert world.all_gather(np.array([world.rank])).tolist() == list(range(int(os.environ["WORLD_SIZE"])))
print("joined as", world.rank, "over", repr(world).split()[-1], flush=True)
world.barrier()
if world.rank == int(sys.argv[3]):
    if fault == "raise":
        raise KeyError("lost")
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
elif fault != "none":
    time.sleep(60)
with dc.init() as again:
    assert again.all_reduce(1) == world.size
"""


def marked_processes(mark):
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark.encode() in (entry / "environ").read_bytes():
                found.append(int(entry.name))
    return found


def run_job(size, fault="none", faulty=0, ranks=None, timeout=60, env=None):
    """The exit codes and outputs, once the job has left no process and no file of MPI's."""
    mark, files = secrets.token_hex(8), set(os.listdir("/dev/shm"))
    shared = {"PATH": PATH, "WORLD_SIZE": str(size), "MASTER_PORT": "1", "TORCHELASTIC_RUN_ID": mark, "MARK": mark}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("DISTCOMM_")}
    command = [sys.executable, "-c", SCRIPT, fault, str(timeout), str(faulty)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [
        subprocess.Popen(command, env=inherited | shared | {"RANK": str(rank)} | (env or {}), **streams)
        for rank in (range(size) if ranks is None else ranks)
    ]
    try:
        time.sleep(0.2)
        mapped = set()
        deadline = time.monotonic() + 40
        while marked_processes(mark):
            assert time.monotonic() < deadline, "the job has left a process"
            for process in processes:
                with contextlib.suppress(OSError):
                    mapped |= set(Path(f"/proc/{process.pid}/maps").read_text().split())
                process.poll()
            time.sleep(0.05)
    finally:
        for pid in marked_processes(mark):
            os.kill(pid, 9)
        outputs = [process.communicate()[0] for process in processes]
    left = {f"/dev/shm/{name}" for name in set(os.listdir("/dev/shm")) - files} & mapped
    for path in left:
        os.unlink(path)
    assert not left or fault == "early MPI"  # Open MPI leaves a file whenever it has run without a launcher.
    return [process.returncode for process in processes], outputs


@pytest.mark.parametrize(
    "env", [{}, {"SLURM_STEP_NUM_TASKS": "1", "SLURM_JOB_ID": "7", "PMI_SIZE": "1", "PMI_FD": "99"}], ids=["", "srun"]
)
def test_they_share_memory_and_end_cleanly(env):
    codes, outputs = run_job(3, env=env)
    assert (codes, outputs) == ([0] * 3, [f"joined as {rank} over shm>\n" for rank in range(3)])


@pytest.mark.parametrize(("fault", "faulty"), [("raise", 1), ("kill", 0), ("kill", 1)])
def test_one_that_fails_ends_the_others(fault, faulty):
    codes, outputs = run_job(2, fault, faulty)
    assert all(codes) and all("joined" in output for output in outputs), outputs


def test_one_that_never_comes_is_named():
    codes, outputs = run_job(3, ranks=[0, 2], timeout=3)
    assert all(codes) and all("rank 1 did not arrive within the timeout of 3 s" in each for each in outputs), outputs


def test_two_that_claim_one_rank():
    codes, outputs = run_job(3, ranks=[0, 1, 1], timeout=10)
    assert all(codes) and all("rank 1 of 3 has no place" in output for output in outputs), outputs


def test_one_that_has_started_mpi_alone_is_told_so():
    codes, (output,) = run_job(2, "early MPI", ranks=[1])
    assert codes == [1] and "already started MPI as a job of its own" in output, output


@pytest.mark.parametrize("env", [{"LOCAL_WORLD_SIZE": "2"}, {"NODE_RANK": "1"}], ids=["torchrun", "Lightning"])
def test_several_hosts_get_the_command_to_use(env):
    codes, (output,) = run_job(4, ranks=[1], env=env)
    assert codes == [1] and "distcomm run --torch -n 4 --hosts" in output, output
