"""The command line. Heavy imports wait until they are needed, so that `--help` and launching stay quick."""

from __future__ import annotations

import argparse
import gc
import importlib.util
import json
import os
import re
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from distcomm.launcher import add_host_arguments, launch, launched_by

if TYPE_CHECKING:
    from distcomm.bench.entry import Entry

STANDARD_OUTPUT = "-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="the suites to run (default: all; see --list)")
    add("-k", dest="pattern", metavar="REGEX", help="run only the cases whose SUITE/NAME contains a match")
    add("-n", dest="ranks", type=int, metavar="N", help="ranks to launch (default: 2)")
    add_host_arguments(parser)
    add("--device", choices=("cpu", "cuda"), default="cpu", help="where the tensors live (default: cpu)")
    add("--quick", action="store_true", help="fewer samples and, without SUITE or -k, only the headline cases")
    add("--no-torch", action="store_true", help="leave out PyTorch, gloo and DeepSpeed")
    add("--list", action="store_true", help="print the chosen cases' names and run nothing")
    add("--json", nargs="?", const=STANDARD_OUTPUT, metavar="FILE", help="write every time to FILE, or print it")
    add("--plot", metavar="FILE", help="draw the sweep and the speed-ups into a .png, .svg or .pdf file")


def main(args: argparse.Namespace) -> int:
    """0, or 1 if any contender failed or gave a wrong result."""
    suites = _choose(args)
    if args.list:
        print("\n".join(f"{suite}/{entry.name}" for suite, entries in suites.items() for entry in entries))
        return 0
    if args.device == "cuda" and not importlib.util.find_spec("cupy"):
        raise ValueError("--device cuda needs CuPy: install distcomm's cuda12 or cuda13 extra")
    if not (launcher := launched_by()):
        _check_destinations(args)
        return _launch(args)
    if args.hosts or args.ranks not in (None, launcher.ranks):
        raise ValueError(f"this job already has its {launcher.ranks} rank(s): leave out -n, --hosts and --hostfile")
    return _run(args, suites)


def _choose(args: argparse.Namespace) -> dict[str, list[Entry]]:
    from distcomm.bench.suites import SUITES

    known = SUITES[args.device]
    if unknown := [name for name in args.suites if name not in known]:
        raise ValueError(f"{unknown[0]!r} is no suite; those of --device {args.device} are {', '.join(known)}")
    try:
        pattern = re.compile(args.pattern or "")
    except re.error as error:
        raise ValueError(f"-k {args.pattern!r} is not a regular expression: {error}") from None
    headlines_only = args.quick and not args.suites and args.pattern is None
    chosen = {
        suite: [e for e in entries() if pattern.search(f"{suite}/{e.name}") and (e.headline or not headlines_only)]
        for suite, entries in known.items()
        if suite in args.suites or not args.suites
    }
    if not any(chosen.values()):
        raise ValueError(f"-k {args.pattern!r} matches no case; --list shows their names")
    return {suite: entries for suite, entries in chosen.items() if entries}


def _check_destinations(args: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after minutes of measuring."""
    if args.plot is not None:
        if not importlib.util.find_spec("matplotlib"):
            raise ValueError("--plot needs matplotlib: install distcomm's plot extra")
        if Path(args.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--plot {args.plot!r} must end in .png, .svg or .pdf")
    for name in {args.json, args.plot} - {None, STANDARD_OUTPUT}:
        path = Path(name)
        if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ValueError(f"cannot write {name!r}: it must be a writable file in a folder that exists")


def _launch(args: argparse.Namespace) -> int:
    values = {"-k": args.pattern, "--device": args.device, "--json": args.json, "--plot": args.plot}
    words = [f"{flag}={value}" for flag, value in values.items() if value is not None]
    words += ["--quick"] * args.quick + ["--no-torch"] * args.no_torch
    env = {"OMP_NUM_THREADS": "1"}
    # Wherever the output ends up, MPICH's ranks write to pipes and Open MPI's to terminals, so rich must be told.
    terminal = sys.stdout.isatty() and sys.stderr.isatty()
    env |= {"TTY_COMPATIBLE": str(int(terminal)), "COLUMNS": str(shutil.get_terminal_size().columns)}
    ranks = 2 if args.ranks is None else args.ranks
    return launch(["-m", "distcomm", "bench", *args.suites, *words], ranks, hosts=args.hosts, env=env)


def _run(args: argparse.Namespace, suites: dict[str, list[Entry]]) -> int:
    from distcomm.bench.job import Job
    from distcomm.bench.report import Report
    from distcomm.bench.runner import run
    from distcomm.bench.timer import FULL, QUICK

    job = Job(cuda=args.device == "cuda", with_torch=not args.no_torch)
    if job.rank == 0:
        _check_destinations(args)
    machine = job.describe()
    job.world.barrier()  # the others learn here that rank 0 has given up
    gc.freeze()  # collections between cases need not walk the imported modules
    with Report(sum(map(len, suites.values())), speaks=job.rank == 0, tables=args.json != STANDARD_OUTPUT) as report:
        report.show_machine(machine)
        results = run(job, suites, QUICK if args.quick else FULL, report)
        report.show_notes(job.notes)
    job.close()
    if job.rank != 0:
        return 0
    if args.json is not None:
        document = {"machine": machine, "notes": job.notes, "cases": [asdict(row) for row in results]}
        if args.json == STANDARD_OUTPUT:
            print(json.dumps(document, indent=1))
        else:
            Path(args.json).write_text(json.dumps(document, indent=1) + "\n")
    if args.plot is not None:
        from distcomm.bench.plot import draw

        draw(results, machine, Path(args.plot))
    return int(any(row.problems for row in results))
