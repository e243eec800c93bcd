import contextlib
import gc
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from support.data import batch, per_dtype, random_bits, values
from support.kinds import Kind, assert_same, assert_untouched
from support.ranks import assert_still_works, wait_until

import distcomm as dc
from distcomm.p2p import messenger, transfers

pytestmark = pytest.mark.mpi


def neighbours(world):
    return (world.rank + 1) % world.size, (world.rank - 1) % world.size


def four_megabytes(rank):
    return random_bits((1021, 1031), "float32", rank)


def test_any_tree_round_a_ring(world, kind):
    after, before = neighbours(world)
    for make in (
        lambda rank: {"all": per_dtype((rank + 2, 3), kind.dtypes, rank), 1: (None, batch([rank, 2]), values(()))},
        lambda rank: [values((0, rank))],
        lambda rank: None,
        four_megabytes,
    ):
        kind.verify(lambda x, **out: world.sendrecv(x, after, before, **out), make(world.rank), make(before))


def test_the_receiver_need_not_know_the_shapes(world, kind, last):
    trees = [values((n, 2), seed=n) for n in (3, 0, 5)] + [{"a": [values((2,), "int8")]}, [], four_megabytes(0)]
    for tree in trees:
        if world.rank == 0:
            assert world.send(kind.make(tree, "transposed"), last) is None
            world.send(kind.make(tree), last)
        elif world.rank == last:
            assert_same(world.recv(0), tree)
            out = kind.poisoned(tree, "strided")
            assert world.recv(0, out=out) is out
            assert_same(out, tree)


def test_sendrecv_in_place(world, kind):
    after, before = neighbours(world)
    x = kind.make(four_megabytes(world.rank))
    assert_same(world.sendrecv(x, after, before, out=x), four_megabytes(before))


def test_every_rank_posts_its_recv_first(world, kind):
    after, before = neighbours(world)
    work = world.recv(before, async_op=True)
    world.send(kind.make(four_megabytes(world.rank)), after)
    assert_same(work.wait(), four_megabytes(before))


def test_order_holds_per_peer_and_tag(world):
    def message(source, tag, i):
        return values((200_000 if i == 1 else 3,), "int32", (source, tag % 7, i))

    ranks, tags = range(world.size), (0, 1, 30_000)
    sends = [
        world.send(message(world.rank, t, i), to, tag=t, async_op=True) for i in range(3) for t in tags for to in ranks
    ]
    for tag in reversed(tags):
        for source in reversed(ranks):
            works = [world.recv(source, tag=tag, async_op=True) for _ in range(3)]
            assert_same([work.wait() for work in reversed(works)], [message(source, tag, i) for i in (2, 1, 0)])
    assert [work.wait() for work in sends] == [None] * len(sends)


def test_messages_and_collectives_do_not_block_each_other(world, last):
    """Rank 0 issues them in one order and the last rank in the other."""
    x = four_megabytes(0)
    if world.rank == 0:
        work = world.all_reduce(1, async_op=True)
        world.send(x, last)
        assert work.wait() == world.size
        work = world.recv(last, async_op=True)
        world.barrier()
        assert_same(work.wait(), x)
    else:
        if world.rank == last:
            assert_same(world.recv(0), x)
        assert world.all_reduce(1) == world.size
        world.barrier()
        if world.rank == last:
            world.send(x, 0)


def test_a_message_sent_before_a_close_arrives(world, last):
    if world.rank == 0:
        world.send(np.arange(3), last)
        world.close()
    elif world.rank == last:
        assert_same(world.recv(0), np.arange(3))


def test_a_bad_send_involves_only_that_pair(world, last):
    if world.rank == 0:
        with pytest.raises(TypeError, match="send"):
            world.send({"name": "text"}, last)
        world.send(7, last)
    elif world.rank == last:
        with pytest.raises(dc.PeerError, match=r"rank 0.*name"):
            world.recv(0)
        assert world.recv(0) == 7
    assert_still_works(world)


