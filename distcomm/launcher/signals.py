"""The signals that `distcomm run` passes on, by what a scheduler means with them."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator

TERMINATING = frozenset({signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGABRT})
WARNING = frozenset(
    {signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGALRM, signal.SIGVTALRM, signal.SIGURG, signal.SIGPWR}
).union(range(signal.SIGRTMIN, signal.SIGRTMAX + 1))
STOPPING = TERMINATING | WARNING
JOB_CONTROL = frozenset({signal.SIGTSTP, signal.SIGCONT})
PASSED_ON = STOPPING | JOB_CONTROL


@contextlib.contextmanager
def catching(handler: Callable[[int], None]) -> Iterator[None]:
    """Catch the signals that are passed on. One that is ignored, as SIGHUP is under nohup, stays so."""
    before = {
        number: signal.signal(number, lambda number, _: handler(number))
        for number in PASSED_ON
        if signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def deafen() -> None:
    """A scheduler may signal every process of a job, and MPI's own would then die, or kill ranks that are saving."""
    signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)


def run_deaf(*command: str) -> None:
    """Starts Open MPI's daemon on another host, where it inherits nothing from mpiexec."""
    deafen()
    os.execvp(command[0], command)


def suspend() -> None:
    """Do what SIGTSTP does to a process that does not catch it, so that Ctrl-Z gives the shell back."""
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)
