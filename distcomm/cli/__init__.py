"""The `distcomm` command."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from types import FrameType

from distcomm.errors import DistcommError, print_error

__all__ = ["main"]

# Each module has add_arguments(parser) and main(args) -> exit code.
_COMMANDS = {
    "run": ("distcomm.cli.run", "run a Python program on several ranks"),
    "bench": ("distcomm.bench", "time distcomm beside other libraries"),
    "doctor": ("distcomm.cli.doctor", "check MPI, hosts, GPUs and transports"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="distcomm", description="Fused collectives over MPI.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"distcomm {version('distcomm')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:  # starting a job should not pay for the benchmarks' imports
            import_module(module).add_arguments(command)
    args = parser.parse_args(words)

    signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        return int(import_module(_COMMANDS[args.command][0]).main(args))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (DistcommError, OSError, ValueError) as error:
        print_error(f"distcomm {args.command}: {error}")
        return 2


def _exit_on_signal(number: int, frame: FrameType | None) -> None:
    """Unwind, so that a job that this process launched is ended and waited for."""
    raise SystemExit(128 + number)
