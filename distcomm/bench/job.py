"""What cases are built from: the ranks, the device, and the peers' libraries."""

import importlib
import importlib.metadata
import importlib.util
import os
import platform
import re
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import distcomm as dc
from distcomm.bench import deepspeed_peer
from distcomm.bench.case import Array, Skip
from distcomm.bench.devices import Cpu, Cuda
from distcomm.bench.meters import proc_bytes
from distcomm.launcher import load_mpi


class Job:
    """Anything costly is set up on first use, so that a run of one case starts quickly."""

    def __init__(self, *, cuda: bool, with_torch: bool) -> None:
        self.mpi: Any = load_mpi()
        self.comm = self.mpi.COMM_WORLD
        self.world = dc.init()
        self.rank, self.size = self.world.rank, self.world.size
        self.hosts: int = self.comm.allreduce(int(self.world.local_rank == 0))
        self.cuda = cuda
        self.notes: list[str] = []
        self.cleanup = ExitStack()  # unwound after each case
        self._with_torch = with_torch and self.comm.allreduce(bool(importlib.util.find_spec("torch")), self.mpi.LAND)
        if not self._with_torch:
            reason = "PyTorch is not installed" if with_torch else "--no-torch was given"
            self.notes.append(f"PyTorch, gloo and DeepSpeed are left out: {reason}.")

    @cached_property
    def device(self) -> Cpu:
        """Unused until a rank builds a case, which keeps the idle ranks of a local case off the GPU."""
        return Cuda(self.world.local_rank) if self.cuda else Cpu()

    @cached_property
    def torch(self) -> Any:
        """The module, or None."""
        if not self._with_torch:
            return None
        torch = importlib.import_module("torch")
        torch.set_num_threads(1)
        if self.cuda and not torch.cuda.is_available():
            self.notes.append("PyTorch is left out: this build of it cannot use the GPU.")
            return None
        return torch

    @cached_property
    def dist(self) -> Any:
        """`torch.distributed`, with distcomm behind its default group."""
        importlib.import_module("distcomm.torch")
        self.torch.distributed.init_process_group("distcomm", init_method="distcomm://")
        return self.torch.distributed

    @cached_property
    def gloo(self) -> Any:
        """A gloo process group over loopback, or None."""
        if not self.torch:
            return None
        if self.hosts > 1:
            self.notes.append("gloo is left out: it is set up on one host only.")
            return None
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        try:
            return self.dist.new_group(backend="gloo")
        except RuntimeError as error:
            self.notes.append(f"gloo is left out: it could not be set up ({error}).")
            return None

    @cached_property
    def nccl(self) -> Any:
        """PyTorch's NCCL process group, or None."""
        if not (self.cuda and self.torch and self.hosts == 1):
            return None
        if self.size > self.torch.cuda.device_count():
            self.notes.append("NCCL is left out: it refuses ranks that share a GPU.")
            return None
        self.torch.cuda.set_device(self.device.xp.cuda.Device().id)
        return self.dist.new_group(backend="nccl")

    @cached_property
    def deepspeed(self) -> deepspeed_peer.DeepSpeed | None:
        if not self.torch or self.hosts > 1:
            return None
        try:
            peer = deepspeed_peer.connect(self.world, self.torch, self.as_torch)
        except deepspeed_peer.Unavailable as error:
            self.notes.append(f"DeepSpeed is left out: it could not be loaded ({error}).")
            return None
        if missing := [name for name in deepspeed_peer.NEEDED_LEVELS if name not in peer.dtypes]:
            self.notes.append(
                f"DeepSpeed is left out for {' and '.join(missing)}: it cannot sum them on this processor."
            )
        return peer

    def process_groups(self) -> dict[str, Any]:
        groups = {"distcomm": self.dist.group.WORLD, "NCCL": self.nccl, "gloo": self.gloo}
        return {name: group for name, group in groups.items() if group}

    def as_torch(self, x: Array) -> Array:
        """A tensor on the same memory. It goes by way of integers because NumPy cannot export bfloat16."""
        exported = x if x.dtype.kind == "c" else x.view(f"i{x.itemsize}")
        return self.torch.from_dlpack(exported).view(getattr(self.torch, x.dtype.name))

    def require_torch(self) -> None:
        if not self.torch:
            raise Skip("needs PyTorch")

    def require_memory(self, nbytes: int) -> None:
        """Skip the case unless every rank can have `nbytes`, with a fifth to spare."""
        self.comm.Barrier()  # every rank has freed the last case
        share = proc_bytes("/proc/meminfo", "MemAvailable") // self.world.local_size
        if self.comm.allreduce(share, self.mpi.MIN) < 1.2 * nbytes:
            raise Skip(f"needs {1.2 * nbytes / 1e9:.1f} GB of free memory per rank")

    def describe(self) -> dict[str, Any]:
        model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        vendor, version = self.mpi.get_vendor()
        packages = ["distcomm", "mpi4py", *(["torch"] if self._with_torch else [])]
        return {
            "ranks": self.size,
            "hosts": self.hosts,
            "cpu": model[1] if model else platform.machine(),
            "cores": os.cpu_count(),
            "memory_bytes": proc_bytes("/proc/meminfo", "MemTotal"),
            "mpi": f"{vendor} {'.'.join(map(str, version))}",
            "settings": {name: value for name, value in os.environ.items() if name.startswith("DISTCOMM_")},
            "python": platform.python_version(),
            "numpy": np.__version__,
            **{name: importlib.metadata.version(name) for name in packages},
            **(self.device.describe() if self.rank == 0 else {}),
        }

    def close(self) -> None:
        if "dist" in vars(self):
            self.dist.destroy_process_group()
        self.world.close()
