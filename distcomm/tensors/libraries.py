"""What is particular to NumPy, CuPy and PyTorch. The last two are imported only once their tensors show up."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np

import distcomm._native as _native
from distcomm.dtypes import DType, find_dtype
from distcomm.errors import DistcommError, IntegerOverflow, RequiresGrad
from distcomm.tensors import containers, dlpack
from distcomm.tensors.containers import is_instance
from distcomm.tensors.gpu_memory import used_on_current_stream
from distcomm.tensors.view import HOST, Library, Number, Shape, View

_LARGE_INT = 1 << 40  # Smaller ints cannot overflow in a sum over 2^23 ranks.


@cache
def load_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise DistcommError(f"GPU tensors need CuPy: install distcomm's extra cuda12 or cuda13 ({error})") from None
    if int(cupy.__version__.partition(".")[0]) < 14:
        raise DistcommError(f"GPU tensors need CuPy 14 or later, not {cupy.__version__}")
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
    forward_ad, dispatch, is_tracing = torch.autograd.forward_ad, torch.utils._python_dispatch, torch._C._is_tracing

    def may_be_recording() -> bool:
        """Each call asks this once. If it is true, `_adapt_torch` looks at every tensor."""
        return bool(forward_ad._current_level >= 0 or dispatch._is_in_torch_dispatch_mode or is_tracing())

    _native.know_torch(torch, may_be_recording)
    return torch


def check_not_traced() -> None:
    """A tracer would record the allocation of a result, but not the copy that fills it."""
    torch = load_torch()
    tracer = "torch.jit.trace" if torch._C._is_tracing() else None
    if torch.utils._python_dispatch.is_in_torch_dispatch_mode():
        keys = torch._C._TorchDispatchModeKey
        if torch._C._get_dispatch_mode(keys.PROXY) or torch._ops._get_dispatch_mode_pre_dispatch(keys.PROXY):
            tracer = "make_fx or torch.export"
        elif torch._C._get_dispatch_mode(keys.FAKE):
            tracer = "FakeTensorMode"
    if tracer:
        raise TypeError(f"{tracer} cannot see what this call does; make the call outside the traced function")


def is_torch(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_number(value: object) -> bool:
    return isinstance(value, int | float | complex) and not isinstance(value, np.generic)


def number_kind(value: object) -> Number:
    """It is part of a plan's key, so a call with a large int gets a plan that checks for overflow."""
    if isinstance(value, bool):
        return Number.BOOL
    if isinstance(value, int):
        return Number.INT if abs(value) < _LARGE_INT else Number.LARGE_INT
    if not is_number(value):
        return Number.NONE
    return Number.FLOAT if isinstance(value, float) else Number.COMPLEX


def adapt(value: Any, writing: bool) -> Any:
    """The array or opened container that stands in for what the compiled reader does not take as it is."""
    if is_instance(value, "numpy.ma", "MaskedArray"):
        raise TypeError("a masked array would lose its mask; pass its `data` and `mask`")
    if isinstance(value, np.ndarray):
        return value
    if is_number(value) or (isinstance(value, np.generic) and not isinstance(value, str | bytes)):
        if writing:
            raise TypeError(f"the scalar {value!r} cannot be written to; use a 0-d array")
        if is_number(value) and isinstance(value, int) and not isinstance(value, bool):
            if not -(1 << 63) <= value < 1 << 63:
                raise IntegerOverflow(f"an int of {value.bit_length()} bits does not fit int64")
            return np.array(value, np.int64)
        return np.array(value)
    if is_instance(value, "cupy", "ndarray"):
        load_cupy()
        return value
    if is_torch(value):
        return _adapt_torch(value, writing)
    if hasattr(value, "__dlpack__") and not isinstance(value, type):
        if not dlpack.is_on_gpu(value):
            return dlpack.host_array(value, writing)
        array = load_cupy().from_dlpack(dlpack.Checked(value, writing))
        used_on_current_stream(array)  # The producer's allocator knows nothing of CuPy's stream.
        return array
    if container := containers.opened(value):
        return container
    raise containers.not_a_tree(value)


def _adapt_torch(tensor: Any, writing: bool) -> Any:
    torch = load_torch()
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RequiresGrad(
            "this tensor requires grad, but this call, this op, `out=` or `async_op=` cannot record gradients; "
            "use torch.no_grad(), pass tensor.detach(), or use the torch.distributed backend"
        )
    check_not_traced()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"a {type(tensor).__name__} has no memory of its own; pass the plain tensor that it wraps")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.device.type not in ("cpu", "cuda"):
        raise TypeError(f"a {tensor.layout} tensor on {tensor.device} is not a strided tensor on the CPU or on CUDA")
    find_dtype(tensor.dtype)
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise ValueError("this is a dual tensor, and the call would lose its tangent; pass what unpack_dual gives")
    if tensor.numel():
        _check_storage(tensor)
    if tensor.is_conj() or tensor.is_neg():
        if writing:
            raise ValueError("a lazily conjugated or negated view cannot be written to; pass the tensor that it views")
        return tensor.resolve_conj().resolve_neg()
    return tensor


def _check_storage(tensor: Any) -> None:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((extent - 1) * stride for extent, stride in steps)
    needed, held = (last + 1) * find_dtype(tensor.dtype).size, tensor.untyped_storage().nbytes()
    if not held:
        raise ValueError("this tensor's storage has been freed")
    if held < needed:
        raise ValueError(f"this tensor's shape and strides need {needed:,} bytes, but its storage has only {held:,}")
    if not tensor.data_ptr():
        raise ValueError("this tensor has no memory behind it; pass a clone")


def allocator(library: int, device: int, dtype: DType) -> tuple[Callable[[Shape, Any], Any], Any]:
    """What makes new dense arrays of that kind, and the dtype to give it. CuPy's go on the current device."""
    if library == Library.TORCH:
        torch = load_torch()
        place = torch.device("cpu") if device == HOST else torch.device("cuda", device)
        return lambda shape, dtype: torch.empty(shape, dtype=dtype, device=place), getattr(torch, dtype.name)
    return np.empty if device == HOST else load_cupy().empty, dtype.numpy


def zeros_like(view: View) -> Any:
    """A tensor of zeros like `view` that takes the memory of one element."""
    if view.library == Library.TORCH:
        empty, dtype = allocator(view.library, view.device, view.dtype)
        return empty((), dtype).zero_().expand(view.shape)
    if view.device == HOST:
        return np.broadcast_to(np.zeros((), view.dtype.numpy), view.shape)
    cupy = load_cupy()
    with cupy.cuda.Device(view.device):
        return cupy.broadcast_to(cupy.zeros((), view.dtype.numpy), view.shape)


def without_grad() -> AbstractContextManager[Any]:
    return sys.modules["torch"].no_grad() if "torch" in sys.modules else nullcontext()


def callers_grad_mode() -> Callable[[], AbstractContextManager[Any]]:
    """PyTorch's grad mode is per thread. The context that this makes gives another thread this one's."""
    if not load_torch.cache_info().currsize:
        return nullcontext
    return partial(load_torch().set_grad_enabled, load_torch().is_grad_enabled())


def mark_written(tensors: list[Any]) -> None:
    """Tells autograd that these PyTorch tensors have changed."""
    load_torch().autograd.graph.increment_version(tensors)
