"""A call is all or nothing, wherever a signal handler runs in it."""

import re
from pathlib import Path

import pytest
from support.commands import write
from support.jobs import Job

NESTED = """
import os, signal, sys, threading, time
import numpy as np
import distcomm as dc

world, x = dc.init(timeout=20), np.ones(4)
other = 1 - world.rank
call, nested = {
    "collective": (lambda: world.all_reduce(x), world.barrier),
    "async": (lambda: world.all_reduce(x), lambda: world.barrier(async_op=True).wait()),
    "message": (lambda: 2 * world.sendrecv(x, other, other), lambda: world.recv(other)),
    "close": (lambda: world.all_reduce(x), world.close),
}[sys.argv[1]]

def handler(*_):
    try:
        nested()
    except dc.DistcommError as error:
        print("refused:", error)

signal.signal(signal.SIGUSR1, handler)
call()
if world.rank == 0:
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGUSR1]).start()
else:
    time.sleep(0.6)
try:
    print("result:", call().tolist())
except dc.PeerError as error:
    print("error:", error)
"""

WHILE_A_THREAD_STARTS = """
import itertools, signal, sys, threading, time
import distcomm as dc

def handler(*_):
    raise TimeoutError("a signal")

def signal_at(point):
    points = itertools.count()

    def profile(frame, event, _):
        here = frame.f_code.co_filename == threading.__file__ and event in ("call", "c_return")
        if here and next(points) == point:
            time.sleep(0.01)  # The new thread gets ahead.
            signal.raise_signal(signal.SIGUSR1)

    sys.setprofile(profile)

signal.signal(signal.SIGUSR1, handler)
for point in itertools.count():
    with dc.init() as world:
        signal_at(point)
        try:
            world.sendrecv(1, 0, 0, async_op=True).wait()
        except TimeoutError:
            assert world.sendrecv(2, 0, 0, async_op=True).wait() == 2
        else:
            assert sys.getprofile(), "the exception was dropped"  # Python removes a profiler that has raised.
            break
print(point, "points")
"""


@pytest.mark.parametrize("transport", ["shm", "mpi"], ids="over {}".format)
def test_an_exception_reaches_the_caller_and_leaves_the_group_in_step_or_lost(tmp_path, transport):
    script = Path(__file__).with_name("interrupted_calls.py")
    env = {"DISTCOMM_TRANSPORT": transport, "PYTHONPATH": str(script.parents[1])}
    with Job(script, 1, folder=tmp_path, env=env) as job:
        assert job.finish(120) == 0, job.output
    counts = [list(map(int, found)) for found in re.findall(r"(\d+) in step, (\d+) lost", job.output)]
    assert len(counts) == 2 and all(in_step and lost for in_step, lost in counts), job.output


def test_an_exception_reaches_the_caller_from_every_point_of_a_threads_start(tmp_path):
    with Job(write(tmp_path / "script.py", WHILE_A_THREAD_STARTS), folder=tmp_path, launcher="python") as job:
        assert job.finish() == 0, job.output
    assert int(re.search(r"(\d+) points", job.output)[1]) > 10


@pytest.mark.parametrize("nested", ["collective", "async", "message", "close"])
def test_a_call_from_a_handler_inside_another_call(tmp_path, nested):
    (tmp_path / "nested.py").write_text(NESTED)
    with Job(tmp_path / "nested.py", nested, folder=tmp_path) as job:
        assert job.finish(30) == 0, job.output
    results = job.output.count("[2.0, 2.0, 2.0, 2.0]")  # The ranks' prints may interleave between arguments.
    if nested == "close":
        assert results + job.output.count("error:") == 2, job.output
    else:
        assert results == 2 and "as in a signal handler" in job.output, job.output
