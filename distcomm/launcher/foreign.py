"""Launchers that know nothing of MPI, such as torchrun. MPI would take each process that they start for a whole job."""

import os
import sys
from hashlib import blake2b

from distcomm.errors import DistcommError
from distcomm.launcher.joining import Meeting, join
from distcomm.launcher.startup import launched_by, load_mpi
from distcomm.launcher.variables import place_is_taken

_HOW_TO_LAUNCH = "Start the job with `distcomm run -n N script.py`, mpirun or srun."
# These tell one job of a host from another, and from its own earlier attempts.
_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")


def is_mpis_rank() -> bool:
    """Whether this process is in an MPI job of several ranks, or will be once it starts MPI."""
    launcher, env = launched_by(), os.environ
    if not launcher or launcher.ranks == 1:
        return False
    # Under `srun torchrun`, several processes inherit the place of one rank, and would all claim it.
    return "TORCHELASTIC_RUN_ID" not in env or env.get("WORLD_SIZE") == str(launcher.ranks)


def on_several_hosts(size: int) -> DistcommError:
    return DistcommError(
        f"this job's {size} processes are on several hosts, and MPI did not start them, so they cannot be joined. In "
        f"place of torchrun or its like, run `distcomm run --torch -n {size} --hosts HOST1:N1,HOST2:N2 script.py`"
    )


def join_foreign_ranks(timeout: float) -> None:
    """If this process is one of several that another launcher started, makes them all the ranks of one MPI job."""
    if is_mpis_rank():
        return
    if meeting := _meeting_from_variables():
        join(meeting, timeout)
    elif (evidence := _other_evidence_of_peers()) and load_mpi().COMM_WORLD.Get_size() == 1:
        raise DistcommError(
            f"init: this process is one of several ({evidence}), but MPI did not start them, and nothing says how to "
            f"find the others. {_HOW_TO_LAUNCH} Or set RANK, WORLD_SIZE and MASTER_PORT in each process first. For a "
            "group of this process alone, call `dc.init(MPI.COMM_SELF)`."
        )


def _number(*names: str) -> int | None:
    return next((int(text) for name in names if (text := os.environ.get(name, "").strip()).isdecimal()), None)


def _meeting_from_variables() -> Meeting | None:
    rank, size = _number("RANK", "LOCAL_RANK"), _number("WORLD_SIZE") or 1
    if rank is None or size == 1 or place_is_taken():
        return None
    if _number("LOCAL_WORLD_SIZE") not in (None, size) or _number("GROUP_RANK", "NODE_RANK"):
        raise on_several_hosts(size)
    if "MASTER_PORT" not in os.environ:
        return None
    job = repr([os.geteuid(), *map(os.environ.get, _JOB_VARIABLES)])
    return Meeting(blake2b(job.encode(), digest_size=8).hexdigest(), rank, size)


def _other_evidence_of_peers() -> str | None:
    torchruns = [] if place_is_taken() else [("WORLD_SIZE", "RANK"), ("WORLD_SIZE", "LOCAL_RANK")]
    for size, rank in [*torchruns, ("HOROVOD_SIZE", "HOROVOD_RANK")]:
        if rank in os.environ and (_number(size) or 1) > 1:
            return f"{size} is {os.environ[size]}"
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return f"torch.distributed has {dist.get_world_size()} ranks"
    if multiprocessing := sys.modules.get("multiprocessing"):
        # torch.multiprocessing.spawn sets no variable. Its second process knows that there are several, and ends all.
        process = multiprocessing.current_process()
        target = getattr(getattr(process, "_target", None), "__module__", None)
        if target == "torch.multiprocessing.spawn" and process._args[1] > 0:
            return "torch.multiprocessing.spawn started it"
    return None
