"""The backend suite that ships inside PyTorch: no failures, and a reason for every test that does not run.

Needs PyTorch and expecttest. `-s` prints the count for each reason.
"""

import json
import re
from collections import Counter
from pathlib import Path

from support.jobs import Job

RANKS = 4

# By test name: what gloo passes and distcomm is not asked to.
LEFT_OUT = {
    r"test_send_recv_any_source.*": "distcomm, like NCCL, needs the source's rank",
    r"test_monitored_barrier.*": "PyTorch refuses monitored_barrier on any backend but gloo",
    r"test_barrier_timeout_(full_)?group": "expects gloo's wording, and to carry on; a distcomm timeout ends the job",
}

# By the suite's own message.
SKIPPED = {
    r"CUDA is not available|Need at least \d CUDA device|accelerator is not available": "needs a GPU for each rank",
    r"(?i)nccl": "written for NCCL alone",
    r"github\.com/pytorch|Skipped due to flakiness|NVIDIA internal CI": "disabled by PyTorch itself, on every backend",
    r"no torchvision": "needs torchvision, and does not communicate",
    r"Requires file:// initialization": "needs another rendezvous than distcomm://",
}


def explain(text, explanations):
    return next((why for pattern, why in explanations.items() if re.search(pattern, text)), None)


def test_pytorchs_own_suite(tmp_path):
    script = Path(__file__).with_name("pytorch_suite.py")
    env = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "KINETO_LOG_LEVEL": "6"}
    with Job(script, "|".join(LEFT_OUT), folder=tmp_path, ranks=RANKS, launcher="distcomm", env=env) as job:
        assert job.finish(timeout=900) == 0, job.output

    for rank in range(RANKS):
        tally = Counter()
        for name, (outcome, detail) in json.loads((tmp_path / f"outcomes-{rank}.json").read_text()).items():
            assert outcome != "failed", f"{name} on rank {rank}:\n{detail}"
            why = {"passed": "", "skipped": explain(detail, SKIPPED), "left out": explain(name, LEFT_OUT)}[outcome]
            assert why is not None, f"{name} was skipped for a reason that is not explained here: {detail}"
            tally[outcome, why] += 1
        assert tally["passed", ""] >= 110, tally  # or a change in the suite has turned its tests into skips
    for (outcome, why), count in tally.most_common():
        print(f"{count:4} {outcome:8} {why}")
