"""What all public calls share: their arguments are explained in one place, and `torch.compile` leaves them alone."""

import inspect
import sys
import textwrap
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_ARGUMENTS = {
    "x": "a tree, which is a NumPy, CuPy or PyTorch tensor, a number, None, or a container of trees",
    "pieces": "a list with one tree for each rank",
    "tensors": "a list or tuple of tensors with the same dtype and device",
    "obj": "anything that pickle takes",
    "op": '"sum", "mean", "prod", "min" or "max"',
    "root": "a rank of the group",
    "to": "the rank of the group that receives; with None, nothing is sent",
    "source": "the rank of the group that sends; with None, nothing is received, and the result is `out` as it was",
    "tag": "an int from 0 to at least 32,000. Messages with the same ranks and tag keep their order",
    "axis": "an axis, counted from the end if negative; or None to take each tensor as flat",
    "split_axis": "the axis to cut, or None to take each tensor as flat",
    "concat_axis": "the axis to join along, or None to take each piece as flat",
    "stack": "True joins along a new axis, and then all ranks' shapes must match",
    "sizes": "one length for each rank; by default, lengths are as in `np.array_split`",
    "dtype": "float16, bfloat16, float32 or float64, for the results of tensors of those types; None keeps each one's",
    "shapes": "a list with the shape of each part; None takes them from `out`",
    "num_or_sections": "a number of equal parts, or a list of sizes, of which one may be -1 for the rest",
    "repeats": "how many copies along each axis: an int, or a list of them",
    "count": "how many copies of each element, 0 or more",
    "shape": "that of the tensor that was tiled",
    "like": "a list of `Ragged`, whose offsets the results get",
    "out": "a tree of writable tensors with the result's structure, shapes, dtypes and devices. It may be the input",
    "async_op": "True returns a `Work` at once, whose `wait` gives the result",
}


class _NotCompiled:
    """PyTorch's compiler ends its graph at a function whose `_torchdynamo_disable` is true.

    It would still compile that function's own frames. So when it first asks, all public calls are marked to be skipped,
    with all that they call. Unlike `torch.compiler.disable`, this costs a call nothing, and does not import PyTorch.
    """

    def __init__(self) -> None:
        self.unmarked: list[CodeType] = []

    def __bool__(self) -> bool:
        self.mark()
        return True

    def mark(self) -> None:
        if self.unmarked and (torch := sys.modules.get("torch")):
            frames = torch._C._dynamo.eval_frame
            skip_with_callees = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
            while self.unmarked:
                frames.set_code_exec_strategy(self.unmarked.pop(), skip_with_callees)


_NOT_COMPILED = _NotCompiled()


def not_compiled(function: Function) -> Function:
    function.__dict__["_torchdynamo_disable"] = _NOT_COMPILED
    _NOT_COMPILED.unmarked.append(function.__code__)
    return function


def methods_not_compiled(kind: type) -> None:
    """For a class that PyTorch calls from C++, where its compiler never asks. PyTorch has been imported."""
    for method in filter(inspect.isfunction, vars(kind).values()):
        not_compiled(method)
    _NOT_COMPILED.mark()


def public(**particular: str) -> Callable[[Function], Function]:
    """Keywords explain the arguments that only this call has, or that mean something else in it."""

    def decorate(function: Function) -> Function:
        names = [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]
        lines = [f"{name}: {(_ARGUMENTS | particular)[name]}." for name in names]
        listed = [textwrap.fill(line, 100, initial_indent="    ", subsequent_indent="        ") for line in lines]
        summary, _, example = inspect.cleandoc(function.__doc__ or "").partition("\n\n>>>")
        sections = [summary, "\n".join(["Arguments:", *listed]), f"Example:\n\n>>>{example}"]
        function.__doc__ = "\n\n".join(sections if names else sections[::2])
        return not_compiled(function)

    return decorate
