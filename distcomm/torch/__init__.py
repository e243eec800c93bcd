"""A `torch.distributed` backend. Importing this module registers it.

Start it under an MPI launcher with `init_process_group("distcomm", init_method="distcomm://")`.
"""

import torch.distributed as _dist
from torch.distributed.rendezvous import register_rendezvous_handler as _register_rendezvous

from distcomm.torch import _process_group, _startup

__all__: list[str] = []

_dist.Backend.register_backend(
    _process_group.BACKEND, _startup.create_process_group, extended_api=True, devices=_process_group.DEVICE_TYPES
)
_register_rendezvous(_process_group.BACKEND, _startup.rendezvous)  # type: ignore[no-untyped-call]
