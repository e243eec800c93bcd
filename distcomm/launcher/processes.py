"""Making sure that no process outlives its job."""

import contextlib
import ctypes
import os
import re
import shutil
import signal
import time
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_TIDY_SECONDS = 1

_prctl = ctypes.CDLL(None).prctl


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, so that none slips away, even by `setsid`."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def end_descendants() -> None:
    """SIGTERM comes first, because multiprocessing's resource tracker outlives it and removes its semaphores."""
    if not _has_children():
        return
    doomed = _descendants()
    folders = _multiprocessing_folders(doomed)
    _send(doomed, signal.SIGTERM)
    deadline = time.monotonic() + _TIDY_SECONDS
    while _has_children():
        time.sleep(0.01)
        if time.monotonic() > deadline and not _send(_descendants(), signal.SIGKILL):
            break  # What is left belongs to another user, as after sudo.
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _has_children() -> bool:
    """Reaps those that have ended."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            parent = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[1]
            children.setdefault(int(parent), []).append(int(pid))
    found = [os.getpid()]
    for member in found:
        found += children.pop(member, [])
    return found[1:]


def _send(pids: list[int], number: int) -> bool:
    """Whether it reached any of them."""
    reached = False
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)
            reached = True
    return reached


def _multiprocessing_folders(pids: list[int]) -> set[str]:
    """The temporary folders in which these processes listen. multiprocessing removes them only on an orderly exit."""
    held = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            for fd in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    held.add(os.readlink(fd))
    table = os.fsdecode(Path("/proc/net/unix").read_bytes())
    sockets = re.findall(r" (\d+) (/.*/pymp-\w+)/(?:listener|sock)-\w+$", table, re.MULTILINE)
    return {folder for inode, folder in sockets if f"socket:[{inode}]" in held}
