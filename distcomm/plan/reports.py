"""The words for each rule that the compiled reader or planner finds broken. It gives the rule's name and the facts."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from distcomm.errors import MismatchError
from distcomm.tensors.keys import key_text
from distcomm.tensors.ragged import Offsets
from distcomm.tensors.view import Path, View, format_path


class Container(NamedTuple):
    """A list, tuple or dict, as an error describes it."""

    kind: str
    length: int
    fields: Sequence[str] | None  # of a named tuple

    def __str__(self) -> str:
        return f"a {self.kind} of {', '.join(self.fields) if self.fields else self.length}"


_UNLIKE_FIRST = "{view.name} is {view}, but {first.name} is {first}; "
_UNLIKE_RESULT = "{out.name} is {out}, but the result is {result}; "

_TEXTS: dict[str, tuple[type[Exception], str]] = {
    # These are met in reading a tree, and the tensor's path is put ahead of them.
    "depth": (ValueError, "it is nested over {limit} deep, or contains itself"),
    "changed_while_read": (ValueError, "its container changed while the call was reading it"),
    "unreadable": (TypeError, "it is not a tensor whose memory can be read"),
    "read_only": (ValueError, "it is read-only, but must be writable"),
    "input_dimensions": (ValueError, "it has {ndim} dimensions; the limit is {limit}"),
    "ragged_rows": (ValueError, "its offsets end at {rows}, but its values have shape {shape}"),
    "swapped_on_gpu": (TypeError, "dtype {dtype} is byte-swapped, which a GPU tensor cannot be"),
    # These are about one tensor and the call's arguments.
    "axis": (ValueError, "{name} {axis} is out of range for {view.name}, which is {view}"),
    "ragged": (TypeError, "{view.name} is a Ragged, which this call does not take; pass its values"),
    "ragged_axis": (ValueError, "{name} is {axis}, but {view.name} is a Ragged, which is cut and joined along axis 0"),
    "sizes": (ValueError, "the sizes {sizes} add up to {total}, but {view.name} has length {length} to cut"),
    "unequal_parts": (
        ValueError,
        "{view.name} has length {length} to split, which {parts} does not divide; "
        "pass a list of sizes for unequal parts",
    ),
    "parts": (ValueError, "the result would be {count} tensors; the limit is {limit}"),
    "result_dimensions": (ValueError, "the result for {view.name} would have {ndim} dimensions; the limit is {limit}"),
    "too_large": (MemoryError, "the result for {view.name} would be {view}, which is too large to allocate"),
    "no_shapes": (ValueError, "neither shapes nor out is given, but one of them must say how to split"),
    "numel": (ValueError, "x has {numel} elements, but the {parts} parts have {total}; the counts must match"),
    # These are about the input's tree.
    "key": (
        TypeError,
        "{place}: the key {key!r} cannot travel; keys are strings, finite numbers, bytes, None and tuples of them",
    ),
    "one_tensor": (TypeError, "{name} must be one tensor, not {found}"),
    "not_ragged": (TypeError, "{name}[{at}] must be a Ragged, not {found}"),
    "not_a_list": (TypeError, "the tensors to join must be a list or tuple, not {found}"),
    "nothing_to_join": (ValueError, "there must be at least one tensor to join, but the list is empty"),
    "joined_types": (TypeError, _UNLIKE_FIRST + "they must share a dtype and a device"),
    "joined_shapes": (ValueError, _UNLIKE_FIRST + "their shapes may differ only along axis {axis}"),
    "stacked_shapes": (ValueError, _UNLIKE_FIRST + "their shapes must match"),
    "sequence_counts": (ValueError, "batch {at} has {count} sequences, but batch 0 has {first}; the counts must match"),
    "pieces_type": (TypeError, "pieces must be a list with a tree for each rank, not {found}"),
    "pieces_count": (ValueError, "pieces is {found}, but needs a tree for each of the {size} ranks"),
    "two_gpus": (
        ValueError,
        "{first.name} is on GPU {first.device} and {second.name} on GPU {second.device}, but one call uses one GPU",
    ),
    # These are about `out`.
    "out_structure": (ValueError, "{place} is {out}, but the result there is {result}"),
    "out_lacks_key": (ValueError, "{place} lacks the result's key {key!r}"),
    "out_has_key": (ValueError, "{place} has the key {key!r}, which the result lacks"),
    "out_not_flat": (ValueError, "with a halo that passes the edge, each `out` that is cut by numel must be dense"),
    "out_dtype": (TypeError, _UNLIKE_RESULT + "out never implies a cast"),
    "out_device": (TypeError, _UNLIKE_RESULT + "out must be on the result's device"),
    "out_numel": (ValueError, _UNLIKE_RESULT + "the numbers of elements must match"),
    "out_shape": (ValueError, _UNLIKE_RESULT + "the shapes must match"),
}
_WORDED: dict[str, Callable[..., Exception]] = {}


def explain(rule: str, facts: dict[str, Any]) -> Exception:
    if rule in _WORDED:
        return _WORDED[rule](**facts)
    kind, text = _TEXTS[rule]
    return kind(text.format(place=format_path(facts.get("path", ("x",))), **facts))


def disagreement(subject: str, first: int, first_has: object, second: int, second_has: object) -> MismatchError:
    return MismatchError(f"ranks disagree on {subject}: rank {first} has {first_has}, rank {second} has {second_has}")


def _rule(words: Callable[..., Exception]) -> Callable[..., Exception]:
    _WORDED[words.__name__] = words
    return words


@_rule
def not_reducible(view: View, op: str) -> Exception:
    if view.dtype.kind == "opaque":
        return TypeError(f"{view.name} is {view.dtype}, which can be moved but not reduced")
    return TypeError(f"{view.name} is {view.dtype}, for which op {op!r} is not defined")


@_rule
def tiled_shape(view: View, shape: list[int], counts: list[int]) -> Exception:
    tiled = tuple(extent * count for extent, count in zip(shape, counts, strict=True))
    return ValueError(f"grad has shape {view.shape}, but tiling {tuple(shape)} by {tuple(counts)} gives {tiled}")


@_rule
def row_shapes(at: int, view: View, first: View) -> Exception:
    return ValueError(f"batch {at} has rows of shape {view.shape[1:]}, but batch 0 has {first.shape[1:]}")


@_rule
def sequence_lengths(offsets: Offsets, total: Offsets) -> Exception:
    if len(offsets) != len(total):
        return ValueError(f"x has {len(offsets) - 1} sequences, but batch 0 of like has {len(total) - 1}")
    own, expected = np.diff(offsets), np.diff(total)
    at = np.flatnonzero(own != expected)[0]
    return ValueError(f"sequence {at} of x has {own[at]} rows, but those of like's batches have {expected[at]} in all")


@_rule
def arguments_differ(name: str, ranks: tuple[int, int], first: object, second: object) -> Exception:
    return disagreement(name, ranks[0], first, ranks[1], second)


@_rule
def calls_differ(ranks: tuple[int, int], first: str, second: str) -> Exception:
    """Each text is a call's name, and then `name=value` for each argument."""
    ours, theirs = next(pair for pair in zip(first.split(), second.split(), strict=False) if pair[0] != pair[1])
    name, _, value = ours.rpartition("=")
    return arguments_differ(name or "the call", ranks, value, theirs.rpartition("=")[2])


@_rule
def nodes_differ(path: Path, ranks: tuple[int, int], first: object, second: object) -> Exception:
    subject = format_path(("", *path[1:])) or ("the tensor" if isinstance(first, View) else "the tree")
    return arguments_differ(subject, ranks, first, second)


@_rule
def keys_differ(path: Path, ranks: tuple[int, int], key: object, first_has_it: bool) -> Exception:
    has, lacks = f"the key {key_text(key)}", "no such key"
    return arguments_differ(
        f"the keys of {format_path(path)}", ranks, *((has, lacks) if first_has_it else (lacks, has))
    )


@_rule
def slices_differ(
    receiver: int, ranks: tuple[int, int], first: View, second: View, first_slice: View, second_slice: View
) -> Exception:
    subject = f"{first.name}, whose pieces for rank {receiver} must be joined"
    return arguments_differ(
        subject, ranks, f"{first} cut to {first_slice.shape}", f"{second} cut to {second_slice.shape}"
    )
