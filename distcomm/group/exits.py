"""The ranks of the job meet at exit, so that one that has failed can tell whether the others are coming."""

from typing import Any

import numpy as np

from distcomm.launcher import load_mpi


class Exits:
    def __init__(self, comm: Any, timeout: float) -> None:
        """Takes over a communicator of the whole job. `timeout` is that of the group that it was made with."""
        self._comm, self.timeout = comm, timeout
        self._requests: list[Any] = []
        self._count: Any = None
        self._failures = np.zeros(1, np.int32)  # how many ranks have one

    def arrive(self, code: int) -> None:
        """A failure is announced to every rank, this one included, by an empty message with the code as its tag."""
        self._failures[0] = bool(code)
        if code:
            self._requests += [self._comm.Isend(b"", rank, code) for rank in range(self._comm.size)]
        self._count = self._comm.Iallreduce(load_mpi().IN_PLACE, self._failures)

    def announced_failure(self) -> int:
        """The exit code of a rank that has failed, or 0."""
        status = load_mpi().Status()
        self._comm.Iprobe()  # The first probe may only fetch the message.
        return int(status.tag) if self._comm.Iprobe(status=status) else 0

    def all_arrived(self) -> bool:
        return bool(self._count.Test())

    def finish(self) -> None:
        """Waits for all ranks, just before MPI_Finalize would, since MPI complains of anything that is left over."""
        count, self._count = self._count, None
        if count:
            count.Wait()
            for _ in range(self._failures[0]):
                self._comm.Recv(bytearray())
            for request in self._requests:
                request.Wait()

    def __del__(self) -> None:
        """Python gets here after all exit handlers, for which another rank may be waiting, and before MPI_Finalize."""
        self.finish()
