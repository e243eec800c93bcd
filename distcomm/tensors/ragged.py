"""A batch of sequences of unequal length."""

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcomm.public import public

Offsets = NDArray[np.int64]


def _integers(name: str, values: Any) -> Offsets:
    array = np.asarray(values.tolist() if hasattr(values, "tolist") and not isinstance(values, np.ndarray) else values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"Ragged: {name} must be a 1-D list of integers, not {array.dtype} of shape {array.shape}")
    return array.astype(np.int64)


def offsets_of(lengths: Offsets) -> Offsets:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


class Ragged:
    """Sequence `i` is `values[offsets[i]:offsets[i + 1]]`."""

    __slots__ = ("_digest", "_offsets", "_values")
    _digest: bytes | None  # of the offsets; the compiled reader fills it in
    _offsets: Offsets
    _values: Any

    @public(
        values="a tensor with the rows of all sequences",
        offsets="ints that start at 0, never fall, and end at `len(values)`",
    )
    def __init__(self, values: Any, offsets: Any) -> None:
        """A batch of sequences. It keeps `values`, and copies the offsets.

        >>> dc.Ragged(np.arange(3), [0, 2, 3])[0]
        array([0, 1])
        """
        if not hasattr(values, "shape"):
            raise TypeError(f"Ragged: values must be a tensor, not {type(values).__name__}")
        if not len(values.shape):
            raise ValueError("Ragged: values is 0-d, but needs an axis of rows")
        own = _integers("offsets", offsets)
        if not own.size or own[0] != 0:
            raise ValueError(f"Ragged: offsets must start at 0, but start with {own[:1].tolist()}")
        if (falls := np.flatnonzero(own[1:] < own[:-1])).size:
            at = falls[0]
            raise ValueError(f"Ragged: offsets must never fall, but sequence {at} runs from {own[at]} to {own[at + 1]}")
        if own[-1] != values.shape[0]:
            raise ValueError(f"Ragged: offsets must end at len(values), {values.shape[0]}, but end at {own[-1]}")
        self._hold(values, own)

    @classmethod
    @public(values="a tensor with the rows of all sequences", lengths="ints of 0 or more that add up to `len(values)`")
    def from_lengths(cls, values: Any, lengths: Any) -> "Ragged":
        """A batch whose sequences have these lengths.

        >>> dc.Ragged.from_lengths(np.arange(3), [2, 1]).offsets
        array([0, 2, 3])
        """
        return cls(values, offsets_of(_integers("lengths", lengths)))

    def _hold(self, values: Any, offsets: Offsets) -> "Ragged":
        offsets.flags.writeable = False  # they are checked once, and shared with plans
        if offsets is not getattr(self, "_offsets", None):
            self._offsets, self._digest = offsets, None
        self._values = values
        return self

    @property
    def values(self) -> Any:
        return self._values

    @property
    def offsets(self) -> Offsets:
        return self._offsets

    @property
    def lengths(self) -> Offsets:
        return np.diff(self._offsets)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int | slice) -> Any:
        """A view of one sequence, or a `Ragged` of a slice of them."""
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self))
            if step != 1:
                raise ValueError(f"Ragged: a slice must have step 1, not {step}")
            offsets = self._offsets[start : max(start, stop) + 1]
            return Ragged(self._values[int(offsets[0]) : int(offsets[-1])], offsets - offsets[0])
        at = operator.index(index)
        if not -len(self) <= at < len(self):
            raise IndexError(f"Ragged: there is no sequence {at} among {len(self)}")
        at %= len(self)
        return self._values[int(self._offsets[at]) : int(self._offsets[at + 1])]

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged, (self._values, self._offsets)

    def __repr__(self) -> str:
        return f"Ragged({self._values!r}, offsets={np.array2string(self._offsets, separator=', ')})"


def trusted_ragged(values: Any, offsets: Offsets) -> Ragged:
    """For offsets that a plan worked out, which need no check."""
    return Ragged.__new__(Ragged)._hold(values, offsets)
