"""A pipeline as a list of `(name, options)` stages, so that one list drives distcomm and the model."""

import distcomm as dc
from support import model


def build(stages, group=None):
    pipeline = dc.Pipeline(group)
    for name, options in stages:
        pipeline = getattr(pipeline, name)(**options)
    return pipeline


def expected_of(stages, xs, ranks=()):
    """Every rank's result of the separate calls. `ranks` holds a `model.Rank` for each of `xs`."""
    for name, options in stages:
        if hasattr(model.Rank, name):
            xs = [getattr(rank, name)(xs, **options) for rank in ranks]
        else:
            xs = [None if x is None else getattr(model, name)(x, **options) for x in xs]
    return xs


def stages_for(x):
    """A stage for every local kernel that can take the model's `x`, on every axis."""
    if isinstance(x, list):
        ndim, alike = x[0].ndim, all(t.shape == x[0].shape for t in x)
        joinable = [a for a in range(ndim) if len({t.shape[:a] + t.shape[a + 1 :] for t in x}) == 1]
        return [
            ("concat_by_numel", {}),
            *(("concat", {"axis": axis}) for axis in joinable),
            *(("stack", {"axis": axis}) for axis in range(ndim + 1) if alike),
        ]
    stages = [("split_by_numel", {"shapes": [(x.size // 3, 1), (x.size - x.size // 3,)]})]
    stages.append(("tile", {"repeats": (2,) * (x.ndim + 1)}))
    stages += [("repeat", {"count": 2, "axis": None}), ("tile", {"repeats": (0,)})]
    for axis, length in enumerate(x.shape):
        twice = tuple(2 if other == axis else 1 for other in range(x.ndim))
        stages += [
            ("tile", {"repeats": twice}),
            ("repeat", {"count": 3, "axis": axis}),
            ("split", {"num_or_sections": [length // 3, -1], "axis": axis}),
        ]
        if length:
            stages.append(("unstack", {"axis": axis}))
        if length % 2 == 0:
            shape = tuple(n // count for n, count in zip(x.shape, twice, strict=True))
            stages.append(("tile_grad", {"shape": shape, "repeats": twice}))
    return stages
