"""`distcomm run`."""

import json
import os
import re
import signal

import pytest
from support.commands import output_of, run_command, write
from support.jobs import Job

from distcomm.launcher.library import Family, find_library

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
        sys.exit(5) if sys.argv[2] == "exit" else 1 / 0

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
    os.kill(os.getppid(), signal.SIGSTOP)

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
    ("moment", "how", "code"),
    [("before", "exit", 5), ("before", "raise", 1), ("during", "raise", 1), ("after", "exit", 5)],
)
def test_one_ranks_failure_ends_the_job_with_its_exit_code(moment, how, code, tmp_path):
    script = write(tmp_path / "fail.py", FAIL_ON_RANK_1)
    done = run_command("distcomm", "run", "-n", 2, script, moment, how)
    assert done.returncode == code, done.stdout
    assert ("ZeroDivisionError" in done.stdout) == (how == "raise")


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


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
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
