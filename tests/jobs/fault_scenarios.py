"""Programs that go wrong, for test_faults.py: `fault_scenarios.py NAME [ARGUMENT ...]`. Rank 1 is the one at fault."""

import ctypes
import gc
import os
import signal
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np

import distcomm as dc
from distcomm import _native
from distcomm.runtime.presence import Presence

FOREVER = 600


def say(text):
    os.write(1, f"{text}\n".encode())


def throw():
    raise RuntimeError("the model diverged")


FAULTS = {
    "raise": throw,
    "exit": sys.exit,
    "exit 3": lambda: sys.exit(3),
    "os._exit": lambda: os._exit(3),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
    "interrupt": lambda: signal.raise_signal(signal.SIGINT),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "sleep": lambda: time.sleep(FOREVER),
}


def wait_in(group, call):
    {
        "barrier": group.barrier,
        "all_reduce": lambda: group.all_reduce(np.ones(1_000_000)),
        "async": lambda: group.all_reduce(np.ones(3), async_op=True).wait(),
        "split": lambda: group.split(0),
        "init": lambda: dc.init(timeout=1),
        "recv": lambda: group.recv(1),
        "send": lambda: group.send(np.ones(8_000_000), 1),
        "sleep": FAULTS["sleep"],
    }[call]()


def exchange_for_ever(group):
    """Nearly all of its time is spent in the middle of a call. Every result that is returned must be whole."""
    x, out = np.ones(8_000_000, "int32"), np.empty(8_000_000, "int32")
    while True:
        out[::100_000] = 0
        assert (group.all_reduce(x, out=out)[::100_000] == group.size).all(), "a wrong result"


def commit(fault):
    say("fault committed")
    FAULTS[fault]()


def report(group, action):
    """Says what `action` raises, and what the next call does. Both are handled, so the exit code is distcomm's."""
    for label, attempt in (("first", action), ("next", group.barrier)):
        try:
            attempt()
        except dc.DistcommError as error:
            say(f"{label}: {type(error).__name__} missing={getattr(error, 'missing', None)}: {error}")


def before_a_call(world, fault, call):
    commit(fault) if world.rank == 1 else wait_in(world, call)


def in_mid_call(world, fault, handled=""):
    group = dc.init(timeout=2) if handled else world
    if world.rank == 1:
        signal.signal(signal.SIGALRM, lambda *_: commit(fault))
        signal.setitimer(signal.ITIMER_REAL, 0.3)
    report(group, lambda: exchange_for_ever(group)) if handled else exchange_for_ever(group)


def handled(world, fault, call):
    group = dc.init(timeout=2) if fault == "sleep" else world
    commit(fault) if world.rank == 1 else report(group, lambda: wait_in(group, call))


def gives_up_on_a_new_result(world):
    group, x = dc.init(timeout=1), np.ones(1_000_000, "uint8")
    group.all_gather(x)
    if world.rank == 1:
        commit("sleep")
    tracemalloc.start()
    report(group, lambda: group.all_gather(x))
    gc.collect()
    say(f"{tracemalloc.get_traced_memory()[0] // x.nbytes} MB held")


def closed_in_mid_call(world):
    if world.rank == 1:
        threading.Timer(0.3, world.close).start()
    report(world, lambda: exchange_for_ever(world))


def never_joins(world):
    if world.rank == 1:
        commit("sleep")
    wait_in(world, "init")


def waiting(world, call):
    say("waiting")
    if call == "exchange":
        exchange_for_ever(world)
    wait_in(world, "sleep" if world.rank == 1 else call)


def late(world):
    if world.rank == 1:
        time.sleep(63)
    world.barrier()
    say("finished")


def disagree(world):
    world.all_reduce({"fc.weight": np.ones((10, 32 if world.rank == 1 else 64), "float32")})


def ends_normally(world):
    """Nothing is closed, and ranks leave at different times."""
    group = world.split(0)
    assert group.all_reduce(1, async_op=True).wait() == world.size
    time.sleep(0.3 * world.rank)
    say("finished")


def finalizes_mpi_in_c(world):
    from mpi4py import MPI

    world.all_reduce(1, async_op=True).wait()
    assert ctypes.CDLL(MPI.__file__).MPI_Finalize() == 0
    say("finished")


