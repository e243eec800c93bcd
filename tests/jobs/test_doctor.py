"""`distcomm doctor`. test_wrong_launcher.py tries it with a second MPI, and tests/cluster on two real hosts."""

import re
import sys
from dataclasses import replace

import pytest
from support.commands import output_of, run_command, write
from support.jobs import OPEN_MPI_SETTINGS, can_mount, with_own_shm

from distcomm.cli.doctor.gpus import Gpu, check_nccl, explain_transport
from distcomm.cli.doctor.hosts import Place, check_hosts
from distcomm.launcher.library import Family, find_library

PROBLEM = 3
TWO_HOSTS = {"MPIR_CVAR_NUM_CLIQUES": "2"}
needs_mpich = pytest.mark.skipif(find_library().family is not Family.MPICH, reason="only MPICH pretends to have hosts")

SABOTAGED = """
import sys
import distcomm.cli, distcomm.host.shm

def refuse(*arguments):
    raise PermissionError("not your process")

def off_by_one(self, x, all_reduce=distcomm.Group.all_reduce):
    sums = all_reduce(self, x)
    sums[-1][-1] += self.rank
    return sums

if sys.argv[1] == "sum":
    distcomm.Group.all_reduce = off_by_one
else:
    distcomm.host.shm.attach = refuse
sys.exit(distcomm.cli.main(["doctor"]))
"""


def findings_in(output):
    """By subject: the level, a colon, the text and the remedy."""
    lines = re.findall(r"^(ok|warning|problem) +(.{16}) (.+)(?:\n +(remedy: .+))?", output, re.MULTILINE)
    assert lines and "Traceback" not in output, output
    assert all(bool(remedy) == (level != "ok") for level, _, _, remedy in lines), output
    return {subject.strip(): f"{level}: {text} {remedy}".strip() for level, subject, text, remedy in lines}


def doctor(*words, **options):
    return findings_in(output_of("distcomm", "doctor", *words, **options))


@pytest.mark.parametrize("start", [["distcomm"], ["mpiexec", "-n", 2, "distcomm"]], ids=["alone", "under mpiexec"])
def test_a_healthy_job(start):
    output = output_of(*start, "doctor", env=OPEN_MPI_SETTINGS)
    found = findings_in(output)
    assert found["MPI library"] == f"ok: {find_library().version}, from {find_library().path}"
    assert re.match(r"ok: 2 ranks on 1 host: \S+ \(2\)", found["hosts"])
    assert found["transport"] == "ok: shm, since all ranks are on one host"
    assert found["all_reduce"] == "ok: the right sum of 12 MiB on 2 ranks"
    for subject in ("mpiexec", "launcher", "threads", "versions", "instruction set"):
        assert found[subject].startswith("ok")
    assert {"cores", "/dev/shm", "GPUs", "NCCL"} < set(found)
    assert output.count("MPI library") == output.count("threads") == 1


@needs_mpich
@pytest.mark.parametrize(("ranks", "transport"), [(2, "mpi, since no two"), (3, "shm+mpi, since ranks share memory")])
def test_several_hosts(ranks, transport):
    found = doctor("-n", ranks, env=TWO_HOSTS)
    assert re.match(rf"ok: {ranks} ranks on 2 hosts: \S+ \({ranks - 1}\), \S+ \(1\)", found["hosts"])
    assert found["transport"].startswith(f"ok: {transport}")
    assert found["all_reduce"].startswith("ok")


@needs_mpich
def test_a_transport_that_cannot_span_the_hosts():
    found = doctor(env=TWO_HOSTS | {"DISTCOMM_TRANSPORT": "shm"}, exit_code=PROBLEM)
    assert re.match(r"problem: .*'shm' needs one host.*remedy: correct the DISTCOMM_", found["settings"])


def test_a_wrong_launcher():
    found = doctor(env={"SLURM_STEP_NUM_TASKS": "4"}, exit_code=PROBLEM)
    assert re.match(r"problem: .*remedy: wrong launcher: Slurm's srun.*srun --mpi=pmi", found["launcher"])


def test_no_mpi_library(tmp_path):
    found = doctor(env={"MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")}, exit_code=PROBLEM)
    assert re.match(r"problem: .*remedy: .*pip install mpich", found["MPI library"])


