"""What a failing rank printed last reaches the user, however slowly the launcher reads."""

import subprocess
import sys

import pytest
from support.commands import run_command, write

# The launcher's process on this host is stopped for a second, as on a busy machine, while rank 1 prints and fails.
FAIL_UNHEARD = """
import fcntl, os, signal, subprocess, sys

def fail_if(moment):
    if sys.argv[1] == moment and "1" in (os.environ.get("PMI_RANK"), os.environ.get("OMPI_COMM_WORLD_RANK")):
        subprocess.Popen(["sh", "-c", f"sleep 1; kill -CONT {os.getppid()}"])
        os.kill(os.getppid(), signal.SIGSTOP)
        while open(f"/proc/{os.getppid()}/stat").read().rpartition(") ")[2][0] != "T":
            pass
        fcntl.fcntl(2, fcntl.F_SETPIPE_SZ, 1 << 20)
        print("." * 900_000, file=sys.stderr)  # more than the launcher takes in a few reads
        print("last words")
        exec(sys.argv[2])

fail_if("start")
from mpi4py import MPI
fail_if("mpi")
import distcomm
world = distcomm.init()
fail_if("init")
world.barrier()
"""

NEVER_READ = """
from distcomm.launcher import let_output_leave

print("unread")
let_output_leave()
"""


@pytest.mark.parametrize(
    ("moment", "failure", "message"),
    [
        ("start", "sys.exit('no data')", "no data"),
        *((moment, "1 / 0", "ZeroDivisionError") for moment in ("start", "mpi", "init")),
    ],
)
def test_the_job_ends_only_once_the_launcher_has_read(moment, failure, message, tmp_path):
    done = run_command("distcomm", "run", "-n", 2, write(tmp_path / "fail.py", FAIL_UNHEARD), moment, failure)
    output = done.stdout.replace("..", "")
    assert done.returncode == 1, output
    assert message in output
    assert "last words" in output


def test_a_reader_that_never_reads_does_not_hold_the_rank():
    with subprocess.Popen([sys.executable, "-c", NEVER_READ], stdout=subprocess.PIPE) as rank:
        try:
            assert rank.wait(30) == 0
        finally:
            rank.kill()
        assert rank.stdout.read() == b"unread\n"
