"""One rank of `distcomm.testing.run`."""

import pickle
import sys
import time
import traceback
from pathlib import Path

import cloudpickle

import distcomm
from distcomm.group.lifetime import abort
from distcomm.launcher import load_mpi
from distcomm.testing.spawn import TASK_FILE, Outcome

_GRACE_SECONDS = 2  # how long the other ranks get to report after one has failed


def main(folder: Path) -> None:
    sys.path[:], pickled_fn = pickle.loads((folder / TASK_FILE).read_bytes())
    comm = load_mpi().COMM_WORLD
    world = None
    try:
        world = distcomm.init()
        result = pickle.loads(pickled_fn)(world)
        _save(Outcome(time.monotonic(), result=result), folder / str(comm.rank))
        failed = False
    except BaseException as error:
        _save(Outcome(time.monotonic(), error=_portable(error, comm.rank)), folder / str(comm.rank))
        failed = True
    if world is not None:
        world.close()

    deadline = time.monotonic() + _GRACE_SECONDS
    while failed and not all((folder / str(rank)).exists() for rank in range(comm.size)):
        if time.monotonic() > deadline:
            abort(1)
        time.sleep(0.01)


def _save(outcome: Outcome, file: Path) -> None:
    """All or nothing, since the job may be ended at any moment."""
    partial = file.with_suffix(".partial")
    partial.write_bytes(cloudpickle.dumps(outcome))
    partial.rename(file)


def _portable(error: BaseException, rank: int) -> Exception:
    """A copy of the error with its traceback as a note, or a stand-in if the caller could not safely raise one."""
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = None
    stand_in = distcomm.DistcommError(f"run: rank {rank} raised {type(error).__name__}: {error}")
    portable = copy if isinstance(copy, Exception) else stand_in
    portable.add_note(f"\nOn rank {rank}:\n{''.join(traceback.format_exception(error)).rstrip()}")
    return portable


if __name__ == "__main__":
    main(Path(sys.argv[1]))
