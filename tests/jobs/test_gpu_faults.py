"""A peer that is lost or stuck after a GPU call has returned ends the job, and nothing reads the unfinished result."""

import re
import subprocess
from pathlib import Path

import pytest
from support.jobs import Job

pytestmark = pytest.mark.gpu

SCENARIOS = Path(__file__).with_name("gpu_fault_scenarios.py")
TITLES = {"plain": r"all_reduce #3", "async": r"all_reduce #3", "replay": r"replay of all_reduce #1", "message": "recv"}


def output_of_failed_job(folder, transport, fault, way, ranks=2):
    env = {"DISTCOMM_GPU_TRANSPORT": transport}
    with Job(SCENARIOS, fault, way, folder=folder, ranks=ranks, launcher="distcomm", env=env) as job:
        job.wait_for("rank 0 has queued the call", timeout=120)
        processes = job.processes()
        assert job.finish(timeout=25) != 0, job.output  # The slow kernel alone would take longer.
        assert "the result was read" not in job.output, job.output
        job.wait_until(lambda: not set(processes) & processes_on_the_gpu(), 20, "the GPU to be left")
        return job.output


def processes_on_the_gpu():
    query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
    return set(map(int, subprocess.run(query, capture_output=True, check=True, timeout=60).stdout.split()))


@pytest.mark.parametrize(
    ("transport", "fault", "way", "ranks"),
    [
        ("ipc", "slow", "plain", 3),
        ("ipc", "slow", "message", 2),
        ("ipc", "stopped", "async", 2),
        ("ipc", "stopped before", "plain", 2),
        ("ipc", "stopped before", "replay", 3),
        ("nccl", "slow", "plain", 3),
        ("nccl", "stopped", "replay", 2),
        ("nccl", "stopped before", "message", 2),
    ],
)
def test_the_call_and_the_missing_rank_are_named(tmp_path, transport, fault, way, ranks):
    output = output_of_failed_job(tmp_path, transport, fault, way, ranks)
    assert re.search(f"{TITLES[way]} is stuck on the GPU of rank [02]: rank 1 did not arrive within .* 3 s", output), (
        output
    )


@pytest.mark.parametrize("transport", ["ipc", "nccl"])
def test_a_peer_that_is_killed(tmp_path, transport):
    """The launcher notices first."""
    output = output_of_failed_job(tmp_path, transport, "killed", "plain")
    assert re.search(r"rank 1\b(?! has queued)", output, re.IGNORECASE), output


def test_a_rank_that_waits_for_its_gpu_with_the_gil_held(tmp_path):
    output = output_of_failed_job(tmp_path, "ipc", "slow, with the GIL held", "plain")
    assert "stuck on the GPU of rank 0 for the timeout of 3 s" in output, output


def test_a_rank_that_exits_after_an_error_on_its_gpu(tmp_path):
    output = output_of_failed_job(tmp_path, "ipc", "crashed", "plain")
    assert "rank 1 exited with code 7" in output and "atexit" not in output, output


def test_a_replay_after_the_group_was_closed(tmp_path):
    assert "all_reduce #1 was run after its group had been closed" in output_of_failed_job(
        tmp_path, "ipc", "closed", "replay"
    )
