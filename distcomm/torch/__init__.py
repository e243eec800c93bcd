"""A `torch.distributed` backend. Importing this module registers it, for `init_process_group("distcomm")`."""

import torch.distributed as _dist
from torch.distributed.rendezvous import register_rendezvous_handler as _register_rendezvous

from distcomm.torch import _environment, _process_group, _startup

__all__: list[str] = []


def _register() -> None:
    """PyTorch 2.14 calls this entry point when a script names the backend without having imported it."""
    if not hasattr(_dist.Backend, _process_group.BACKEND.upper()):
        name, devices = _process_group.BACKEND, _process_group.DEVICE_TYPES
        _dist.Backend.register_backend(name, _startup.create_process_group, extended_api=True, devices=devices)
        _register_rendezvous(name, _startup.rendezvous)  # type: ignore[no-untyped-call]


_register()
_environment.prepare()
