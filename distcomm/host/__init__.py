"""Moves host memory: through shared memory and MPI, as the tuning record says."""
