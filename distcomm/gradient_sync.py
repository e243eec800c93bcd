"""Reduces gradients in buckets while the backward pass is still running."""

import threading
from collections.abc import Mapping
from itertools import compress
from typing import Any, Self

import numpy as np

import distcomm._native as _native
from distcomm.errors import located
from distcomm.group.group import Group
from distcomm.public import public
from distcomm.runtime.autograd import requires_grad
from distcomm.runtime.work import Work
from distcomm.tensors.keys import key_text
from distcomm.tensors.libraries import zeros_like
from distcomm.tensors.trees import check_read
from distcomm.tensors.view import View


def _without_grad(tensor: Any) -> Any:
    """Parameters require grad, but only their shapes are wanted here."""
    return tensor.detach() if requires_grad(tensor) else tensor


def _views(tensors: Mapping[Any, Any]) -> dict[Any, View]:
    read = _native.Tensors(None, tensors, None)
    check_read(read)
    for name, tensor in tensors.items():
        if tensor is None or isinstance(tensor, list | tuple | dict):
            found = "None" if tensor is None else f"a {type(tensor).__name__}"
            raise TypeError(f"{name!r} must be one tensor, not {found}")
    return dict(zip(tensors, read.views(), strict=True))


class GradientSync:
    """Buckets are fixed, in the reverse order of `like`, and leave strictly in that order on a group of their own."""

    @public(
        world="a `Group`",
        like="a flat dict of tensors with the gradients' shapes, dtypes and devices, in the order of the forward pass",
        shard="True gives each rank only its by-numel shard of each gradient",
        bucket_size="the most bytes in a bucket, unless one tensor has more",
    )
    def __init__(
        self,
        world: Group,
        like: Mapping[Any, Any],
        op: str = "mean",
        shard: bool = False,
        dtype: Any = None,
        bucket_size: int = 25 * 2**20,
    ) -> None:
        """Makes a private group for the buckets. All ranks must call it together.

        >>> sync = dc.GradientSync(world, like={"w": np.zeros(4)}, op="sum", shard=True)
        """
        if not isinstance(world, Group):
            raise TypeError(f"GradientSync: world must be a Group, not {type(world).__name__}")
        self._like: dict[Any, View] = {}

        def checked_like() -> Any:
            if not isinstance(like, Mapping):
                raise TypeError(f"like must be a dict of tensors, not {type(like).__name__}")
            tensors = {name: _without_grad(tensor) for name, tensor in like.items()}
            self._like = _views(tensors)
            return tensors

        world._calls.converted((("GradientSync", op, shard, dtype, bucket_size),), checked_like, lambda _: None, False)
        self._op, self._shard, self._dtype = op, shard, dtype
        self._buckets = self._fill_buckets(world, bucket_size)
        self._names = [name for bucket in self._buckets for name in bucket]  # in the same order on all ranks
        self._pushed_anywhere: Work | None = None
        self._group = world.split(0)
        self._lock = threading.Lock()  # autograd runs hooks on a thread per device
        self._pushed: dict[Any, Any] = {}
        self._sent: list[Work] = []
        self._ready = 0  # names at the head of the next bucket that have been pushed

    def _fill_buckets(self, world: Group, bucket_size: int) -> list[list[Any]]:
        """In rank 0's order, since dicts match by key whatever their order."""
        by_text = {key_text(name): name for name in self._like}
        texts = sorted(by_text)
        order = world.broadcast(np.argsort(np.array(list(by_text), object)).argsort())  # each name's place in `texts`
        buckets: list[list[Any]] = []
        room = 0
        for name in (by_text[texts[place]] for place in reversed(order)):
            if not buckets or self._like[name].nbytes > room:
                buckets.append([])
                room = bucket_size
            buckets[-1].append(name)
            room -= self._like[name].nbytes
        return buckets

    @public(name="a key of `like`, at most once a step", grad="a tensor like the one under that key")
    def push(self, name: Any, grad: Any) -> None:
        """Hands over one gradient. Leave it alone until `wait` returns.

        >>> sync = dc.GradientSync(world, like={"w": np.zeros(1)})
        >>> sync.push("w", np.ones(1))
        >>> sync.wait()
        {'w': array([1.])}
        """
        try:
            if name not in self._like:
                raise ValueError(f"{name!r} is not among the names of like")
            if name in self._pushed:
                raise ValueError(f"{name!r} was pushed twice in one step")
            like, view = self._like[name], _views({name: grad})[name]
            if (view.shape, view.dtype, view.device) != (like.shape, like.dtype, like.device):
                raise (ValueError if view.shape != like.shape else TypeError)(
                    f"{name!r} is {view}, but like has {like}"
                )
        except (ValueError, TypeError) as error:
            raise located(error, "GradientSync.push") from None
        with self._lock:
            self._pushed[name] = grad
            self._send_full_buckets()

    def _send_full_buckets(self) -> None:
        while len(self._sent) < len(self._buckets):
            bucket = self._buckets[len(self._sent)]
            while self._ready < len(bucket) and bucket[self._ready] in self._pushed:
                self._ready += 1
            if self._ready < len(bucket):
                return
            self._send(bucket)

    def _send(self, bucket: list[Any]) -> None:
        assert self._group
        grads = {name: self._pushed[name] if name in self._pushed else zeros_like(self._like[name]) for name in bucket}
        if self._shard:
            self._sent.append(self._group.reduce_scatter(grads, self._op, axis=None, dtype=self._dtype, async_op=True))
        else:
            self._sent.append(self._group.all_reduce(grads, self._op, dtype=self._dtype, async_op=True))
        self._ready = 0
        if len(self._sent) == len(self._buckets):  # Nothing can be pushed after the last bucket has left.
            pushed = np.array([name in self._pushed for name in self._names])
            self._pushed_anywhere = self._group.all_reduce(pushed, "max", async_op=True)

    @public()
    def wait(self) -> dict[Any, Any]:
        """The reduced gradients or their shards. Starts the next step.

        A gradient that no rank pushed is None, so that an optimiser leaves its weight alone. If only some ranks pushed
        it, the others count as zeros.

        >>> sync = dc.GradientSync(world, like={"used": np.zeros(1), "frozen": np.zeros(1)})
        >>> sync.push("used", np.full(1, float(world.rank)))
        >>> sync.wait()
        {'used': array([0.5]), 'frozen': None}
        """
        for bucket in self._buckets[len(self._sent) :]:
            self._send(bucket)
        sent, self._sent, self._pushed = self._sent, [], {}
        reduced: dict[Any, Any] = {}
        errors = []
        for work in sent:
            try:
                reduced |= work.wait()
            except Exception as error:
                errors.append(error)
        try:
            used = set(compress(self._names, self._pushed_anywhere.wait())) if self._pushed_anywhere else set()
        except Exception as error:
            errors.append(error)
        if errors:
            raise errors[0]
        return {name: reduced[name] if name in used else None for name in self._like}

    @public()
    def close(self) -> None:
        """Closes the private group.

        >>> dc.GradientSync(world, like={}).close()
        """
        assert self._group
        self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
