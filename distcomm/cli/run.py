"""`distcomm run`: start a script or a module on several ranks."""

import argparse
import os

from distcomm.launcher import add_host_arguments, launch
from distcomm.launcher.rank import TAKES_OVER_TORCH

# Frameworks look for the run's id to learn that all ranks have been started already.
_AS_UNDER_TORCHRUN = {
    TAKES_OVER_TORCH: "1",
    "TORCHELASTIC_RUN_ID": "none",
    "TORCHELASTIC_RESTART_COUNT": "0",
    "TORCHELASTIC_MAX_RESTARTS": "0",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -n N [options] (script.py | -m module) [argument ...]"
    parser.add_argument("-n", dest="ranks", metavar="N", type=int, required=True, help="number of ranks")
    add_host_arguments(parser)
    parser.add_argument("--tag-output", action="store_true", help="start each line of output with its rank")
    parser.add_argument("--torch", action="store_true", help="make PyTorch's default process group a distcomm one")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, as in python -m")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments, passed unchanged")


def main(args: argparse.Namespace) -> int:
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        raise ValueError("name a script, or a module after -m")
    if not args.is_module and not os.path.exists(program[0]):
        raise ValueError(f"no script {program[0]!r}. Write `distcomm run -n N script.py`, with no `python` before it")
    arguments = ["-m", *program] if args.is_module else program
    env = _AS_UNDER_TORCHRUN if args.torch else {}
    return launch(arguments, args.ranks, hosts=args.hosts, tag_output=args.tag_output, env=env, pass_signals=True)
