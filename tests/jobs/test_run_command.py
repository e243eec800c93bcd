"""`distcomm run`."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
from support.commands import output_of, write
from support.jobs import Job, can_mount, with_own_shm

from distcomm.launcher.library import Family, find_library
from distcomm.launcher.variables import Layout, rank_variables

REPORT = """
import json, os, sys
from distcomm.launcher import load_mpi

comm = load_mpi().COMM_WORLD
facts = {"argv": sys.argv, "name": __name__, "path": sys.path[0], "threads": os.environ["OMP_NUM_THREADS"]}
# One line, because Open MPI 5.0's launcher does not pass on the end of the input.
facts |= {"cores": len(os.sched_getaffinity(0)), "stdin": input() if comm.rank == 0 else None}
with open(f"rank{comm.rank}of{comm.size}.json", "w") as file:
    json.dump(facts, file)
print("hello from", comm.rank)
"""

# Rank 0 blocks inside MPI, where Python's signal handlers cannot run.
STUCK = """
import time
from mpi4py import MPI

print("ready")
time.sleep(600) if MPI.COMM_WORLD.rank else MPI.COMM_WORLD.Barrier()
"""

FAIL_ON_RANK_1 = """
import os, sys

def fail_if(moment):
    if sys.argv[1] == moment and "1" in (os.environ.get("PMI_RANK"), os.environ.get("OMPI_COMM_WORLD_RANK")):
        exec(sys.argv[2])

fail_if("before")
from mpi4py import MPI
fail_if("during")
MPI.COMM_WORLD.Barrier()
fail_if("after")
"""

# The handler takes longer than the launcher is given once a rank has failed.
FAIL_WITH_THE_LAUNCHER = """
import atexit, os, signal, sys, time

@atexit.register
def save():
    time.sleep(4)
    open("saved", "w").close()
    daemon = os.getpid()
    for _ in ("keeper", "stand-in", "daemon"):
        daemon = int(open(f"/proc/{{daemon}}/stat").read().rpartition(") ")[2].split()[1])
    os.kill(daemon, signal.SIGSTOP)

{failure}
"""

SAVE_AFTER_FAILURE = """
import atexit, time

@atexit.register
def save():
    time.sleep(0.5)
    open("saved", "w").close()

1 / 0
"""

FAIL_IN_A_CHILD = """
import os, sys, time

if not os.fork():
    sys.exit(5)
print("child:", os.waitstatus_to_exitcode(os.wait()[1]))
time.sleep(0.5)
"""

FAIL_ALIKE = """
import sys, time
from mpi4py import MPI

if MPI.COMM_WORLD.rank == 0:
    time.sleep(1)
    print("the report")
sys.exit(3)
"""

WORKERS = """
import multiprocessing, os, subprocess, sys, time

def square(x):
    sys.exit(x * x)

