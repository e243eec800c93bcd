"""A process's exit code is kept, and one that reports a failure ends the job, under plain mpiexec too."""

import pytest
from support.commands import write
from support.jobs import Job

LIMIT = 10  # Seconds from the exit to the end of the job.

ONE_RANK_EXITS = """
import os, signal, sys, time
{first}
import distcomm as dc

sys.stdout.reconfigure(line_buffering=True, write_through=False)  # One write for a line keeps it whole.
world = dc.init()
from mpi4py import MPI

world.barrier()
if world.rank == 1:
    print("leaving")
    {leaves}
else:
    {waits}
    print("the peer finished")
"""

SLOWLY = "world.close(); time.sleep(0.7); sys.exit(6)"  # The other rank's PeerError comes first.

BUSY_DAEMONS = """
import threading, time
import numpy as np
import distcomm as dc

def tile_for_ever(tree):
    while True:
        dc.tile(tree, 2)

# A long copy runs without the GIL, and numbers are read by Python code that the compiled core calls.
for tree in [np.ones(1 << 18), [1.0] * 99] * 3:
    threading.Thread(target=tile_for_ever, args=[tree], daemon=True).start()
time.sleep(0.2)
"""

CHILDREN = """
import os, sys
from mpi4py import MPI
import distcomm as dc

class Stop(SystemExit):
    pass

world = dc.init()
for leave in sys.argv[1:]:
    if not (child := os.fork()):
        exec(leave)
        break
    print("code", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    assert world.all_reduce(1) == 1
"""

FINALIZE_WITH_WORK_PENDING = """
import os
import numpy as np
from mpi4py import MPI
from mpi4py.MPI import Finalize as end_mpi
import distcomm as dc

world = dc.init(transport="mpi")
groups, ones, works = [world.split(0), world.split(0)], np.ones(1_000_000), []

def report(*_):
    os.write(1, b"done\\n" if all(work.done() for work in works) else b"pending\\n")

# MPI_Finalize deletes the newest attribute first, so this one sees what MPI itself finds.
MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=report), True)
works += [group.all_reduce(ones, async_op=True) for group in groups for _ in range(8)]
{finalize}()
assert all((work.wait() == 2).all() for work in works)
"""


def one_rank_exits(folder, leaves, waits, first="", **options):
    script = write(folder / "script.py", ONE_RANK_EXITS.format(leaves=leaves, waits=waits, first=first))
    with Job(script, folder=folder, **options) as job:
        job.wait_for("leaving")
        return job.finish(LIMIT), job.output


@pytest.mark.parametrize(
    ("leaves", "waits", "options", "code"),
    [
        ("sys.exit(3)", "world.barrier()", {}, 3),
        ("with world: sys.exit(4)", "world.recv(1)", {"launcher": "distcomm"}, 4),
        ("raise SystemExit(5)", "MPI.COMM_WORLD.Barrier()", {"first": "from mpi4py import MPI"}, 5),
        ("exit('no data')", "world.close(); time.sleep(600)", {"ranks": 3}, 1),
        (SLOWLY, "world.barrier()", {}, 6),
        (SLOWLY, "world.barrier()", {"launcher": "distcomm"}, 6),
        ("try: sys.exit(7)\n    finally: MPI.Finalize()", "time.sleep(600)", {}, 7),
        ("sys.excepthook = print; 1 / 0", "time.sleep(600)", {}, 1),
    ],
    ids=str,
)
def test_a_failing_rank_ends_the_job_with_its_code(leaves, waits, options, code, tmp_path):
    found, output = one_rank_exits(tmp_path, leaves, waits, **options)
    assert found == code, output


@pytest.mark.parametrize(
    ("leaves", "seconds", "code"),
    [
        ("sys.exit(3)", 1, 3),
        ("sys.exit(128 + signal.SIGTERM)", 4.5, 143),
        ("try: sys.exit(3)\n    except: pass", 4.5, 0),
    ],
    ids=["a report", "a checkpoint", "an exit that is caught"],
)
def test_the_others_may_finish(leaves, seconds, code, tmp_path):
    found, output = one_rank_exits(tmp_path, leaves, f"time.sleep({seconds})")
    assert found == code and "the peer finished" in output, output


def test_a_rank_may_wait_for_anothers_exit_handler(tmp_path):
    first = "import atexit; atexit.register(lambda: world.rank and MPI.COMM_WORLD.send('bye', 0))"
    code, output = one_rank_exits(tmp_path, "world.close()", "world.close(); print(MPI.COMM_WORLD.recv())", first)
    # The launcher keeps the order of one rank's lines, but not the order between ranks.
    assert (code, sorted(output.splitlines())) == (0, ["bye", "leaving", "the peer finished"])


@pytest.mark.parametrize(("finalize", "launcher"), [("MPI.Finalize", "distcomm"), ("end_mpi", "mpiexec")])
def test_the_program_may_finalize_mpi_while_threads_use_it(finalize, launcher, tmp_path):
    script = write(tmp_path / "script.py", FINALIZE_WITH_WORK_PENDING.format(finalize=finalize))
    with Job(script, folder=tmp_path, launcher=launcher) as job:
        assert (job.finish(), job.output) == (0, "done\n" * 2)


def test_daemon_threads_may_be_inside_kernels_at_exit(tmp_path):
    with Job(write(tmp_path / "script.py", BUSY_DAEMONS), folder=tmp_path, launcher="python") as job:
        assert (job.finish(), job.output) == (0, "")


def test_a_forked_child_keeps_its_exit_code(tmp_path):
    ways = {
        "raise SystemExit(7)": 7,
        "raise Stop(6)": 6,
        "exit(5)": 5,
        "sys.exit(256 + 4)": 4,
        "sys.exit('text')": 1,
        "sys.exit()": 0,
        "pass": 0,
        "try: sys.exit(3)\nexcept SystemExit as request: assert request.code == 3": 0,
    }
    with Job(write(tmp_path / "script.py", CHILDREN), *ways, folder=tmp_path, launcher="python") as job:
        assert job.finish() == 0, job.output
    assert [int(line[5:]) for line in job.output.splitlines() if line.startswith("code ")] == list(ways.values())
