"""What is particular to NumPy, CuPy and PyTorch. The last two are imported only once their tensors show up."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np

from distcomm import _native
from distcomm.dtypes import find_dtype
from distcomm.errors import DistcommError
from distcomm.tensors.dlpack import host_array
from distcomm.tensors.view import HOST, MAX_DIMS, Path, Shape, View

_DLPACK_HOST, _DLPACK_CUDA = (1, 3), (2, 13)  # each with its pinned or managed variant


@cache
def load_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise DistcommError(f"GPU tensors need CuPy: install distcomm's extra cuda12 or cuda13 ({error})") from None
    _native.know_cupy(cupy_sample(cupy))
    return cupy


def cupy_sample(cupy: Any) -> Any:
    """An array whose fields can be told apart by their values. Its memory and its device do not exist."""
    memory = cupy.cuda.UnownedMemory(0x5EED_0000_1000, 1 << 20, None, device_id=77)
    return cupy.ndarray((3, 5, 7, 11, 13), np.float32, cupy.cuda.MemoryPointer(memory, 0))


@cache
def load_torch() -> Any:
    import torch

    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        raise TypeError(f"PyTorch tensors need PyTorch 2.11 or later, not {torch.__version__}")
    _native.know_torch(torch.Tensor, torch.nn.Parameter, torch.is_grad_enabled)
    return torch


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_torch(value: object) -> bool:
    return _is_instance(value, "torch", "Tensor")


def is_number(value: object) -> bool:
    return isinstance(value, int | float | complex) and not isinstance(value, np.generic)


def adapt(value: Any, writing: bool) -> Any:
    """The array that stands in for a leaf which the compiled reader does not take as it is."""
    if _is_instance(value, "numpy.ma", "MaskedArray"):
        raise TypeError("a masked array would lose its mask; pass its `data` and `mask`")
    if isinstance(value, np.ndarray):
        return value
    if is_number(value) or (isinstance(value, np.generic) and not isinstance(value, str | bytes)):
        if writing:
            raise TypeError(f"the scalar {value!r} cannot be written to; use a 0-d array")
        if is_number(value) and isinstance(value, int) and not isinstance(value, bool):
            if not -(1 << 63) <= value < 1 << 63:
                raise ValueError(f"an int of {value.bit_length()} bits does not fit int64")
            return np.array(value, np.int64)
        return np.array(value)
    if _is_instance(value, "cupy", "ndarray"):
        load_cupy()
        return value
    if is_torch(value):
        return _adapt_torch(value, writing)
    if hasattr(value, "__dlpack__") and not isinstance(value, type):
        device_type, _ = value.__dlpack_device__()
        if device_type not in _DLPACK_HOST + _DLPACK_CUDA:
            raise TypeError(f"DLPack device type {device_type!r} is neither the host nor a CUDA GPU")
        return host_array(value) if device_type in _DLPACK_HOST else load_cupy().from_dlpack(value)
    raise TypeError(f"a {type(value).__name__} is neither a tensor, nor None, nor a list, tuple or dict of them")


def _adapt_torch(tensor: Any, writing: bool) -> Any:
    torch = load_torch()
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "this tensor requires grad, and the call would cut it off from autograd; "
            "use torch.no_grad(), pass tensor.detach(), or use the torch.distributed backend"
        )
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"a {type(tensor).__name__} has no memory of its own; pass the plain tensor that it wraps")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.device.type not in ("cpu", "cuda"):
        raise TypeError(f"a {tensor.layout} tensor on {tensor.device} is not a strided tensor on the CPU or on CUDA")
    find_dtype(tensor.dtype)
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError("this tensor's storage has been freed")
    if tensor.numel() and not tensor.data_ptr():
        raise ValueError("this tensor has no memory behind it; pass a clone")
    if tensor.is_conj() or tensor.is_neg():
        if writing:
            raise ValueError("a lazily conjugated or negated view cannot be written to; pass the tensor that it views")
        return tensor.resolve_conj().resolve_neg()
    return tensor


def view_of(array: Any, path: Path, slot: int) -> View:
    """Describes an array that the compiled reader took."""
    dtype, shape = find_dtype(array.dtype), tuple(array.shape)
    if len(shape) > MAX_DIMS:
        raise ValueError(f"it has {len(shape)} dimensions; the limit is {MAX_DIMS}")
    if isinstance(array, np.ndarray):
        swapped = not array.dtype.isnative
        return View(dtype, shape, "numpy", HOST, path, slot=slot, strides=array.strides, swapped=swapped)
    if _is_instance(array, "cupy", "ndarray"):
        if not array.dtype.isnative:
            raise TypeError(f"dtype {array.dtype} is byte-swapped, which a GPU tensor cannot be")
        return View(dtype, shape, "cupy", array.device.id, path, slot=slot, strides=array.strides)
    if not (array.is_cpu or array.is_cuda):
        raise TypeError(f"it is on {array.device}, not on the CPU or on CUDA")
    strides = tuple(stride * dtype.size for stride in array.stride())
    return View(dtype, shape, "torch", array.get_device(), path, slot=slot, strides=strides)


def empty_and_dtype(view: View) -> tuple[Callable[[Shape, Any], Any], Any]:
    """What makes new dense arrays of `view`'s kind, and the dtype to give it. CuPy's go on the current device."""
    if view.library == "torch":
        torch = load_torch()
        device = torch.device("cpu") if view.device == HOST else torch.device("cuda", view.device)
        return lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device), getattr(torch, view.dtype.name)
    return np.empty if view.device == HOST else load_cupy().empty, view.dtype.numpy


def allocator(view: View) -> Callable[[], Any]:
    empty, dtype = empty_and_dtype(view)
    return partial(empty, view.shape, dtype)


def zeros_like(view: View) -> Any:
    """A tensor of zeros like `view` that takes the memory of one element."""
    if view.library == "torch":
        return allocator(view.result(()))().zero_().expand(view.shape)
    if view.device == HOST:
        return np.broadcast_to(np.zeros((), view.dtype.numpy), view.shape)
    cupy = load_cupy()
    with cupy.cuda.Device(view.device):
        return cupy.broadcast_to(cupy.zeros((), view.dtype.numpy), view.shape)


def callers_grad_mode() -> Callable[[], AbstractContextManager[Any]]:
    """PyTorch's grad mode is per thread. The context that this makes gives another thread this one's."""
    if not load_torch.cache_info().currsize:
        return nullcontext
    return partial(load_torch().set_grad_enabled, load_torch().is_grad_enabled())


def mark_written(tensors: list[Any]) -> None:
    """Tells autograd that these PyTorch tensors have changed."""
    load_torch().autograd.graph.increment_version(tensors)