if __name__ == "__main__":
    from mpi4py import MPI

    os.chdir("/")
    for method in "fork", "spawn", "forkserver":
        worker = multiprocessing.get_context(method).Process(target=square, args=(3,))
        worker.start()
        worker.join()
        print(method, worker.exitcode)
    multiprocessing.get_context("forkserver").Process(target=time.sleep, args=(600,)).start()
    print("stray", subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600"], start_new_session=True).pid)
    os.kill(os.getpid(), 9)
"""

PLACE = """
import importlib.util, os

names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK MASTER_ADDR"
print("place:", *(os.environ[name] for name in names.split()))
if importlib.util.find_spec("torch"):
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.barrier()
    dist.destroy_process_group()
"""

LEAVE_ABRUPTLY = """
import os, time
from mpi4py import MPI

rank = MPI.COMM_WORLD.rank
MPI.Finalize()
time.sleep(0.5 * rank)
print(rank)
os._exit(0)
"""

FINALIZE_IN_FINALLY = """
import sys, time
from mpi4py import MPI

try:
    sys.exit(3) if MPI.COMM_WORLD.rank else time.sleep(600)
finally:
    MPI.Finalize()
"""

EXECUTE_AGAIN = """
import os, sys

if not sys.argv[1:]:
    os.execv(sys.executable, [sys.executable, __file__, "again"])
files = [open(f"{number}.txt", "w") for number in range(40)]
import distcomm

print(distcomm.init().size)
"""

AWKWARD = [":", "-n", "4", "", "--", "-m", "--hosts", "--mca", "a b", "'\"$HOME; `id`\n", "%41", "+", "é", "\udcff"]
CORES = len(os.sched_getaffinity(0))


def reports(folder, ranks):
    return [json.loads((folder / f"rank{rank}of{ranks}.json").read_text()) for rank in range(ranks)]


def test_a_script_runs_as_under_python_with_its_arguments_unchanged(tmp_path):
    write(tmp_path / "my code" / "a:b.py", REPORT)
    output_of("distcomm", "run", "-n", 3, "my code/a:b.py", *AWKWARD, folder=tmp_path, stdin="typed\n")
    for rank, report in enumerate(reports(tmp_path, 3)):
        assert report == {
            "argv": ["my code/a:b.py", *AWKWARD],
            "name": "__main__",
            "path": str(tmp_path / "my code"),
            "threads": str(max(1, CORES // 3)),
            "cores": CORES,
            "stdin": None if rank else "typed",
        }


def test_a_module_with_tagged_output_and_the_users_own_thread_count(tmp_path):
    module = write(tmp_path / "report.py", REPORT)
    command = ["python", "-m", "distcomm", "run", "--tag-output", "-n", 2, "-m", "report", *AWKWARD]
    output = output_of(*command, folder=tmp_path, env={"OMP_NUM_THREADS": "7"}, stdin="\n")
    for rank, report in enumerate(reports(tmp_path, 2)):
        assert (report["argv"], report["threads"]) == ([str(module), *AWKWARD], "7")
        assert re.search(rf"^\[\S*{rank}\]\S* ?hello from {rank}$", output, re.MULTILINE), output


def test_one_rank_gets_every_core_with_no_mpiexec_on_path(tmp_path):
    write(tmp_path / "report.py", REPORT)
    command = 'program=$(command -v distcomm); PATH=/usr/bin:/bin "$program" run -n 1 report.py'
    output_of("sh", "-c", command, folder=tmp_path, stdin="\n")
    assert reports(tmp_path, 1)[0]["threads"] == str(CORES)


@pytest.mark.parametrize(
    ("moment", "how", "code", "said"),
    [
        ("before", "1 / 0", 1, "ZeroDivisionError"),
        ("before", "sys.exit()", 1, "rank 1 exited with code 0 before starting MPI"),
        ("during", "sys.exit(5)", 5, "rank 1 exited with code 5"),
        ("during", "os._exit(0)", 1, "rank 1 exited with code 0 without finalising MPI"),
        ("during", "MPI.COMM_WORLD.Abort(7)", 7, ""),
        ("after", "sys.exit(5)", 5, ""),
    ],
)
def test_one_ranks_failure_ends_the_job_with_its_exit_code(moment, how, code, said, tmp_path):
    script = write(tmp_path / "fail.py", FAIL_ON_RANK_1)
    shm = tmp_path / "shm"
    shm.mkdir()
    others = write(shm / "mpich_shm_1234abcd_0", "another job's")
    prefix = with_own_shm(["-n", "--bind", shm]) if can_mount() else []
    assert said in output_of(*prefix, "distcomm", "run", "-n", 2, script, moment, how, timeout=30, exit_code=code)
    assert list(shm.iterdir()) == [others]


def test_ranks_that_fail_alike_finish_their_report(tmp_path):
    output = output_of("distcomm", "run", "-n", 2, write(tmp_path / "fail.py", FAIL_ALIKE), timeout=30, exit_code=3)
    assert output == "the report\n"


def test_a_program_may_leave_abruptly_once_it_has_finalised_mpi(tmp_path):
    script = write(tmp_path / "done.py", LEAVE_ABRUPTLY)
    assert output_of("distcomm", "run", "-n", 2, script, timeout=30) == "0\n1\n"


def test_a_failing_rank_that_finalises_mpi_on_its_way_out(tmp_path):
    script = write(tmp_path / "fail.py", FINALIZE_IN_FINALLY)
    output_of("distcomm", "run", "-n", 2, script, timeout=30, exit_code=3)


def test_a_program_that_executes_itself_again_keeps_its_files_to_itself(tmp_path):
    assert output_of("distcomm", "run", "-n", 1, write(tmp_path / "again.py", EXECUTE_AGAIN), folder=tmp_path) == "1\n"
    assert [file.read_text() for file in tmp_path.glob("*.txt")] == [""] * 40


def test_workers_import_the_script_again_and_nothing_outlives_the_job(tmp_path):
    (tmp_path / "tmp").mkdir()
    script = write(tmp_path / "workers.py", WORKERS)
    with Job(script, folder=tmp_path, launcher="distcomm", ranks=1, env={"TMPDIR": str(tmp_path / "tmp")}) as job:
        assert job.finish(timeout=30) == 137, job.output
    assert "fork 9\nspawn 9\nforkserver 9\n" in job.output
    assert not Path("/proc", re.search(r"stray (\d+)", job.output)[1]).exists()
    assert os.listdir(tmp_path / "tmp") == []


def test_ranks_get_torchruns_variables_in_place_of_inherited_ones(tmp_path):
    script = write(tmp_path / "place.py", PLACE)
    inherited = {"RANK": "7", "GROUP_RANK": "3", "MASTER_ADDR": "stale", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    output = output_of("distcomm", "run", "-n", 2, script, env=inherited | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=60)
    assert sorted(re.findall("place: (.*)", output)) == ["0 0 2 2 0 127.0.0.1", "1 1 2 2 0 127.0.0.1"]


def test_a_containers_cpu_limit_counts_for_threads(monkeypatch):
    monkeypatch.setattr(os, "environ", {"PMI_RANK": "0", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "2"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    monkeypatch.setattr("distcomm.limits.core_quota", lambda: 6)
    assert rank_variables(2, Layout("a", 1, []))["OMP_NUM_THREADS"] == "3"


def test_exit_handlers_finish_before_an_early_failure_ends_the_job(tmp_path):
    script = write(tmp_path / "fail.py", SAVE_AFTER_FAILURE)
    output_of("distcomm", "run", "-n", 1, script, folder=tmp_path, exit_code=1)
    assert (tmp_path / "saved").exists()


def test_a_forked_childs_early_failure_is_not_the_ranks(tmp_path):
    assert "child: 5" in output_of("distcomm", "run", "-n", 1, write(tmp_path / "fork.py", FAIL_IN_A_CHILD))


@pytest.mark.skipif(find_library().family is Family.MPICH, reason="only Open MPI's launcher gets stuck so")
@pytest.mark.parametrize(("failure", "code"), [("sys.exit(5)", 5), ("1 / 0", 1)])
def test_an_early_failure_outlasts_a_launcher_that_hangs(failure, code, tmp_path):
    script = write(tmp_path / "fail.py", FAIL_WITH_THE_LAUNCHER.format(failure=failure))
    env = {"TMPDIR": str(tmp_path)}
    output_of("distcomm", "run", "-n", 1, script, folder=tmp_path, env=env, timeout=60, exit_code=code)
    assert sorted(os.listdir(tmp_path)) == ["fail.py", "saved"]


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129), (signal.SIGKILL, -9)]
)
def test_a_signal_ends_every_rank(number, code, tmp_path):
    with Job(write(tmp_path / "stuck.py", STUCK), folder=tmp_path, launcher="distcomm") as job:
        job.wait_for("ready", count=2)
        job.process.send_signal(number)
        assert job.finish(timeout=10) == code


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-n", "0", "a.py"], "at least 1 rank"),
        (["-n", "2", "python", "a.py"], "no script 'python'"),
        (["-n", "2", "-m"], "name a script"),
        (["-n", "2", "--hostfile", "absent", "a.py"], "No such file"),
        (["-n", "3", "--hosts", "localhost:2", "a.py"], "3 ranks do not fit the hosts' 2 slots"),
    ],
)
def test_a_bad_command_line_is_explained(words, message, tmp_path):
    write(tmp_path / "a.py", "")
    output = output_of("distcomm", "run", *words, folder=tmp_path, exit_code=2)
    assert message in output
    assert "Traceback" not in output
