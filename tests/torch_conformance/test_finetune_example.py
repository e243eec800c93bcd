"""examples/finetune_gpt2.py on the real DistilGPT-2, which it downloads. Needs transformers."""

import re
from pathlib import Path

import pytest
from support.jobs import Job

EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS = 4


def losses(backend, parallel, folder):
    arguments = ["--backend", backend, "--parallel", parallel, "--steps", STEPS, "--text", EXAMPLES / "lighthouse.txt"]
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    with Job(EXAMPLES / "finetune_gpt2.py", *arguments, folder=folder, launcher="distcomm", env=env) as job:
        assert job.finish(timeout=300) == 0, job.output
        return [float(loss) for loss in re.findall(r"loss ([\d.]+)", job.output)]


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_losses_match_gloos(parallel, tmp_path):
    found = losses("distcomm", parallel, tmp_path)
    assert len(found) == STEPS
    assert found[-1] < found[0] - 0.5
    assert found == pytest.approx(losses("gloo", parallel, tmp_path), abs=1e-4)
