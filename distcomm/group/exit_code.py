"""The code that this process is about to exit with, which Python does not tell its exit handlers.

The C library tells its own, but those run after mpi4py has entered MPI_Finalize, where a failing rank would wait for
peers that may never come.
"""

import ctypes
import gc
import sys
from typing import Any, NoReturn

from distcomm.launcher.rank import code_of

_requested: list[int] = []


def watch() -> None:
    """When SystemExit ends the program, the interpreter reads its `code`; so that attribute is made a property."""
    attributes: dict[str, Any] = gc.get_referents(vars(SystemExit))[0]  # A built-in type has no other way to change.
    field = attributes["code"]

    def read(request: SystemExit) -> Any:
        code = field.__get__(request)
        if sys._getframe().f_back is None:  # No Python code is asking, so the exception was not caught.
            _requested.append(code_of(code))
        return code

    attributes["code"] = property(read, field.__set__, field.__delete__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    if sys.version_info < (3, 12):  # There, sys.exit puts off making the exception, and may never make it.
        sys.exit = _exit


def _exit(status: Any = None, /) -> NoReturn:
    raise SystemExit if status is None else SystemExit(status)


def exit_code() -> int:
    """For an exit handler, or for a program's own call of MPI_Finalize."""
    if isinstance(request := sys.exception(), SystemExit):  # That call is in a `finally`.
        return code_of(request.code)
    if _requested:
        return _requested[0]
    # Python leaves an uncaught exception here, whoever's hook has shown it. So does pytest, for one that it caught.
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None or traceback.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return 0
    return 130 if isinstance(sys.last_value, KeyboardInterrupt) else 1
