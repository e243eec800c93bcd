"""Reduces gradients in buckets while the backward pass is still running."""

import threading
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from distcomm import _native
from distcomm.errors import located
from distcomm.group.group import Group
from distcomm.group.work import Work
from distcomm.tensors.description import key_text
from distcomm.tensors.libraries import zeros_like
from distcomm.tensors.trees import outline, read_views
from distcomm.tensors.view import View


def _without_grad(tensor: Any) -> Any:
    """Parameters require grad, but only their shapes are wanted here."""
    return tensor.detach() if getattr(tensor, "requires_grad", False) else tensor


def _views(tensors: Mapping[Any, Any]) -> dict[Any, View]:
    views: dict[Any, View] = read_views(_native.Tensors(None, tensors, None), tensors, None)[0]
    for name, view in views.items():
        if not isinstance(view, View):
            raise TypeError(f"{name!r} must be one tensor, not {outline(view)}")
    return views


class GradientSync:
    """Buckets are fixed, in the reverse order of `like`, and leave strictly in that order on a group of their own."""

    def __init__(
        self,
        world: Group,
        like: Mapping[Any, Any],
        op: str = "mean",
        shard: bool = False,
        dtype: Any = None,
        bucket_size: int = 25 * 2**20,
    ) -> None:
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

    def push(self, name: Any, grad: Any) -> None:
        """Hands over one gradient. Leave it alone until `wait` returns."""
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

    def wait(self) -> dict[Any, Any]:
        """The reduced gradients or their shards; what was not pushed counts as zeros. Starts the next step."""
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
        if errors:
            raise errors[0]
        return {name: reduced[name] for name in self._like}

    def close(self) -> None:
        """Closes the private group."""
        assert self._group
        self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
