"""Where a case's arrays live. Cases are written once, for NumPy and CuPy alike."""

from typing import Any

import numpy as np

from distcomm.bench.case import Array, Call


class Cpu:
    library = "numpy"
    xp: Any = np

    def to_host(self, array: Array) -> Array:
        return array

    def finished(self, call: Call) -> Call:
        return call

    def plain_copy(self, nbytes: int) -> Call:
        source, target = np.ones(nbytes, np.uint8), np.ones(nbytes, np.uint8)
        return lambda: np.copyto(target, source)

    def describe(self) -> dict[str, str]:
        return {}


class Cuda(Cpu):
    library = "cupy"

    def __init__(self, local_rank: int) -> None:
        import cupy

        self.xp = cupy
        self._device = cupy.cuda.Device(local_rank % cupy.cuda.runtime.getDeviceCount())
        self._device.use()

    def to_host(self, array: Array) -> Array:
        return array.get()

    def finished(self, call: Call) -> Call:
        synchronize = self.xp.cuda.runtime.deviceSynchronize

        def synchronised() -> Any:
            result = call()
            synchronize()
            return result

        return synchronised

    def plain_copy(self, nbytes: int) -> Call:
        source, target = self.xp.ones(nbytes, np.uint8).data, self.xp.ones(nbytes, np.uint8).data
        return lambda: target.copy_from_device_async(source, nbytes)

    def describe(self) -> dict[str, str]:
        name = self.xp.cuda.runtime.getDeviceProperties(self._device.id)["name"].decode()
        return {"gpu": name, "cupy": self.xp.__version__}
