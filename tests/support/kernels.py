"""Checks a local kernel against the model."""

import distcomm as dc
from support import model
from support.kinds import MIXED


def check_kernel(kind, name, x, *args, layouts=("dense", MIXED), **options):
    """Verifies `dc.name(x, *args, **options)`."""
    expected = getattr(model, name)(x, *args, **options)
    try:
        kind.verify(lambda x, **out: getattr(dc, name)(x, *args, **options, **out), x, expected, layouts)
    except Exception as error:
        error.add_note(f"in {name}, with {args} and {options}")
        raise
