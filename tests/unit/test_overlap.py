"""`out` may overlap the input; two `out` tensors may not, unless they are tied."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data import values
from support.kinds import assert_same, assert_untouched

import distcomm as dc

N = 50_000
# name: (the kernel, on views of a buffer; the view that it writes)
OVERLAPS = {
    "exactly the input": (lambda lib, b, **out: lib.concat([b], **out), lambda b: b),
    "shifted up": (lambda lib, b, **out: lib.concat([b[:-3]], **out), lambda b: b[3:]),
    "shifted down": (lambda lib, b, **out: lib.concat([b[3:]], **out), lambda b: b[:-3]),
    "halves swapped": (lambda lib, b, **out: lib.concat([b[N // 2 :], b[: N // 2]], **out), lambda b: b),
    "transposed": (
        lambda lib, b, **out: lib.concat([b[:40000].reshape(200, 200).T], **out),
        lambda b: b[:40000].reshape(200, 200),
    ),
    "interleaved": (lambda lib, b, **out: lib.stack([b[: N // 2], b[N // 2 :]], 1, **out), lambda b: b.reshape(-1, 2)),
    "tiled": (lambda lib, b, **out: lib.tile(b[5 : 5 + N // 4], 4, **out), lambda b: b),
    "repeated": (lambda lib, b, **out: lib.repeat(b[: N // 2], 2, 0, **out), lambda b: b),
}


@pytest.mark.parametrize("case", OVERLAPS)
def test_out_overlaps_the_input(kind, case):
    kernel, target = OVERLAPS[case]
    expected = values((N,))
    buffer = kind.make(expected)
    kernel(dc, buffer, out=target(buffer))
    target(expected)[...] = kernel(np, expected)
    assert_same(buffer, expected)


def test_outs_overlap_other_tensors_of_the_tree(kind):
    a, b = values((N,), seed=1), values((N,), seed=2)
    x = kind.make([a, b])
    dc.tile(x, 1, out=x[::-1])
    assert_same(x, [b, a])


def test_tile_grad_into_one_of_the_copies(kind):
    grad = values((3, N))
    x = kind.make(grad)
    assert_same(dc.tile_grad(x, (1, N), (3, 1), out=x[2:]), (grad[0] + grad[1] + grad[2])[None])


def test_overlap_is_looked_for_on_every_call():
    """The shapes and strides stay the same, so a cached plan applies; only the addresses tell."""
    x = values((2 * N,))
    for start in (N, 3, N, 0, 1):
        buffer = x.copy()
        assert_same(dc.concat([buffer[: N // 2], buffer[N // 2 : N]], out=buffer[start : start + N]), x[:N])
    dc.split(x[:8], 2, out=[buffer[:4], buffer[4:8]])
    with pytest.raises(ValueError, match="overlap"):
        dc.split(x[:8], 2, out=[buffer[:4], buffer[3:7]])


VIEWS = st.tuples(st.integers(40, 80), st.sampled_from([1, 2, 3, -1, -2]))


@given(VIEWS, VIEWS, VIEWS)
def test_any_views_of_one_buffer(first, second, target):
    def view(buffer, where, length):
        return buffer[where[0] :: where[1]][:length]

    buffer = values((160,))
    expected = buffer.copy()
    view(expected, target, 20)[...] = np.concatenate([view(buffer, first, 10), view(buffer, second, 10)])
    dc.concat([view(buffer, first, 10), view(buffer, second, 10)], out=view(buffer, target, 20))
    assert_same(buffer, expected)


def test_overlapping_outs_are_refused(kind):
    x = kind.make([values((4, 4)), values((4, 4))])
    buffer = kind.poisoned(values((8, 4)))
    for out in ([buffer[:4], buffer[3:7]], [buffer[:4], buffer[:4].T], [buffer[:4], buffer[::2]]):
        with pytest.raises(ValueError, match="overlap"):
            dc.tile(x, 1, out=out)
    assert_untouched(buffer)


def test_an_out_that_overlaps_itself_is_refused():
    for strides in ((0, 4), (4, 4)):
        out = np.lib.stride_tricks.as_strided(np.zeros(16, "float32"), (4, 4), strides)
        with pytest.raises(ValueError, match=r"overlap|broadcast"):
            dc.tile(values((4, 4)), 1, out=out)


def test_outs_that_interleave_do_not_overlap(kind):
    x = values((3, 50))
    matrix = kind.poisoned(x.T)
    dc.unstack(kind.make(x), out=[matrix[:, column] for column in range(3)])
    assert_same(matrix, x.T)
    dc.split(kind.make(x.T[::-1]), [2, 1], 1, out=[matrix[:, :2], matrix[:, 2:]])
    assert_same(matrix, x.T[::-1])


def test_tied_outs(kind):
    x = values((4, 3))
    given, shared = kind.make(x), kind.poisoned(np.tile(x, 2))
    dc.tile({"embed": given, "head": given}, 2, out={"embed": shared, "head": shared[:]})
    assert_same(shared, np.tile(x, 2))


def test_tied_outs_of_separate_inputs(kind):
    """Equal results are accepted; a single bit of difference is not, wherever it lies."""
    x = values((4, 3))
    for layout in ("dense", "strided", "transposed"):
        shared = kind.poisoned(x, layout)
        dc.unstack(kind.make(np.stack([x, x, x])), out=[shared] * 3)
        assert_same(shared, x)
        for at in ((1, 0, 0), (2, 3, 2)):
            stacked = np.stack([x, x, x])
            stacked.view(np.uint32)[at] ^= 1
            with pytest.raises(ValueError, match=rf"unstack: out\[0\] and out\[{at[0]}\].*results differ"):
                dc.unstack(kind.make(stacked), out=[shared] * 3)


def test_parts_of_one_input_are_not_tied(kind):
    x, shared = kind.make(values((2, 3))), kind.poisoned(values((1, 3)))
    with pytest.raises(ValueError, match="results differ"):
        dc.split(x, 2, out=[shared, shared])


def test_a_bound_step_compares_its_tied_outs_on_every_run(kind):
    first, second, shared = kind.make([np.ones(3), np.ones(3), np.zeros(6)])
    step = dc.Pipeline().tile(2).bind([first, second], out=[shared, shared])
    assert_same(step()[1], np.ones(6))
    second[...] = 2
    for run in (step, lambda: step(async_op=True).wait()):
        with pytest.raises(ValueError, match="results differ"):
            run()


def test_one_ragged_for_results_with_other_offsets():
    out = dc.Ragged(np.zeros(2), [0, 1, 2])
    with pytest.raises(ValueError, match="offsets differ"):
        dc.split(dc.Ragged(np.ones(4), [0, 2, 2, 3, 4]), 2, out=[out, out])