def work_pending(world):
    work = world.all_reduce(np.ones(4_000_000), async_op=True)
    if world.rank == 0:
        assert (work.wait() == world.size).all()
        say("finished")


def last_note_is_slow(world):
    """The thread that ends rank 0's last message is held up, as a busy machine may do, while the main thread exits."""
    fall_silent = Presence.fall_silent
    Presence.fall_silent = lambda presence: (time.sleep(0.3), fall_silent(presence))
    if world.rank == 0:
        world.send(np.ones(5_000_000), 1, async_op=True)
    else:
        time.sleep(0.3)
        assert world.recv(0).all()
    say("finished")


def work_that_cannot_finish(world, call):
    if call == "recv":
        world.recv(1 - world.rank, async_op=True)
    elif world.rank == 0:
        world.all_reduce(np.ones(3), async_op=True)
    say("fault committed")


def unseen_timeout(world):
    group = dc.init(timeout=1)
    if world.rank == 0:
        time.sleep(FOREVER)
    else:
        work = group.recv(0, async_op=True)
        while not work.done():
            time.sleep(0.01)
        time.sleep(0.2)  # for the thread that served it to end
        del work
        gc.collect()
        say("fault committed")


def fork(world):
    world.all_reduce(1, async_op=True).wait()
    for leave, code in ((lambda: sys.exit(), 0), (lambda: sys.exit(3), 3), (lambda: os._exit(0), 0), (throw, 1)):
        if (child := os.fork()) == 0:
            assert dc.tile(np.ones(1), 2).tolist() == [1, 1]
            for call in (world.barrier, lambda: world.recv(0, async_op=True).wait(), dc.init):
                try:
                    call()
                except dc.DistcommError as error:
                    say(f"refused: {error}")
            world.close()
            leave()
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == code
        assert world.all_reduce(np.ones(100_000))[-1] == world.all_reduce(1, async_op=True).wait() == world.size
    say("finished")


def own_messages_pending(world):
    from mpi4py import MPI

    messages, requests = np.arange(500 * 1024.0).reshape(500, 1024), []
    if world.rank == 0:
        requests = [MPI.COMM_WORLD.Isend(message, 1) for message in messages]
    else:
        inbox = np.empty_like(messages)
        for row in inbox:
            MPI.COMM_WORLD.Recv(row, 0)
        assert (inbox == messages).all()
    world.barrier()
    MPI.Request.Waitall(requests)
    say("finished")


def crowded_shm(world, fill):
    """MPI has made its own files by now; what is under test is a group made afterwards."""
    if world.rank == 0 and fill == "full":
        space = os.statvfs("/dev/shm")
        Path("/dev/shm/filler").write_bytes(bytes(space.f_bavail * space.f_frsize))
    world.barrier()
    groups = [dc.init() for _ in range(8)]
    for group in groups:
        assert (group.all_reduce(np.ones(3_000_000)) == world.size).all()
    if world.rank == 0:
        Path("/dev/shm/filler").unlink(missing_ok=True)
    say("finished")


def more_groups_than_mpi_has_communicators(world):
    """MPICH has about 2,000."""
    for _ in range(2100):
        world.split(0).close()
    say("finished")


def groups_are_never_closed(world):
    for _ in range(2100):
        world.split(0)
    say("finished")


def out_of_step(world):
    """Rank 1 waits in a round that the others are not in, as no program can make it."""
    group = dc.init(timeout=1)
    group.barrier()
    say("fault committed")
    if world.rank == 1:
        group._calls._try = lambda stages, *_: _native.Tensors(stages, None, None)
        group._calls._agreement.run = lambda *_: group._member.channel.all_gather(b"")
    report(group, group.barrier)


def many_messages_for_a_lost_rank(world):
    group = dc.init(timeout=1)
    if world.rank == 1:
        commit("sleep")
    works = [group.recv(1, async_op=True) for _ in range(30)]
    for work in works:
        report(group, work.wait)


def waiting_ranks_yield(world):
    if world.rank == 1:
        time.sleep(1.5)
    start = time.process_time()
    world.barrier()
    say(f"spun: {time.process_time() - start > 0.75}")


if __name__ == "__main__":
    everyone = dc.init()
    everyone.barrier()
    globals()[sys.argv[1]](everyone, *sys.argv[2:])
