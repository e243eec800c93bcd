"""Mixture-of-experts dispatch and combine with Ragged batches, checked against one process.

    distcomm run -n 2 examples/mixture_of_experts.py

Each rank holds some of the tokens and some of the experts. Sorted by expert, a rank's tokens are a
Ragged with one sequence per expert. Its lengths travel with it: no padding, no capacity limit, and
no separate exchange of counts.
"""

# mypy: disable-error-code="no-any-return"
import numpy as np

import distcomm as dc

TOKENS, WIDTH, EXPERTS = 100, 16, 8


def route(tokens: np.ndarray, router: np.ndarray) -> np.ndarray:
    return (tokens @ router).argmax(axis=1)


def expert(tokens: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return np.tanh(tokens @ weight)


def one_process(tokens: np.ndarray, router: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.stack([expert(token, weights[e]) for token, e in zip(tokens, route(tokens, router), strict=True)])


def expert_parallel(world: dc.Group, tokens: np.ndarray, router: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Takes this rank's tokens and its experts' weights; returns the outputs for those tokens."""
    choice = route(tokens, router)
    order = np.argsort(choice, kind="stable")
    by_expert = dc.Ragged.from_lengths(tokens[order], np.bincount(choice, minlength=EXPERTS))

    # Dispatch. From each rank arrives one sequence per local expert; join them expert by expert.
    arrivals = dc.split(world.all_to_all(by_expert), world.size)
    inbox = dc.sequence_concat(arrivals)

    outputs = dc.concat([expert(inbox[e], weight) for e, weight in enumerate(weights)])

    # Combine: the same steps, backwards.
    replies = dc.sequence_split(dc.Ragged(outputs, inbox.offsets), like=arrivals)
    return world.all_to_all(dc.concat(replies)).values[np.argsort(order)]


def main() -> None:
    rng = np.random.default_rng(0)
    tokens, router = rng.normal(size=(TOKENS, WIDTH)), rng.normal(size=(WIDTH, EXPERTS))
    weights = rng.normal(size=(EXPERTS, WIDTH, WIDTH))
    with dc.init() as world:
        if world.size > EXPERTS:
            raise SystemExit(f"every rank needs an expert: use at most {EXPERTS} ranks")
        mine = expert_parallel(world, world.shard(tokens), router, world.shard(weights))
        expected = one_process(tokens, router, weights)
        np.testing.assert_allclose(world.all_gather(mine), expected, atol=1e-12, strict=True)
        if world.rank == 0:
            print(f"expert outputs on {world.size} ranks match one process")


if __name__ == "__main__":
    main()
