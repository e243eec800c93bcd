"""Rank 1 fails rank 0 after a GPU call has been queued. Rank 0 says so if it ever gets to read the result."""

import ctypes
import os
import signal
import sys
import time

import cupy
import numpy as np

import distcomm as dc

SPIN = 'extern "C" __global__ void spin(long long n) { long long t = clock64(); while (clock64() - t < n); }'
LONG = 60 * 2_000_000_000  # About a minute of cycles. The kernel ends by itself, whatever happens to its process.

fault, way = sys.argv[1:]
os.environ |= {"NCCL_HOSTID": f"rank{os.environ['RANK']}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
world = dc.init()
spin, x = cupy.RawKernel(SPIN, "spin"), cupy.ones(1000)
stream = cupy.cuda.Stream(non_blocking=True)


def plain():
    world.all_reduce(x, out=x)


def message():
    if world.rank < 2:
        world.send(x, 0) if world.rank else world.recv(1, out=x)


def capture():
    stream.begin_capture()
    plain()
    return stream.end_capture().launch


def stop(*_):
    os.kill(os.getpid(), signal.SIGSTOP)


cupy.cuda.Device().synchronize()
stream.use()
call = {"plain": plain, "async": lambda: world.all_reduce(x, out=x, async_op=True).wait(), "message": message}.get(way)
call = call or capture()
spin((1,), (1,), (np.int64(0),))
call()
stream.synchronize()
world.barrier()
world._member.presence.timeout = 3  # Starting up may take longer.
time.sleep(0.5)  # The watchdog passes that on to its backstop.
if fault == "closed":
    world.close()
    time.sleep(0.5)
elif world.rank == 1 and fault == "crashed":
    cupy.RawKernel('extern "C" __global__ void crash() { __trap(); }', "crash")((1,), (1,), ())
    try:
        stream.synchronize()
    except RuntimeError:
        time.sleep(0.5)
        sys.exit(7)
elif fault == "crashed":
    print("rank 0 has queued the call", flush=True)
    sys.exit()
elif world.rank == 1 and fault == "stopped before" and way == "replay":
    stop()
elif world.rank == 1 and fault == "stopped before":
    dc.gpu.links.link.Script.play = stop
elif world.rank == 1:
    spin((1,), (1,), (np.int64(LONG),))
call()
print(f"rank {world.rank} has queued the call", flush=True)
if world.rank == 1 and fault in ("killed", "stopped"):
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
if world.rank == 0 and fault == "slow, with the GIL held":
    ctypes.PyDLL("libcuda.so.1").cuStreamSynchronize(ctypes.c_void_p(stream.ptr))
if world.rank == 0:
    print("the result was read:", x.get()[0], flush=True)
stream.synchronize()
world.barrier()
