"""The scripts of test_backend_across_hosts.py; the argument names one. Ranks 0 and 1 share a host; rank 2 is far."""

import atexit
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from mpi4py import MPI
from mpi4py.MPI import Finalize

import distcomm as dc
import distcomm.torch

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
TIMEOUT = timedelta(seconds=30)


def start(backend="distcomm"):
    dist.init_process_group(backend, init_method="distcomm://", timeout=TIMEOUT)
    return dist.group.WORLD.get_group_store()


def own_sockets(*options):
    """The local address of each of this process's TCP sockets."""
    lines = subprocess.check_output(["ss", "-Htnp", *options], text=True, timeout=30).splitlines()
    return [line.split()[3] for line in lines if f"pid={os.getpid()}," in line]


def listen_on_loopback():
    MPI.COMM_WORLD.alltoall([None] * SIZE)  # MPI may open its sockets at first use.
    before = set(own_sockets("-l"))
    start()
    second = next(dist.rendezvous("distcomm://"))[0]
    assert second.add(f"visits of {RANK}", 1) == 1
    hosts = [address.rpartition(":")[0] for address in set(own_sockets("-l")) - before]
    assert hosts == ([] if RANK == 1 else ["127.0.0.1"]), hosts


def use_every_call():
    """A call that held the GIL while it waited would stop the relay, so each is tried."""
    store, peer, large = start(), (RANK + 1) % SIZE, bytes(range(256)) * 30_000
    store.set(f"large {RANK}", large + bytes([RANK]))
    assert store.get(f"large {peer}") == large + bytes([peer])

    own = dist.PrefixStore(f"rank {RANK}", store)
    own.multi_set(["a", "b"], ["1", "2"])
    own.append("a", "0")
    assert own.multi_get(["a", "b"]) == [b"10", b"2"]
    assert own.compare_set("b", "2", "3") == b"3"
    assert own.delete_key("b") and not own.check(["b"])
    assert own.num_keys() > 0 and own.has_extended_api()
    assert own.list_keys() == ["a"]
    own.queue_push("queue", "first")
    assert (own.queue_len("queue"), own.queue_pop("queue")) == (1, b"first")
    with pytest.raises(TypeError):
        own.queue_len(None)

    with pytest.raises(dist.DistStoreError, match="timeout"):
        own.wait(["never"], timedelta(seconds=0.2))
    own.set_timeout(timedelta(seconds=0.2))
    with pytest.raises(dist.DistStoreError, match="timeout"):
        own.get("never")
    own.set_timeout(TIMEOUT)

    with ThreadPoolExecutor(4) as pool:
        blocked = [pool.submit(store.clone().get, f"late {peer} {index}") for index in range(4)]
        assert not any(future.done() for future in blocked)
        dist.barrier()
        for index in range(4):
            store.set(f"late {RANK} {index}", str(index))
        assert [future.result() for future in blocked] == [b"0", b"1", b"2", b"3"]


def drop_clones():
    store = start()
    dist.barrier()
    before = len(own_sockets())
    dist.barrier()
    for count in range(1, 21):
        assert store.clone().add(f"clones of {RANK}", 1) == count
    dist.barrier()
    deadline = time.monotonic() + 20
    while len(own_sockets()) > before:
        assert time.monotonic() < deadline, "the connections of dropped clones are still open"


def start_gloo():
    start("gloo")
    for backend in "gloo", "distcomm":
        total, group = torch.tensor([RANK]), dist.new_group([1, 2], backend=backend)
        if RANK > 0:
            dist.all_reduce(total, group=group)
            assert total.item() == 3
    dist.destroy_process_group()


def stay_idle():
    store = start()
    with ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(store.clone().get, f"wake {RANK}")
        before = time.process_time()
        time.sleep(3)
        used = time.process_time() - before
        store.set(f"wake {RANK}", "up")
        assert blocked.result() == b"up"
    assert used < 0.3


def outlive_rank_0():
    """Rank 2's script ends straight after a `set`, which must still arrive."""
    store, last_words = start(), b"x" * 5_000_000
    pair = dist.new_group([0, 2])
    if RANK == 1:
        assert store.get("last words") == last_words
    if RANK == 2:
        with pytest.raises(dc.PeerError, match="rank 0 exited"):
            dist.barrier(pair)
        time.sleep(1)
        assert store.clone().add("late", 5) == 5
        store.set("last words", last_words)


def finalize_in_the_script(imported="late"):
    def report(*_):
        relays.extend(thread for thread in threading.enumerate() if "relay" in thread.name)

    relays = []
    outlive_rank_0()
    # MPI_Finalize deletes the newest attribute first, so this one sees what MPI itself finds.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=report), True)
    (Finalize if imported == "early" else MPI.Finalize)()
    assert not relays


def exit_while_a_thread_waits():
    def wait_in_vain():
        with pytest.raises(dist.DistNetworkError):
            store.wait(["never"])
        print("the wait has ended", flush=True)

    thread = threading.Thread(target=wait_in_vain, daemon=True)
    if RANK == 2:
        atexit.register(thread.join)  # It is registered ahead of distcomm's handler, and so runs after it.
    store = start()
    if RANK == 2:
        thread.start()
        time.sleep(0.2)


def fork():
    store = start()
    if not (child := os.fork()):
        store.clone().set(f"child of {RANK}", socket.gethostname())
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert store.get("child of 2") == b"host2"


def raise_on(rank):
    store = start()
    if rank == str(RANK):
        raise KeyError("lost")
    store.wait(["never"], timedelta(seconds=1000))


def lack_threads():
    with pytest.raises(dc.DistcommError, match="needs MPI's thread level 'multiple'"):
        start()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("all is well", flush=True)
