"""Hugging Face's Trainer, Accelerate and Lightning give gloo's results. Needs those three packages."""

import json
from pathlib import Path

import pytest
from support.commands import output_of
from support.jobs import OPEN_MPI_SETTINGS

from distcomm.launcher.variables import free_port

JOBS = Path(__file__).with_name("framework_jobs.py")
ENV = OPEN_MPI_SETTINGS | {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
DEVICE_ENV = {"cpu": {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true"}, "cuda": {"CUDA_VISIBLE_DEVICES": "0"}}
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
TAKEN_OVER = ["distcomm", "run", "--torch", "-n", 2, JOBS]


def torchrun():
    return ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", JOBS]


def results(folder, backend, *words, device="cpu"):
    folder.mkdir()
    output = output_of(*words, folder=folder, env=ENV | DEVICE_ENV[device], timeout=300)
    reports = [json.loads(line.removeprefix("REPORT ")) for line in output.splitlines() if line.startswith("REPORT ")]
    assert [(report.pop("backend"), report.pop("ranks")) for report in reports] == [(backend, 2)] * 2, output
    return sorted(reports, key=str)


@on_each_device
def test_trainer(tmp_path, device):
    expected = results(tmp_path / "gloo", "gloo", *torchrun(), "trainer", "gloo", device=device)
    assert len(expected[0]["losses"]) == 6 and "checkpoint-6" in expected[0]["saved"]
    assert expected[0]["device"] == device
    assert results(tmp_path / "distcomm", "distcomm", *TAKEN_OVER, "trainer", device=device) == expected


@on_each_device
def test_accelerates_own_scripts(tmp_path, device):
    """They compare each result with one process's."""
    report, _ = results(tmp_path / "distcomm", "distcomm", *TAKEN_OVER, "accelerate", device=device)
    assert len(report["passed"]) == 3 and report["device"] == device


def test_accelerates_launcher(tmp_path):
    """On a CPU it starts several processes only in its mode for GPUs."""
    launch = ["accelerate", "launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}", JOBS]
    assert results(tmp_path / "distcomm", "distcomm", *launch, "plain", "distcomm") == [{"total": 2}] * 2


def test_lightning(tmp_path):
    expected = results(tmp_path / "gloo", "gloo", "python", JOBS, "lightning", "gloo")
    assert expected[0]["saved"] == expected[0]["weights"]
    assert results(tmp_path / "own launcher", "distcomm", "python", JOBS, "lightning", "distcomm") == expected
    assert results(tmp_path / "taken over", "distcomm", *TAKEN_OVER, "lightning") == expected
