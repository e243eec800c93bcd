"""The command line: launch a job that examines itself, or examine the job that this process is a rank of."""

import argparse
import math
import subprocess

from distcomm.cli.doctor.findings import counted, ok, problem, show
from distcomm.cli.doctor.hosts import check_shm, look_around
from distcomm.cli.doctor.installation import check_installation
from distcomm.cli.doctor.job import check_job
from distcomm.errors import DistcommError
from distcomm.launcher import add_host_arguments, launch, launched_by, load_mpi
from distcomm.launcher.startup import Launcher

_PROBLEM = 3  # not 1, so that a job that has reported a problem can be told from one that crashed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", dest="ranks", type=int, metavar="N", help="ranks to launch (default: 2)")
    add_host_arguments(parser)
    add("--timeout", type=float, default=60, metavar="SECONDS", help="how long to wait for a rank (default: 60)")
    add("--job-only", action="store_true", help=argparse.SUPPRESS)


def main(args: argparse.Namespace) -> int:
    if not 0 < args.timeout < math.inf:
        raise ValueError("--timeout must be a positive number of seconds")
    launcher = launched_by()
    if launcher and (args.hosts or args.ranks not in (None, launcher.ranks)):
        raise ValueError(f"this job already has its {launcher.ranks} rank(s): leave out -n, --hosts and --hostfile")
    healthy = _examine(args, launcher) if launcher or args.job_only else _launch(args)
    return 0 if healthy else _PROBLEM


def _launch(args: argparse.Namespace) -> bool:
    # Checked here, because a launcher may change its ranks' PATH, and because the job may never start.
    if not show(check_installation(must_launch=True)):
        return False
    ranks = 2 if args.ranks is None else args.ranks
    words = ["-m", "distcomm", "doctor", "--job-only", f"--timeout={args.timeout}"]
    limit = 2 * args.timeout  # the ranks give up first, and can say more
    try:
        code = launch(words, ranks, hosts=args.hosts, timeout=limit)
        if code in (0, _PROBLEM):
            return code == 0
        failure = f"it ended with exit code {code}"
    except subprocess.TimeoutExpired:
        failure = f"it did not finish within {limit:g} s"
    remedy = "see MPI's messages above; try `-n 1`, or a longer --timeout"
    if args.hosts:
        remedy = "each host needs `ssh HOST true` to work with no prompt, and this Python environment at the same path"
    else:
        show([check_shm(look_around(), ranks)])  # with too little, MPI crashes as it starts
    return show([problem("job", failure, remedy)])


def _examine(args: argparse.Namespace, launcher: Launcher | None) -> bool:
    try:
        mpi = load_mpi()
    except DistcommError as error:
        # With no MPI there is no rank 0 to speak for all.
        return show([problem("launcher", "MPI cannot start this job", str(error))])
    speaks = mpi.COMM_WORLD.rank == 0
    if speaks:
        if not args.job_only:
            show(check_installation(must_launch=False))
        name, ranks = launcher.name if launcher else "mpiexec", counted(mpi.COMM_WORLD.size, "rank")
        show([ok("launcher", f"{name} started {ranks}, and the library sees them")])
    return show(check_job(mpi, args.timeout), aloud=speaks)
