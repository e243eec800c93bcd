"""`distcomm run` under a scheduler's signals. tests/cluster/test_signals_across_hosts.py has several hosts."""

import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.commands import write
from support.jobs import Job
from support.scheduler import LISTEN, SAVE, job_processes, signal_all

from distcomm.launcher import asked_to_stop, launch

SENT = ["SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM", "SIGURG", "SIGCONT", "SIGHUP", "SIGQUIT", "SIGTERM"]

IGNORE_AND_SLEEP = """
import os, signal, sys, time

signal.signal(signal.SIGTERM, signal.SIG_IGN)
open(sys.argv[1], "w").write(str(os.getpid()))
time.sleep(600)
"""


SAVE_IN_A_GROUP = """
import signal, sys, time
import distcomm as dc

if dc.init().rank == 0:
    signal.signal(signal.SIGTERM, lambda *_: print("saved") or sys.exit())
print("ready")
time.sleep(600)
"""


def started(script, *arguments, folder):
    return Job(write(folder / "script.py", script), *arguments, folder=folder, launcher="distcomm")


@pytest.mark.parametrize("to_all", [False, True], ids=["to the launcher", "to every process"])
def test_each_signal_arrives_once_and_a_second_sigterm_kills(to_all, tmp_path):
    with started(LISTEN, *SENT, folder=tmp_path) as job:
        job.wait_for("ready False", count=2)
        for name in SENT:
            signal_all(job_processes(job.process.pid) if to_all else [job.process.pid], signal.Signals[name])
        job.wait_for("heard", count=2 * len(SENT), timeout=10)
        time.sleep(1)
        assert [job.output.count(f"heard {name} True") for name in SENT] == [2] * len(SENT), job.output
        job.process.terminate()
        assert job.finish(timeout=10) == 143


@pytest.mark.parametrize(("other", "code"), [("unhandled", 143), ("sys.exit(9)", 9)])
def test_a_rank_saves_for_as_long_as_it_needs_after_the_other_has_gone(other, code, tmp_path):
    with started(SAVE, other, folder=tmp_path) as job:
        job.wait_for("ready", count=2)
        job.process.terminate()
        assert job.finish(timeout=20) == code, job.output
    assert "saved" in job.output


def test_a_rank_that_has_saved_does_not_wait_in_its_group_for_a_dead_one(tmp_path):
    with started(SAVE_IN_A_GROUP, folder=tmp_path) as job:
        job.wait_for("ready", count=2)
        job.process.terminate()
        assert job.finish(timeout=15) == 143, job.output
    assert "saved" in job.output


def test_a_timeout_ends_a_job_launched_off_the_main_thread(tmp_path):
    arguments = [str(write(tmp_path / "sleep.py", IGNORE_AND_SLEEP)), str(tmp_path / "pid")]
    with ThreadPoolExecutor() as pool, pytest.raises(subprocess.TimeoutExpired):
        pool.submit(launch, arguments, 1, timeout=2).result(30)
    assert not Path("/proc", (tmp_path / "pid").read_text()).exists()


def test_no_process_is_asked_to_stop_outside_distcomm_run():
    assert not asked_to_stop()
