"""What counts as a tensor, and what each library needs."""

from functools import partial

import numpy as np
import pytest
from support.data import BFLOAT16, values
from support.foreign import Foreign
from support.kinds import assert_same, assert_untouched

import distcomm as dc


@pytest.mark.parametrize("number", [True, -7, 2**53 + 1, 0.1, 1 - 2j])
def test_python_numbers(number):
    same = dc.tile(number, ())
    assert (type(same), same) == (type(number), number)
    assert_same(dc.stack([number, number]), np.array([number, number]))


def test_an_integer_that_fits_no_dtype():
    with pytest.raises((TypeError, ValueError)):
        dc.tile(2**70, 2)


def test_numpy_scalars():
    for scalar in (np.float64(0.1), np.uint8(200), np.bool_(True), BFLOAT16.type(1.5)):
        assert_same(dc.tile(scalar, ()), np.array(scalar))
        assert_same(dc.stack([scalar, scalar]), np.array([scalar, scalar]))


def test_aliases_of_one_dtype_can_be_joined():
    x = [np.array([1], np.long), np.array([2], np.longlong), np.array([3], ">i8")]
    assert_same(dc.concat(x), np.array([1, 2, 3]))


def test_memory_mapped_files(tmp_path):
    x = values((5, 7))
    x.tofile(tmp_path / "x")
    mapped = np.memmap(tmp_path / "x", x.dtype, "r", shape=x.shape)
    out = np.memmap(tmp_path / "out", x.dtype, "w+", shape=(5, 14))
    assert dc.tile(mapped, 2, out=out) is out
    assert_same(np.fromfile(tmp_path / "out", x.dtype).reshape(5, 14), np.tile(x, 2))


def test_a_field_of_a_record_array():
    records = np.zeros(9, "u1,f8")
    records["f1"] = values((9,), "float64")
    assert_same(dc.tile(records["f1"], 2), np.tile(records["f1"], 2))


def test_other_dlpack_producers(kind):
    """They get NumPy arrays on the host and CuPy arrays on a GPU."""
    x = values((3, 5))
    for layout in ("dense", "transposed", "strided"):
        result = dc.tile(Foreign(kind.make(x, layout)), 2)
        assert type(result).__module__ == ("cupy" if kind.on_gpu else "numpy")
        assert_same(result, np.tile(x, 2))
        target = kind.poisoned(np.tile(x, 2), layout)
        out = Foreign(target)
        assert dc.tile(kind.make(x), 2, out=out) is out
        assert_same(target, np.tile(x, 2))


def test_bfloat16_from_another_dlpack_producer(torch_kind):
    x = values((3, 5), BFLOAT16)
    assert_same(dc.tile(Foreign(torch_kind.make(x)), 2), np.tile(x, 2))


def test_each_tensor_of_a_tree_keeps_its_kind(kind, host):
    x = values((3, 2))
    ours, theirs = dc.tile([host.make(x), kind.make(x)], 2)
    assert host.owns(ours) and kind.owns(theirs)
    assert_same([ours, theirs], [np.tile(x, 2)] * 2)


def test_lazy_views_give_their_logical_values(torch_kind):
    z = values((3, 4), "complex64")
    lazy = torch_kind.make(z).conj()
    for _ in range(2):
        assert_same(dc.tile([lazy.conj(), lazy.conj().imag], 1), [z, z.imag])
        assert_same(dc.tile([lazy, lazy.imag], 1), [z.conj(), -z.imag])


def test_a_lazy_out_is_filled_with_the_logical_values_or_refused(torch_kind):
    z = values((3, 4), "complex64")
    out = torch_kind.poisoned(z).conj()
    try:
        dc.tile(torch_kind.make(z), 1, out=out)
    except ValueError as error:
        assert "conj" in str(error)
    else:
        assert_same(out.resolve_conj(), z)


def test_tensors_that_require_grad(torch_kind):
    import torch

    x = values((3,))
    weight = torch.nn.Parameter(torch_kind.make(x))
    with torch.no_grad():
        assert_same(dc.tile(weight, 1), x)
        dc.tile(torch_kind.make(-x), 1, out=weight)
    assert_same(dc.tile(weight.detach(), 1), -x)
    for call in (lambda: dc.tile(weight, 1, out=weight.detach()), lambda: dc.tile(weight.detach(), 1, out=weight)):
        with pytest.raises(
            ValueError, match=r"no_grad.*detach.*torch\.distributed|detach.*no_grad.*torch\.distributed"
        ):
            call()


