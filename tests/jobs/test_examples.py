"""The examples that need no PyTorch, run as a user would."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.jobs import Job

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, *arguments, ranks, folder):
    with Job(EXAMPLES / name, *arguments, folder=folder, ranks=ranks, launcher="distcomm") as job:
        assert job.finish(timeout=180) == 0, job.output
        return job.output


def train_digits(ranks, device, folder):
    output = run_example("digits.py", "--device", device, "--save", "weights.npz", ranks=ranks, folder=folder)
    assert "epoch 30/30" in output
    assert f"{ranks} ranks, {device}" in output
    assert float(re.search(r"held-out accuracy ([\d.]+)%", output)[1]) >= 95
    with np.load(folder / "weights.npz") as weights:
        return dict(weights)


@pytest.fixture(scope="module")
def one_process_weights(tmp_path_factory):
    return train_digits(1, "cpu", tmp_path_factory.mktemp("alone"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("ranks", [2, 3])
def test_digits_reaches_the_weights_of_one_process(ranks, device, one_process_weights, tmp_path):
    weights = train_digits(ranks, device, tmp_path)
    assert weights.keys() == {"w1", "b1", "w2", "b2"}
    for name, expected in one_process_weights.items():
        np.testing.assert_allclose(weights[name], expected, rtol=0, atol=2e-5, strict=True)


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("name", ["tensor_parallel_mlp.py", "sequence_parallel_attention.py", "mixture_of_experts.py"])
def test_model_parallel_example_matches_one_process(name, ranks, tmp_path):
    """Each of these makes the comparison itself, on every rank, and fails the job if it differs."""
    assert f"on {ranks} ranks match one process" in run_example(name, ranks=ranks, folder=tmp_path)