@pytest.mark.parametrize("length", [0, 3, 5000, 20_000, 1_300_001])
def test_a_bad_out_leaves_the_message_to_the_next_recv(world, device_kind, last, length):
    """The barrier shows that the sender does not have to wait for that."""
    x, short = values((length,)), values((2,), seed=1)
    if world.rank == 0:
        world.send(device_kind.make(x), last)
    elif world.rank == last:
        out = device_kind.poisoned(short)
        for error, bad in ((ValueError, out), (TypeError, "text"), (ValueError, [out])):
            with pytest.raises(error, match="recv"):
                world.recv(0, out=bad)
        assert_untouched(out)
    world.barrier()
    if world.rank == 0:
        world.send(device_kind.make(short), last)
    elif world.rank == last:
        assert_same(world.recv(0, out=device_kind.poisoned(x, "strided")), x)
        assert_same(world.recv(0, out=out), short)
    assert_still_works(world)


def test_a_message_that_is_put_back_goes_to_a_recv_that_is_queued(world):
    after, before = neighbours(world)
    for _ in range(2):
        misfit, first, second = (world.recv(before, out=out, async_op=True) for out in (np.zeros(1), None, None))
        world.send(four_megabytes(world.rank), after)
        world.send(7, after)
        assert_same(first.wait(), four_megabytes(before))
        assert second.wait() == 7
        with pytest.raises(TypeError, match="recv"):
            misfit.wait()


def test_a_ring_in_which_no_out_fits(world):
    after, before = neighbours(world)
    with pytest.raises(ValueError, match="sendrecv"):
        world.sendrecv(four_megabytes(world.rank), after, before, out=np.zeros(2, "float32"))
    assert_same(world.recv(before), four_megabytes(before))


def test_a_message_outlasts_a_result_that_cannot_be_allocated(world, monkeypatch):
    after, before = neighbours(world)
    sending = world.send([four_megabytes(world.rank)] * 5, after, async_op=True)  # Small results are not checked.
    with monkeypatch.context() as patch:
        patch.setattr("distcomm.tensors.results.HOST_MEMORY", 1000)
        with pytest.raises(MemoryError, match="1,000 bytes"):
            world.recv(before)
    assert_same(world.recv(before), [four_megabytes(before)] * 5)
    sending.wait()


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("call", ["recv", "send"])
def test_all_messages_queued_for_a_rank_that_leaves_fail_together(world, call, monkeypatch):
    """One after another, at a look for notes each, they would take minutes."""
    monkeypatch.setattr(transfers, "WATCH_EVERY", 0.2)
    x = np.ones(1_000_000)
    with world.split(0) as group:
        start = partial(group.recv, 1) if call == "recv" else partial(group.send, x, 1)
        works = [start(async_op=True) for _ in range(1000 * (world.rank == 0))]
        world.barrier()
        wait_until(lambda: all(work.done() for work in works))
        for work in works[:1]:
            with contextlib.suppress(dc.PeerError):  # A send that is under way may finish, and be discarded.
                work.wait()
        for work in works[1:]:
            with pytest.raises(dc.PeerError, match="rank 1 closed"):
                work.wait()


def test_the_highest_tag(world):
    """The manual promises 32,000 with any MPI, and the error gives this one's limit."""
    with pytest.raises(ValueError, match=r"must be 0 to \d+") as caught:
        world.send(1, 0, tag=2**31)
    highest = int(re.search(r"0 to (\d+)", str(caught.value))[1])
    assert highest >= 32_000
    assert world.sendrecv(5, world.rank, world.rank, tag=highest) == 5


def test_bad_ranks_and_tags(world):
    for call in (
        lambda: world.send(1, world.size),
        lambda: world.send(1, -1),
        lambda: world.recv(-1),
        lambda: world.recv("0"),
        lambda: world.send(1, 0, tag=-1),
        lambda: world.recv(0, tag=1.5),
        lambda: world.sendrecv(1, world.size, world.size),
    ):
        with pytest.raises((ValueError, TypeError)):
            call()
    assert_still_works(world)