def test_writing_out_bumps_its_version(torch_kind):
    x, out = torch_kind.make([values((3,)), values((3,))])
    step = dc.Pipeline().tile(1).bind(x, out=out)
    for write in (lambda: dc.tile(x, 1, out=out), lambda: dc.tile(x, 1, out=out), step, step):
        before = x._version, out._version
        write()
        assert x._version == before[0] and out._version > before[1]


def test_inference_mode(torch_kind):
    import torch

    x = values((3,))
    with torch.inference_mode():
        assert_same(dc.tile(torch_kind.make(x), 1, out=torch_kind.poisoned(x)), x)


def test_storage_stays_resizable(torch_kind):
    """FSDP2 frees and regrows the storage of tensors that it has communicated."""
    x = torch_kind.make(values((3,))).clone()
    tail = x[1:]
    for tensor in (dc.tile(x, 1), x):
        tensor.untyped_storage().resize_(0)
        assert tensor.untyped_storage().nbytes() == 0
    for freed in (x, tail):
        with pytest.raises(ValueError, match="storage has been freed"):
            dc.tile(freed, 1)


def test_pytorch_tensors_without_plain_memory_are_refused():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    unusual = torch.eye(3).to_sparse(), torch.empty(3, device="meta"), torch.empty(3, dtype=torch.bits8)
    dc.tile(torch.ones(3, dtype=torch.uint8), 2)
    for tensor in (*unusual, torch._efficientzerotensor(3), torch.ones(3, dtype=torch.uint8).view(torch.uint4)):
        with pytest.raises((TypeError, ValueError)):
            dc.tile(tensor, 2)


def test_storage_that_is_too_small_for_the_shape(torch_kind):
    """Each call is first made on a whole tensor, so that a plan is ready."""
    for view in (lambda x: x, lambda x: x[60:], lambda x: x[::9], lambda x: x.reshape(10, 10).T):
        x = torch_kind.make(values((100,))).clone()
        shrunk, whole = view(x), view(x.clone())
        calls = [partial(dc.tile, shrunk, 1), partial(dc.tile, whole, 1, out=shrunk), dc.Pipeline().bind(shrunk)]
        for call in calls:
            call()
        x.untyped_storage().resize_(399)
        for call in calls:
            with pytest.raises(ValueError, match="need 400 bytes, but its storage has only 399"):
                call()
    assert_same(dc.tile(x[:0], 1), values((0,)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracers_are_refused():
    """They would record the allocation of the result, and give uninitialised memory on replay."""
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    x, out = torch.ones(3), torch.ones(3)
    for call in (lambda x: dc.tile(x, 1) + 1, lambda x: dc.tile(x, 1, out=out) + 1):
        call(x)
        for trace in (partial(torch.jit.trace, call), make_fx(call), make_fx(call, pre_dispatch=True)):
            with pytest.raises(TypeError, match="outside the traced function"):
                trace(x)
        with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(TypeError, match="FakeTensorMode"):
            call(x)


def test_modes_that_only_watch_are_no_obstacle():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False):
        assert dc.tile(torch.ones(1), 2).tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_dual_tensors_are_refused(torch_kind):
    from torch.autograd import forward_ad

    x = torch_kind.make(values((3,))).clone()
    with forward_ad.dual_level():
        assert_same(dc.tile(x, 1, out=dc.tile(x, 1)), values((3,)))
        dual = forward_ad.make_dual(x.clone(), x.clone())
        for call in (lambda: dc.tile(dual, 1), lambda: dc.tile(x, 1, out=dual)):
            with pytest.raises(ValueError, match="tangent"):
                call()


@pytest.mark.parametrize(
    ("export", "reason"),
    [({"flags": 1}, "read-only"), ({"flags": 2}, "a copy"), ({"versioned": False}, "DLPack 1.0")],
    ids=str,
)
def test_dlpack_memory_that_may_be_read_but_not_written(device_kind, export, reason):
    x = values((3,))
    assert_same(dc.tile(Foreign(device_kind.make(x), **export), 1), x)
    target = device_kind.poisoned(x)
    dc.tile(device_kind.make(x), 1, out=Foreign(device_kind.poisoned(x)))
    with pytest.raises(ValueError, match=f"out.*{reason}"):
        dc.tile(device_kind.make(x), 1, out=Foreign(target, **export))
    assert_untouched(target)


def test_another_major_version_of_dlpack(device_kind):
    with pytest.raises(ValueError, match="version 2 of DLPack"):
        dc.tile(Foreign(device_kind.make(values((3,))), major=2), 1)
