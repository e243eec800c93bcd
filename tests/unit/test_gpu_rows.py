"""The arithmetic of the GPU's tables, which needs no GPU."""

import struct

from hypothesis import given
from hypothesis import strategies as st

from distcomm import _native

LIMIT = 1 << 31
extents = st.integers(2, LIMIT - 1) | st.integers(2, 40) | st.builds(lambda n: (1 << n) + 1, st.integers(0, 30))
strides = st.integers(-LIMIT, LIMIT)


@given(extents, st.integers(0, LIMIT - 1), strides, strides)
def test_a_turn_divides_and_steps_as_the_two_axes_do(extent, drawn, inner, outer):
    turn = _native.gpu_walk([(2, outer, 0), (extent, inner, 0)])[3:]
    reciprocal, shift, step, _ = struct.unpack("4I", struct.pack("2q", *turn))
    for position in (drawn, LIMIT - 1, LIMIT // extent * extent - 1, extent - 1, extent):
        index = position * reciprocal >> 32 + shift
        assert index == position // extent
        assert (position * inner + index * step - position % extent * inner - index * outer) % (1 << 32) == 0


@given(st.lists(st.integers(1, 1 << 28), min_size=2, max_size=5))
def test_every_byte_of_a_table_belongs_to_one_block(lengths):
    _, table, blocks = _native.gpu_copy_table([], [(at, 2 * at, length) for at, length in enumerate(lengths)])
    words, numbers = memoryview(table).cast("q"), {}
    for entry in words[:blocks]:
        numbers.setdefault(entry & 0xFFFFFFFF, []).append(entry >> 32)
    assert len(numbers) == len(lengths)
    for at, (row, found) in enumerate(numbers.items()):
        _, _, source, _, target, nbytes, block_bytes = words[row : row + 7]
        assert (source, target, nbytes) == (at, 2 * at, lengths[at])
        assert found == list(range(-(-nbytes // block_bytes)))