@pytest.mark.mpi(min_size=2)
def test_a_bad_source_reaches_the_destination(world):
    if world.rank == 0:
        with pytest.raises(ValueError, match="source is -1"):
            world.sendrecv(np.ones(2), 1, -1)
    elif world.rank == 1:
        with pytest.raises(dc.PeerError, match="source is -1"):
            world.recv(0)
    assert_still_works(world)


@pytest.mark.mpi(min_size=2)
def test_a_short_send_to_a_rank_known_to_have_left(world):
    with world.split(0) as group:
        if world.rank == 0:
            for call in (lambda: group.recv(1), lambda: group.send(1, 1)):
                with pytest.raises(dc.PeerError, match="rank 1 closed"):
                    call()


# Around what an envelope encloses, a packet, a pipe's pieces and its ring, and a chunk.
LENGTHS = (1, 4096, 4097, 64_400, 64_512, 64_513, 70_001, 262_145, 1_032_192, 1_048_577, 2_097_153, 5_000_011)


@pytest.mark.parametrize("layout", ["dense", "strided"])
def test_repeated_messages_of_every_length(world, layout):
    after, before = neighbours(world)
    numpy = Kind()
    for length in LENGTHS:
        for turn in range(3):
            own, expected = (random_bits((length,), "uint8", (turn, rank)) for rank in (world.rank, before))
            x, out = numpy.make(own, layout), numpy.poisoned(expected, layout)
            assert world.sendrecv(x, after, before, out=out) is out
            assert_same(out, expected)
            work = world.send(x, after, async_op=True)
            assert_same(world.recv(before), expected)
            work.wait()


def test_a_sendrecv_too_long_for_a_pipe(world):
    after, before = neighbours(world)
    own, expected = (np.arange(rank, 9_000_001 + rank, dtype=np.int32) for rank in (world.rank, before))
    assert_same(world.sendrecv(own, after, before), expected)
    assert_same(world.sendrecv(own, after, before, out=np.empty_like(own)[::-1]), expected)


def test_no_cut_splits_an_element_of_a_mixed_tree(world, kind):
    def tree(rank, length):
        dtypes = ("uint8", "complex128", "float16", "float64", "int8")
        return [random_bits((length + at,), dtype, (rank, at)) for at, dtype in enumerate(dtypes)]

    after, before = neighbours(world)
    for length in (2_503, 2_503, 80_021, 80_021):
        out = kind.poisoned(tree(before, length), "strided")
        world.sendrecv(kind.make(tree(world.rank, length), "strided"), after, before, out=out)
        assert_same(out, tree(before, length))


def test_a_description_too_long_for_the_envelope(world):
    after, before = neighbours(world)
    for length in (1, 1, 700, 700):
        own, expected = ([values((length,), seed=(rank, at)) for at in range(400)] for rank in (world.rank, before))
        assert_same(world.sendrecv(own, after, before), expected)


def test_more_unread_messages_than_pipes(world):
    after, before = neighbours(world)
    tags = range(11)
    for length in (20_000, 20_000, 400_000):
        works = [world.send(values((length,), seed=(world.rank, tag)), after, tag, async_op=True) for tag in tags]
        for tag in reversed(tags):
            assert_same(world.recv(before, tag), values((length,), seed=(before, tag)))
        assert [work.wait() for work in works] == [None] * len(tags)


def test_a_repeated_call_keeps_its_place_behind_async_ones(world):
    after, before = neighbours(world)
    for _ in range(3):
        first = world.recv(before, async_op=True)
        sent = world.send(four_megabytes(world.rank), after, async_op=True)
        assert_same(world.sendrecv(values((9,), seed=world.rank), after, before), values((9,), seed=before))
        assert_same(first.wait(), four_megabytes(before))
        sent.wait()


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("late", [0, 1])
def test_a_repeated_call_whose_peer_is_late(world, late):
    out = np.empty_like(four_megabytes(0))
    for turn in range(2 * (world.rank < 2)):
        x = four_megabytes(2 * turn + world.rank)
        time.sleep(0.1 * (world.rank == late))
        assert world.sendrecv(x, 1 - world.rank, 1 - world.rank, out=out) is out
        assert_same(out, four_megabytes(2 * turn + 1 - world.rank))


