"""Sequence-parallel attention with grouped-query heads, checked against one process.

    distcomm run -n 2 examples/sequence_parallel_attention.py

Each rank holds a stretch of the sequence, but attention needs all of it. So the ranks trade: one
all_to_all gives each the whole sequence for some of the heads, and a second one trades back.
Several query heads share a key and value head, which must be repeated before heads can be dealt out.
A Pipeline folds that repeat into the exchange, so the repeated tensors are never built.
"""

# mypy: disable-error-code="no-any-return"
import numpy as np

import distcomm as dc

BATCH, LENGTH, QUERY_HEADS, KV_HEADS, DEPTH = 2, 50, 8, 2, 16
SEQUENCE, HEADS = 1, 2  # the axes of (batch, sequence, heads, depth)
SHARING = QUERY_HEADS // KV_HEADS


def causal_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    scores = np.einsum("bqhd,bkhd->bhqk", q, k) / DEPTH**0.5
    scores = np.where(np.tri(LENGTH, dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(axis=-1, keepdims=True), v)


def one_process(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    return causal_attention(q, k.repeat(SHARING, HEADS), v.repeat(SHARING, HEADS))


def sequence_parallel(world: dc.Group, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Takes and returns this rank's stretch of the sequence."""
    exchange_kv = dc.Pipeline(world).repeat(SHARING, axis=HEADS).all_to_all(split_axis=HEADS, concat_axis=SEQUENCE)
    k, v = exchange_kv((k, v))
    q = world.all_to_all(q, split_axis=HEADS, concat_axis=SEQUENCE)
    return world.all_to_all(causal_attention(q, k, v), split_axis=SEQUENCE, concat_axis=HEADS)


def main() -> None:
    rng = np.random.default_rng(0)
    qkv = [rng.normal(size=(BATCH, LENGTH, heads, DEPTH)) for heads in (QUERY_HEADS, KV_HEADS, KV_HEADS)]
    with dc.init() as world:
        mine = sequence_parallel(world, *world.shard(qkv, axis=SEQUENCE))
        np.testing.assert_allclose(world.all_gather(mine, axis=SEQUENCE), one_process(*qkv), atol=1e-12, strict=True)
        if world.rank == 0:
            print(f"attention outputs on {world.size} ranks match one process")


if __name__ == "__main__":
    main()
