"""Getting a job started: loading MPI under the right launcher, and running that launcher."""

from distcomm.launcher.hosts import add_host_arguments
from distcomm.launcher.job import launch
from distcomm.launcher.output import let_output_leave
from distcomm.launcher.rank import asked_to_stop, waiting_at_exit
from distcomm.launcher.startup import launched_by, load_mpi

__all__ = [
    "add_host_arguments",
    "asked_to_stop",
    "launch",
    "launched_by",
    "let_output_leave",
    "load_mpi",
    "waiting_at_exit",
]
