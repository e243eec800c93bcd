"""The examples that need no PyTorch, run as a user would."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.jobs import Job

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_script(script, *arguments, ranks, folder):
    with Job(script, *arguments, folder=folder, ranks=ranks, launcher="distcomm") as job:
        assert job.finish(timeout=180) == 0, job.output
        return job.output


def train_digits(ranks, device, folder):
    output = run_script(EXAMPLES / "digits.py", "--device", device, "--save", "weights.npz", ranks=ranks, folder=folder)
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


@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_model_parallel_examples_match_one_process(ranks, tmp_path):
    """Each makes the comparison itself, on every rank, and fails the job if it differs. One job runs them all."""
    names = ["sequence_parallel_attention.py", "muon.py", "pencil_fft.py", "heat.py"]
    script = tmp_path / "each.py"
    script.write_text("import runpy, sys\nfor path in sys.argv[1:]:\n    runpy.run_path(path, run_name='__main__')\n")
    output = run_script(script, *(EXAMPLES / name for name in names), ranks=ranks, folder=tmp_path)
    assert output.count(f"on {ranks} ranks match one process") == len(names), output
