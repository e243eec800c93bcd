"""Tensors with the values of a dense one and other strides."""

from collections.abc import Callable

import numpy as np

from distcomm.bench.case import Array


def _wider(x: Array) -> Array:
    return np.empty((*x.shape[:-1], 2 * x.shape[-1]), x.dtype)


LAYOUTS: dict[str, Callable[[Array], Array]] = {
    "every other": lambda x: _wider(x)[..., ::2],
    "half rows": lambda x: _wider(x)[..., : x.shape[-1]],
    "transposed": lambda x: np.empty(x.shape[::-1], x.dtype).T,
    "reversed": lambda x: np.flip(np.empty_like(x)),
}


def laid_out(dense: Array, layout: str) -> Array:
    if layout == "dense":
        return dense
    view = LAYOUTS[layout](dense)
    view[...] = dense
    return view
