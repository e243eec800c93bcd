"""A rank of `distcomm run`: run the user's program as `python` would, and tell the rank's keeper how far it has got.

It is run by path and imports nothing of distcomm, so that the program decides what is loaded, and in which order.
"""

import atexit
import builtins
import contextlib
import functools
import importlib
import os
import pkgutil
import runpy
import select
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from types import ModuleType
from typing import Any

KEEPER = "_DISTCOMM_KEEPER"  # holds the rank's process id, and the descriptor and inode of its socket to the keeper
TAKES_OVER_TORCH = "_DISTCOMM_TORCH"  # `distcomm run --torch` sets it.

# MPI removes these files in MPI_Finalize, which an aborted job never reaches.
_MPI_FILES = tuple(f"/dev/shm/{name}" for name in ("mpich_", "sm_segment.", "vader_segment.", "Intel_MPI_", "ucx_shm_"))


def _keeper() -> int | None:
    """None under another launcher, and in a rank's children, which inherit the variable."""
    with contextlib.suppress(KeyError, OSError):
        pid, fd, inode = map(int, os.environ[KEEPER].split(":"))
        # After an exec, or if the program has closed the socket, the descriptor may be one of the program's files.
        if pid == os.getpid() and stat.S_ISSOCK((found := os.fstat(fd)).st_mode) and found.st_ino == inode:
            return fd
    return None


def asked_to_stop() -> bool:
    """Whether `distcomm run` has passed a terminating or a warning signal on to this rank."""
    if (fd := _keeper()) is None:
        return False
    poll = select.poll()
    poll.register(fd, select.POLLIN)  # The keeper sends nothing else, and its message is never read.
    return any(events & select.POLLIN for _, events in poll.poll(0))


def code_of(status: object) -> int:
    """The exit code that `sys.exit(status)` gives."""
    return status % 256 if isinstance(status, int) else int(status is not None)


def mpi_files(pid: int) -> set[str]:
    """MPI's shared memory files that a process has mapped, which proves that they belong to its job."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", errors="replace") as maps:
        return {path for line in maps if (path := line.split()[-1]).startswith(_MPI_FILES)}
    return set()


def _tell(event: str, *details: object) -> None:
    if (fd := _keeper()) is not None:
        with contextlib.suppress(OSError):  # The program may have closed the descriptor.
            os.write(fd, " ".join(map(str, (event, *details))).encode())


@contextlib.contextmanager
def waiting_at_exit() -> Iterator[None]:
    """Marks a wait for all ranks to end. If one has died, `distcomm run` then knows that this one has saved all."""
    _tell("wait")
    try:
        yield
    finally:
        _tell("resume")


def _telling(function: Callable[..., Any], event: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def tell_and_call(*arguments: Any, **keywords: Any) -> Any:
        if isinstance(request := sys.exception(), SystemExit):  # The call is in a `finally`, and may never return.
            _tell("exit", code_of(request.code))
        _tell(event)  # first, since the call waits for all the other ranks
        result = function(*arguments, **keywords)
        for path in mpi_files(os.getpid()):
            _tell("file", path)
        return result

    return tell_and_call


_Load = Callable[[ModuleType], None]


class ImportHook:
    """When the program imports the module `name`, calls `around(load, module)` in the place of `load(module)`."""

    def __init__(self, name: str, around: Callable[[_Load, ModuleType], None]) -> None:
        self._name, self._around = name, around
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(self._around, spec.loader.exec_module)  # type: ignore[method-assign]
        return spec


def _watch_mpi(load: _Load, mpi: ModuleType) -> None:
    """Notices when the program starts MPI, and when it finalises it."""
    setting = os.environ.get("MPI4PY_RC_INITIALIZE", sys.modules["mpi4py"].rc.initialize)
    import_starts_mpi = str(setting).lower() not in ("0", "n", "no", "off", "false")
    (_telling(load, "init") if import_starts_mpi else load)(mpi)
    vars(mpi).update(
        Init=_telling(mpi.Init, "init"),
        Init_thread=_telling(mpi.Init_thread, "init"),
        Finalize=waiting_at_exit()(_telling(mpi.Finalize, "finalize")),
    )


def _take_over_torch(load: _Load, torch: ModuleType) -> None:
    """This waits for the program's own import, since it may set variables for PyTorch first."""
    load(torch)
    importlib.import_module("distcomm.torch._takeover").take_over()


def _run(arguments: list[str]) -> None:
    """Do what `python ARGUMENTS` does.

    The program becomes `__main__` for good, unlike with runpy's public functions, because multiprocessing and pickle
    look for it there even after its last line has run.
    """
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if arguments[0] == "-m" else os.path.dirname(os.path.realpath(arguments[0]))
    if arguments[0] == "-m":
        sys.argv = ["-m", *arguments[2:]]
        run_as_main(arguments[1])
        return
    sys.argv, path = arguments, os.path.join(os.getcwd(), arguments[0])
    if pkgutil.get_importer(path):  # a folder or a zip file
        sys.path[: 0 if sys.flags.safe_path else 1] = [path]
        run_as_main("__main__", alter_argv=False)
        return
    loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    code = loader.get_code("__main__") if path.endswith(".pyc") else compile(loader.get_data(path), path, "exec")
    exec(code or "", vars(main))


def _finish() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    _tell("finished")


if __name__ == "__main__":
    os.set_inheritable(int(os.environ[KEEPER].split(":")[1]), False)
    ImportHook("mpi4py.MPI", _watch_mpi)
    if os.environ.pop(TAKES_OVER_TORCH, None):
        ImportHook("torch", _take_over_torch)
    atexit.register(_finish)  # first, so that it runs after the program's own handlers
    # Whole lines, at once: blocks would be lost in an abort, and single words would mix with other ranks' words.
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    # The keeper cannot wait for the exit code, since MPI_Finalize holds the process until all ranks get there.
    try:
        _run(sys.argv[1:])
    except SystemExit as request:
        _tell("exit", code_of(request.code))
        raise
    except BaseException as error:
        if isinstance(error, getattr(sys.modules.get("distcomm"), "PeerError", ())):
            _tell("peer")
        _tell("raise", 130 if isinstance(error, KeyboardInterrupt) else 1)
        raise
