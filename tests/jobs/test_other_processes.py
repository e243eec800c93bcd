"""Processes that are not MPI's ranks: a rank's workers, and those of another launcher."""

import importlib.util

import pytest
from support.commands import output_of, run_command, write
from support.jobs import Job

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")

WORKERS = """
import multiprocessing, sys
import numpy as np
import distcomm as dc

if __name__ == "__main__":
    early = multiprocessing.get_context("spawn").Pool(1)
world = dc.init(timeout=60)
pipeline = dc.Pipeline(world).all_reduce()


def look_around(_):
    refusals = 0
    for call in (world.broadcast_object, world.all_reduce, world.recv, pipeline, world.split):
        try:
            call(0)
        except dc.DistcommError as error:
            refusals += "only the rank itself" in str(error)
    with dc.init() as again:
        place = again.rank, again.size, again.local_rank, again.local_size, again.ranks
    return place, world.shard(np.arange(2)).tolist(), refusals, "mpi4py.MPI" in sys.modules


if __name__ == "__main__":
    for method in "fork", "spawn", "forkserver":
        with multiprocessing.get_context(method).Pool(1) as pool:
            found = pool.map(look_around, [None])
        assert found == [((world.rank, 2, world.rank, 2, [0, 1]), [world.rank], 5, method == "fork")], found
        assert world.all_reduce(1) == 2
    with early:
        assert early.apply_async(look_around, [None]).get(60) == found[0]
    print("finished")
"""

LOADER = """
import distcomm as dc
from torch.utils.data import DataLoader

world = dc.init(timeout=60)
if __name__ == "__main__":
    for method in "fork", "spawn", "forkserver":
        loader = DataLoader(range(world.rank, 8, world.size), 2, num_workers=1, multiprocessing_context=method)
        assert world.all_reduce(sum(int(batch.sum()) for batch in loader)) == 28
    print("finished")
"""

SPAWNED_BY_TORCH = """
import torch.multiprocessing
import distcomm as dc

def train(rank):
    dc.init()

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
"""

FORK_WHILE_BUSY = """
import os, signal, threading
import numpy as np
import distcomm as dc
from distcomm.runtime.work import local_worker

released = threading.Event()
local_worker.submit(released.wait)
work = dc.Pipeline().tile_grad((3,), 2)(np.ones(6), async_op=True)
if not (child := os.fork()):
    signal.alarm(20)
    print(dc.tile_grad(np.ones(4), (2,), 2), dc.Pipeline().tile(2)(np.ones(1), async_op=True).wait())
    work.wait()
os.waitpid(child, 0)
released.set()
print(work.wait())
"""

PRINT_SIZE = "import distcomm; print('size', distcomm.init().size)"
TORCHRUN = {"TORCHELASTIC_RUN_ID": "job", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "4"}


@pytest.mark.parametrize(
    ("script", "launcher"),
    [(WORKERS, "mpiexec"), (WORKERS, "distcomm"), pytest.param(LOADER, "distcomm", marks=needs_torch)],
    ids=["pool under mpiexec", "pool", "data loader"],
)
def test_init_at_module_level(script, launcher, tmp_path):
    with Job(write(tmp_path / "script.py", script), folder=tmp_path, launcher=launcher) as job:
        assert job.finish(timeout=120) == 0 and job.output.count("finished") == 2, job.output


def test_a_fork_while_other_threads_are_in_a_call(tmp_path):
    output = output_of("python", "-u", write(tmp_path / "script.py", FORK_WHILE_BUSY))
    assert "[2. 2.] [1. 1.]" in output and "only its parent can wait" in output and "[2. 2. 2.]" in output


@pytest.mark.parametrize(
    "env",
    [TORCHRUN, {"LOCAL_RANK": "1", "WORLD_SIZE": "2"}, {"HOROVOD_RANK": "0", "HOROVOD_SIZE": "2"}],
    ids=["RANK", "LOCAL_RANK", "horovodrun"],
)
def test_processes_that_cannot_find_each_other_are_refused(env):
    output = output_of("python", "-c", PRINT_SIZE, env=env, exit_code=1)
    assert "DistcommError: init: this process is one of several" in output and "distcomm run -n N" in output


@needs_torch
def test_torchs_spawned_processes_are_refused(tmp_path):
    done = run_command("python", write(tmp_path / "script.py", SPAWNED_BY_TORCH))
    assert done.returncode == 1 and "torch.multiprocessing.spawn started it" in done.stdout, done.stdout


def test_groups_of_one_that_are_meant():
    assert "size 1" in output_of("python", "-c", PRINT_SIZE, env=TORCHRUN | {"WORLD_SIZE": "1"})
    alone = "import distcomm; from mpi4py import MPI; print('size', distcomm.init(MPI.COMM_SELF).size)"
    assert "size 1" in output_of("python", "-c", alone, env=TORCHRUN)


def test_variables_that_mpis_ranks_inherit_do_not_count(tmp_path):
    with Job(write(tmp_path / "size.py", PRINT_SIZE), folder=tmp_path, env={"RANK": "0", "WORLD_SIZE": "8"}) as job:
        assert job.finish() == 0 and job.output.count("2") == 2, job.output


STARTS_A_HELPER = """
import os, subprocess, sys
import distcomm as dc
{more}

world = dc.init()
env = {{name: value for name, value in os.environ.items() if not name.startswith(("PMI", "OMPI", "PRTE", "MPI"))}}
assert env["WORLD_SIZE"] == "2"
assert subprocess.check_output([sys.executable, "-c", sys.argv[1]], env=env, timeout=50) == b"size 1\\n"
"""


@pytest.mark.parametrize(
    ("launcher", "more"), [("distcomm", ""), pytest.param("mpiexec", "import distcomm.torch", marks=needs_torch)]
)
def test_a_ranks_helper_does_not_take_the_variables_that_it_inherits_for_its_own(launcher, more, tmp_path):
    script = write(tmp_path / "script.py", STARTS_A_HELPER.format(more=more))
    with Job(script, PRINT_SIZE, folder=tmp_path, launcher=launcher) as job:
        assert job.finish() == 0, job.output
