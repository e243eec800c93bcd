"""`distcomm.testing.run`."""

import functools
import os
import time
from pathlib import Path

import numpy as np
import pytest
from support.commands import output_of, write

import distcomm as dc
from distcomm.testing import run


class ModelError(Exception):
    pass


def scaled_sum(world, scale):
    return world.rank, world.all_reduce(np.arange(3) * scale).tolist()


def test_results_come_in_rank_order():
    assert run(functools.partial(scaled_sum, scale=2), ranks=3) == [(rank, [0, 6, 12]) for rank in range(3)]


def test_a_lambda_and_a_function_of_a_script(tmp_path):
    script = """
import sys, distcomm.testing
offset = 10
def shifted(rank): return rank + offset
print(distcomm.testing.run(lambda world: shifted(world.rank)), {"pytest", "mpi4py.MPI"} & set(sys.modules))
"""
    assert "[10, 11] set()" in output_of("python", write(tmp_path / "script.py", script))


def test_the_cause_is_raised_and_not_the_peer_errors_before_it():
    def fail_late(world):
        if world.rank == 1:
            world.close()
            time.sleep(0.3)
            raise ModelError("diverged")
        world.barrier()

    with pytest.raises(ModelError, match="diverged") as caught:
        run(fail_late)
    assert "On rank 1" in caught.value.__notes__[0]
    assert "in fail_late" in caught.value.__notes__[0]


def test_an_error_that_cannot_be_raised_here_ends_a_busy_peer():
    with pytest.raises(dc.DistcommError, match="rank 0 raised SystemExit: 3"):
        run(lambda world: time.sleep(600) if world.rank else exit(3), timeout=600)


def test_a_rank_that_dies():
    with pytest.raises(dc.DistcommError, match=r"exit code \d+, with no result from ranks \[0\]"):
        run(lambda world: os._exit(3), ranks=1)


def test_a_timeout_ends_the_job(tmp_path):
    def stall(world):
        (tmp_path / str(os.getpid())).touch()
        time.sleep(600)

    with pytest.raises(TimeoutError, match=r"after 10 s, with no result from ranks \[0, 1\]"):
        run(stall, timeout=10)
    assert not [file for file in tmp_path.iterdir() if Path("/proc", file.name, "cwd").exists()]
