"""Signalling a job as a scheduler does, and programs that listen for it."""

import contextlib
import os
from pathlib import Path

# Its arguments name the signals to handle.
LISTEN = """
import os, signal, sys, time
from mpi4py import MPI
from distcomm.launcher import asked_to_stop

def hear(number, frame):
    os.write(1, f"heard {signal.Signals(number).name} {asked_to_stop()}\\n".encode())

for name in sys.argv[1:]:
    signal.signal(signal.Signals[name], lambda number, frame: time.sleep(0.05) or hear(number, frame))
print("ready", asked_to_stop())
time.sleep(600)
"""

# The last rank takes longer to save than a failure leaves it. The argument is the other ranks' handler.
SAVE = """
import os, signal, sys, time
from mpi4py import MPI

def save(*_):
    time.sleep(4)
    print("saved")
    MPI.Finalize()  # This never returns if a rank has died.
    sys.exit()

if MPI.COMM_WORLD.rank == MPI.COMM_WORLD.size - 1:
    signal.signal(signal.SIGTERM, save)
elif sys.argv[1] != "unhandled":
    signal.signal(signal.SIGTERM, lambda *_: exec(sys.argv[1]))
print("ready")
time.sleep(600)
"""


def job_processes(pid):
    """A process and its descendants."""
    children = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            children.setdefault(int(stat.read_text().rpartition(")")[2].split()[1]), []).append(int(stat.parent.name))
    found = [pid]
    for member in found:
        found += children.get(member, [])
    return found


def signal_all(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
