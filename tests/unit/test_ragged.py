import numpy as np
import pytest
from support import model
from support.data import batch, values
from support.kernels import check_kernel
from support.kinds import MIXED, assert_same

import distcomm as dc


def test_attributes(kind):
    rows = values((6, 2))
    for ragged in (dc.Ragged(kind.make(rows), [0, 2, 2, 6]), dc.Ragged.from_lengths(kind.make(rows), [2, 0, 4])):
        assert kind.owns(ragged.values)
        assert type(ragged.offsets) is type(ragged.lengths) is np.ndarray
        assert_same(
            [ragged.values, ragged.offsets, ragged.lengths], [rows, np.array([0, 2, 2, 6]), np.array([2, 0, 4])]
        )
        assert len(ragged) == 3
        assert_same([ragged[0], ragged[1], ragged[-1]], [rows[:2], rows[2:2], rows[2:]])
        assert_same(list(ragged), [rows[:2], rows[2:2], rows[2:]])
        for index in (3, -4):
            with pytest.raises(IndexError):
                ragged[index]


def test_offsets_of_any_integer_kind(kind):
    ragged = dc.Ragged(kind.make(values((3,))), kind.make(np.array([0, 1, 3], "int32"), "strided"))
    assert_same(ragged.offsets, np.array([0, 1, 3]))


def test_no_sequences():
    assert len(dc.Ragged(values((0, 2)), [0])) == len(dc.Ragged.from_lengths(values((0, 2)), [])) == 0


def test_the_callers_offsets_are_not_shared():
    offsets = np.array([0, 1, 3])
    ragged = dc.Ragged(values((3,)), offsets)
    dc.concat([dc.Ragged(values((3,)), [0, 2, 3])], out=ragged)
    assert offsets.tolist() == [0, 1, 3]


@pytest.mark.parametrize("offsets", [[], [1, 4], [0, 3], [0, 5], [0, 3, 2, 4], [0, -1, 4], [[0, 4]]], ids=str)
def test_bad_offsets(offsets):
    with pytest.raises(ValueError, match="offsets"):
        dc.Ragged(values((4, 2)), offsets)


def test_other_bad_arguments():
    for lengths in ([1, 2], [5, -1], [2**63 - 1, 2**63 - 1, 6]):
        with pytest.raises(ValueError):
            dc.Ragged.from_lengths(values((4,)), lengths)
    for rows, offsets in ((values((4,)), [0, 1.5, 4]), (values(()), [0])):
        with pytest.raises((TypeError, ValueError)):
            dc.Ragged(rows, offsets)


def test_sequence_concat_by_example():
    a, b = dc.Ragged(np.array([1, 2, 3]), [0, 2, 2, 3]), dc.Ragged(np.array([7, 8, 9]), [0, 1, 1, 3])
    joined = dc.sequence_concat([a, b])
    assert (joined.values.tolist(), joined.offsets.tolist()) == ([1, 2, 7, 3, 8, 9], [0, 3, 3, 6])


def test_sequence_kernels_in_every_dtype_and_layout(kind):
    for dtype in kind.dtypes:
        batches = [batch(n, (2, 3), dtype, i) for i, n in enumerate(([2, 0, 0, 3], [1, 0, 4, 0], [0, 0, 0, 0]))]
        like, joined, layouts = kind.make(batches), model.sequence_concat(batches), (*kind.layouts, MIXED)
        check_kernel(kind, "sequence_concat", batches, layouts=layouts)
        kind.verify(lambda x, like=like, **out: dc.sequence_split(x, like, **out), joined, batches, layouts)


def test_sequence_split_uses_only_the_offsets_of_like(host):
    like = [batch([2, 1], (), "int8"), batch([0, 3], (), "int8")]
    grad = batch([2, 4], (5,))
    assert_same(dc.sequence_split(host.make(grad), host.make(like)), model.sequence_split(grad, like))


def test_concat_and_split_act_on_sequences(kind):
    batches = [batch([2, 0, 3], seed=1), batch([], seed=2), batch([0, 4, 1], seed=3)]
    check_kernel(kind, "concat", batches)
    for sections in (1, 2, 6, [1, 0, -1, 2]):
        check_kernel(kind, "split", model.concat(batches), sections)


def test_new_offsets_with_the_same_shapes(device_kind):
    for first, second in (([1, 3], [2, 2]), ([4, 0], [1, 3]), ([1, 3], [2, 2])):
        batches = [batch(first, seed=1), batch(second, seed=2)]
        check_kernel(device_kind, "sequence_concat", batches, layouts=("dense",))
        check_kernel(device_kind, "split", batches[0], 2, layouts=("dense",))


@pytest.mark.parametrize(
    ("error", "odd"),
    [(ValueError, batch([1, 1, 1])), (ValueError, batch([1, 1], (4,))), (TypeError, batch([1, 1], dtype="int32"))],
    ids=["sequence count", "row shape", "dtype"],
)
def test_an_error_says_which_batch(host, error, odd):
    with pytest.raises(error, match=r"sequence_concat.*(batch 5|\[5\])"):
        dc.sequence_concat(host.make([batch([1, 2])] * 5 + [odd]))


def test_refusals(host):
    ragged, other = host.make([batch([1, 2]), batch([2, 1])])
    for call in (
        lambda: dc.sequence_concat([]),
        lambda: dc.sequence_concat([ragged, ragged.values]),
        lambda: dc.sequence_concat([ragged], out=host.poisoned(batch([1, 1]))),
        lambda: dc.sequence_split(ragged, [other]),
        lambda: dc.sequence_split(ragged, [ragged, ragged]),
        lambda: dc.concat([ragged, ragged], axis=1),
        lambda: dc.concat([ragged, ragged.values]),
        lambda: dc.split(ragged, 3),
        lambda: dc.split(ragged, 1, axis=1),
        lambda: dc.stack([ragged, ragged]),
        lambda: dc.tile(ragged, 2),
    ):
        with pytest.raises((ValueError, TypeError)):
            call()
