"""What compiled planning is told of dtypes and array libraries."""

from collections.abc import Callable
from typing import Any, NamedTuple

from distcomm.dtypes import DTYPES, DType
from distcomm.plan.traffic import moved
from distcomm.tensors.libraries import empty_and_dtype, view_of
from distcomm.tensors.view import View

_NUMBERS = {dtype: number for number, dtype in enumerate(DTYPES.values())}


class Handling(NamedTuple):
    """What a call does with the tensors of one library and dtype."""

    dtype: int  # unlike elements, these two tell all dtypes apart
    result_dtype: int
    stored: int  # the elements of an input, of what it is packed as, and of its result
    sent: int
    result: int
    elements: tuple[int, int, int]  # of its batch
    is_torch: bool
    empty: Callable[[Any, Any], Any]
    empty_dtype: Any


def handling_of(view: View, sent: DType, result_dtype: DType, elements: tuple[int, int, int]) -> Handling:
    result = view.result((), dtype=result_dtype)
    return Handling(
        *(_NUMBERS[view.dtype], _NUMBERS[result_dtype], view.element, sent.element, result.element),
        *(elements, view.library == "torch", *empty_and_dtype(result)),
    )


def copied(array: Any) -> Handling:
    view = view_of(array, ("x",), 0)
    return handling_of(view, view.dtype, view.dtype, moved(view).elements)