@pytest.mark.parametrize("length", [3, 40_000, 900_000])
def test_repeated_async_messages_in_either_order(world, length):
    to, source = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    for turn in range(24):
        x, out = np.full(length, 100 * turn + world.rank), np.zeros(length, int) if turn % 2 else None
        if turn % 3 == 0:
            sending = receiving = world.sendrecv(x, to, source, out=out, async_op=True)
        elif turn % 3 == 1:
            receiving, sending = world.recv(source, out=out, async_op=True), world.send(x, to, async_op=True)
        else:
            sending = world.send(x, to, async_op=True)
            world.barrier()  # the envelope is then probably there
            receiving = world.recv(source, out=out, async_op=True)
        assert_same(receiving.wait(), np.full(length, 100 * turn + source))
        assert out is None or receiving.wait() is out
        sending.wait()


def test_a_repeated_call_notices_a_new_overlap(world):
    after, before = neighbours(world)
    memory = np.zeros(1_000_000, np.int32)
    for start in (500_000, 500_000, 1, 0):
        x, out = memory[:500_000], memory[start : start + 500_000]
        x[:] = values(x.shape, "int32", world.rank)
        assert_same(world.sendrecv(x, after, before, out=out), values(x.shape, "int32", before))


@pytest.mark.mpi(min_size=2)
def test_sends_behind_one_that_its_peer_abandoned(world):
    with world.split(0) as group:
        if world.rank == 0:
            works = [group.send(np.ones(4_000_000), 1, async_op=True) for _ in range(3)]
        world.barrier()
        if world.rank == 0:
            for work in works:
                with pytest.raises(dc.PeerError, match="rank 1 closed"):
                    work.wait()


@pytest.mark.mpi(min_size=2)
def test_a_rank_that_only_sends_learns_that_its_peer_has_left(world):
    with world.split(0) as group:
        if world.rank == 0:
            with pytest.raises(dc.PeerError, match="rank 1 closed"):
                for _ in range(2000):
                    group.send(np.ones(3), 1)
                    time.sleep(0.002)


def test_a_send_to_a_rank_that_left_outlives_its_tensor_and_its_group(world, last, monkeypatch):
    """That rank's note is read late, and it takes the chunks under way only when it closes its next group."""
    monkeypatch.setattr(transfers.Driver, "read_notes_now_and_then", lambda _: None)
    group = world.split(0)
    if world.rank != 0:
        group.close()
    world.barrier()
    if world.rank == 0:
        with pytest.raises(dc.PeerError):
            group.send(np.ones(10_000_000), last)
        group.close()
    del group
    gc.collect()
    world.barrier()
    for _ in range(2):
        world.split(0).close()
    assert_still_works(world)


@pytest.mark.mpi(min_size=2)
def test_slow_planning_does_not_lose_the_message_of_a_rank_that_has_left(world, monkeypatch):
    bind = messenger.Binding
    monkeypatch.setattr(messenger, "Binding", lambda *given, **more: time.sleep(1.1) or bind(*given, **more))
    monkeypatch.setattr(transfers, "WATCH_EVERY", -1)
    with world.split(0) as group:
        if world.rank == 1:
            group.send([np.arange(3)] * 2, 0)
            group.close()
        world.barrier()
        if world.rank == 0:
            tied = [np.zeros(3, int)] * 2  # Such an `out` is bound in Python.
            assert_same(group.recv(1, out=tied), [np.arange(3)] * 2)


def test_threads_that_send_with_one_tag(world):
    after, before = neighbours(world)
    with ThreadPoolExecutor(4) as pool:
        works = list(pool.map(lambda at: world.send(np.full(300_000, at), after, async_op=True), range(40)))
    received = [world.recv(before) for _ in works]
    assert_same(sorted(received, key=lambda x: x[0]), [np.full(300_000, at) for at in range(40)])
    assert [work.wait() for work in works] == [None] * 40