def test_warnings_do_not_fail_the_run(tmp_path):
    write(tmp_path / "cupy.py", "raise ImportError('libcuda.so.1 is missing')")
    env = {"MPI4PY_RC_THREAD_LEVEL": "funneled", "DISTCOMM_TRANSPORT": "mpi", "PYTHONPATH": str(tmp_path)}
    found = doctor(env=env)
    assert found["threads"].startswith("warning: MPI's level is 'funneled'")
    assert found["transport"] == "ok: mpi, as the setting transport asks"
    assert re.match(r"warning: CuPy cannot be imported .*libcuda.so.1.*remedy: .*cuda13", found["GPUs"])


def test_no_gpu_for_settings_that_expect_one():
    found = doctor(env={"CUDA_VISIBLE_DEVICES": "", "DISTCOMM_GPU_TRANSPORT": "nccl"})
    assert found["GPUs"].startswith("warning")
    assert "GPU all_reduce" not in found


def test_a_small_dev_shm():
    if not can_mount():
        pytest.skip("cannot mount a /dev/shm of its own")
    process = run_command(*with_own_shm(["-ttmpfs", "-osize=24m", "tmpfs"]), "distcomm", "doctor")
    assert re.match(r"warning: \d+ MiB free .*remedy: .*--shm-size", findings_in(process.stdout)["/dev/shm"])


def test_a_job_that_cannot_start(tmp_path):
    write(tmp_path / "sitecustomize.py", "import os, sys\nif 'rank.py' in sys.orig_argv[1]: os._exit(9)")
    found = doctor(env={"PYTHONPATH": str(tmp_path)}, exit_code=PROBLEM)
    assert found["job"].startswith("problem: it ended with exit code")


@pytest.mark.parametrize(
    ("fault", "code", "subject", "expected"),
    [
        ("sum", PROBLEM, "all_reduce", "problem: rank 0: the right sum; rank 1: a wrong sum"),
        ("memory", 0, "transport", "warning: mpi, since shared memory failed: .*not your process"),
    ],
)
def test_a_fault_in_the_transport(fault, code, subject, expected, tmp_path):
    command = ["mpiexec", "-n", 2, sys.executable, write(tmp_path / "sabotaged.py", SABOTAGED), fault]
    assert re.match(expected, findings_in(output_of(*command, env=OPEN_MPI_SETTINGS, exit_code=code))[subject])


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_ranks_on_one_gpu(ranks):
    found = doctor("-n", ranks, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert found["GPUs"].startswith("ok: 1 GPU visible")
    assert found["GPU transport"].startswith("ok: ipc")
    assert found["GPU all_reduce"].startswith("ok: the right sum")


@pytest.mark.gpu
def test_nccl_on_a_shared_gpu():
    found = doctor(env={"CUDA_VISIBLE_DEVICES": "0", "DISTCOMM_GPU_TRANSPORT": "nccl"}, exit_code=PROBLEM)
    assert re.match(r"problem: .*ranks share a GPU.*remedy: .*'ipc'", found["GPU transport"])


@pytest.mark.parametrize(
    ("change", "subject", "level"),
    [
        ({"versions": "distcomm 2"}, "versions", "problem"),
        ({"shm_free": 0}, "/dev/shm", "warning"),
        ({"cores": frozenset({0})}, "cores", "warning"),
        ({"core_quota": 1}, "cores", "warning"),
    ],
)
def test_one_host_that_differs(change, subject, level):
    good = Place("a", frozenset(range(8)), 8, "distcomm 1", "avx2", 1 << 30)
    other = replace(good, name="b", **change)
    findings = check_hosts([good, other, good, other], [(0, 2), (1, 3)])
    assert [(each.subject, each.level) for each in findings if each.level != "ok"] == [(subject, level)]


@pytest.mark.parametrize(
    ("opened", "nccl", "level", "words"),
    [
        ("nccl", None, "ok", "nccl, the best"),
        ("ipc", "ranks share a GPU", "ok", "not nccl: ranks share a GPU"),
        ("ipc", None, "warning", "DISTCOMM_GPU_TRANSPORT=nccl"),
    ],
)
def test_the_gpu_transport_is_explained(opened, nccl, level, words):
    finding = explain_transport(opened, "auto", {"nccl": nccl, "ipc": None, "mpi": "unaware", "host": None}, ranks=2)
    assert finding.level == level
    assert words in finding.text + finding.remedy


@pytest.mark.parametrize(("second", "level"), [("2.27.3", "ok"), ("", "warning"), ("2.20.5", "problem")])
def test_nccl_must_be_the_same_everywhere(second, level):
    assert check_nccl([Gpu("", device=0, nccl=nccl, cuda_major=13) for nccl in ("2.27.3", second)]).level == level
