"""Real jobs on the torch.distributed backend: the suite in `on_ranks/`, start-up, and failures."""

import importlib.util
import os
from pathlib import Path

import pytest
from support.jobs import Job

HERE = Path(__file__).parent

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")


@pytest.mark.parametrize(
    ("ranks", "markers"),
    [(3, "not gpu"), pytest.param(2, "gpu", marks=pytest.mark.gpu), pytest.param(3, "gpu", marks=pytest.mark.gpu)],
)
def test_suite_on_ranks(ranks, markers, tmp_path):
    script = tmp_path / "run_pytest.py"
    script.write_text("import pytest\nraise SystemExit(pytest.main())\n")
    arguments = ["--with-mpi", "-q", "-p", "no:cacheprovider", "-m", markers, HERE / "on_ranks"]
    settings = {name: value for name, value in os.environ.items() if name.startswith("DISTCOMM_")}
    with Job(script, *arguments, folder=tmp_path, ranks=ranks, launcher="distcomm", env=settings) as job:
        assert job.finish(timeout=500) == 0, job.output
        print(job.output)
        assert " passed" in job.output and " skipped" not in job.output, job.output


def test_trainers_update_servers(tmp_path):
    with Job(HERE.parents[1] / "examples/trainers_to_servers.py", folder=tmp_path, ranks=4, launcher="distcomm") as job:
        assert job.finish(timeout=120) == 0, job.output
        assert "on 4 ranks match one process" in job.output


def scenario(name, tmp_path, **options):
    with Job(HERE / "backend_scenarios.py", name, folder=tmp_path, **options) as job:
        return job.finish(timeout=120), job.output


def test_an_uncaught_exception_ends_the_job_and_is_shown(tmp_path):
    """PyTorch installs an exception hook of its own around distcomm's."""
    code, output = scenario("raise_ahead_of_a_barrier", tmp_path)
    assert code != 0
    assert "KeyError: 'lost on rank 1'" in output, output


def test_pytorchs_timeout_is_the_groups(tmp_path):
    code, output = scenario("stall", tmp_path)
    assert code != 0
    assert "CollectiveTimeout: barrier" in output, output


def test_a_subgroup_can_be_made_after_rank_0_has_finished(tmp_path):
    code, output = scenario("outlive_rank_0", tmp_path)
    assert code == 0, output
    assert "the late subgroup works" in output


def test_gloo_can_be_the_default_group(tmp_path):
    code, output = scenario("under_gloo", tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert code == 0, output
    assert output.count("both backends agree") == 2
