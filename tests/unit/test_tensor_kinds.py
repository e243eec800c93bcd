"""What counts as a tensor, and what each library needs."""

import numpy as np
import pytest
from support.data import BFLOAT16, values
from support.foreign import Foreign
from support.kinds import assert_same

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
    for call in (lambda: dc.tile(weight, 1), lambda: dc.tile(weight.detach(), 1, out=weight)):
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
