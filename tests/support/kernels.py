"""Checks a local kernel against the model."""

import distcomm as dc
from support import model
from support.kinds import MIXED, assert_same


def check_kernel(kind, name, x, *args, layouts=("dense", MIXED), **options):
    """Verifies `dc.name(x, *args, **options)`. A bound step is always planned in Python, and a plain call seldom."""
    expected = getattr(model, name)(x, *args, **options)
    try:
        kind.verify(lambda x, **out: getattr(dc, name)(x, *args, **options, **out), x, expected, layouts)
        step = getattr(dc.Pipeline(), name)(*args, **options).bind(kind.make(x, layouts[-1]))
        assert_same(step(), expected, "a bound step's result")
    except Exception as error:
        error.add_note(f"in {name}, with {args} and {options}")
        raise
