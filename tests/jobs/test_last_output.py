"""What a failing rank printed last reaches the user, however slowly the launcher reads."""

import socket
import subprocess
import sys

import pytest
from support.commands import run_command, write

# The launcher's process on this host is stopped for a second, as on a busy machine, while rank 1 prints and fails.
FAIL_UNHEARD = """
import fcntl, os, signal, subprocess, sys

def stat(pid):
    return open(f"/proc/{pid}/stat").read().rpartition(") ")[2].split()

def fail_if(moment):
    if sys.argv[1] == moment and "1" in (os.environ.get("PMI_RANK"), os.environ.get("OMPI_COMM_WORLD_RANK")):
        daemon = stat(stat(os.getppid())[1])[1]  # above the keeper and the stand-in
        subprocess.Popen(["sh", "-c", f"trap '' TERM; sleep 0.9; kill -CONT {daemon}"])
        os.kill(int(daemon), signal.SIGSTOP)
        while stat(daemon)[0] != "T":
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

LONG_REPORT = """
import os, sys

if os.environ["RANK"] == "0":
    print(*["." * 99] * 20_000, sep="\\n")
sys.exit(3)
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


def test_a_pager_gets_all_of_a_failed_jobs_report(tmp_path):
    write(tmp_path / "report.py", LONG_REPORT)
    done = run_command("sh", "-c", "distcomm run -n 2 report.py | (sleep 5; wc -l)", folder=tmp_path, timeout=60)
    assert "20000" in done.stdout.split(), done.stdout


def test_a_reader_that_never_reads_does_not_hold_the_rank():
    with subprocess.Popen([sys.executable, "-c", NEVER_READ], stdout=subprocess.PIPE) as rank:
        try:
            assert rank.wait(30) == 0
        finally:
            rank.kill()
        assert rank.stdout.read() == b"unread\n"


def test_a_warning_is_one_write_so_that_no_other_rank_can_cut_in():
    script = "import distcomm, threading; threading.stack_size(1 << 46); distcomm.Pipeline().tile(2)(1, async_op=True)"
    reader, writer = socket.socketpair(type=socket.SOCK_DGRAM)  # It keeps the writes apart.
    with reader, writer:
        subprocess.run([sys.executable, "-u", "-Werror::RuntimeWarning", "-c", script], stderr=writer, timeout=60)
        first = reader.recv(4096, socket.MSG_DONTWAIT)
    assert first == b"distcomm: a background thread cannot be started, so this async call is made at once\n"
