"""A tensor-parallel MLP, forward and backward, checked against one process.

    distcomm run -n 2 examples/tensor_parallel_mlp.py

The first weight is cut by columns and the second by rows, so the hidden layer never leaves its rank.
Each direction then needs one all_reduce. The hidden size need not divide by the number of ranks.
"""

import numpy as np

import distcomm as dc

TOKENS, WIDTH, HIDDEN = 16, 32, 101


def mlp(x: np.ndarray, w1: np.ndarray, w2: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    hidden = np.maximum(x @ w1, 0)
    return hidden, hidden @ w2


def mlp_grads(
    d_y: np.ndarray, x: np.ndarray, hidden: np.ndarray, w1: np.ndarray, w2: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    d_hidden = d_y @ w2.T * (hidden > 0)
    return d_hidden @ w1.T, x.T @ d_hidden, hidden.T @ d_y


def one_process(x: np.ndarray, w1: np.ndarray, w2: np.ndarray) -> list[np.ndarray]:
    """The output, and the gradients of sum(y**2) / 2."""
    hidden, y = mlp(x, w1, w2)
    return [y, *mlp_grads(y, x, hidden, w1, w2)]


def tensor_parallel(world: dc.Group, x: np.ndarray, w1: np.ndarray, w2: np.ndarray) -> list[np.ndarray]:
    w1, w2 = world.shard(w1, axis=1), world.shard(w2, axis=0)
    hidden, partial_y = mlp(x, w1, w2)
    y = world.all_reduce(partial_y)
    partial_d_x, d_w1, d_w2 = mlp_grads(y, x, hidden, w1, w2)
    d_x = world.all_reduce(partial_d_x)
    # Training would leave the weights' gradients sharded; they are gathered only for the comparison.
    return [y, d_x, world.all_gather(d_w1, axis=1), world.all_gather(d_w2, axis=0)]


def main() -> None:
    rng = np.random.default_rng(0)
    x, w1, w2 = (rng.normal(size=shape) for shape in [(TOKENS, WIDTH), (WIDTH, HIDDEN), (HIDDEN, WIDTH)])
    with dc.init() as world:
        for found, expected in zip(tensor_parallel(world, x, w1, w2), one_process(x, w1, w2), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-9, strict=True)
        if world.rank == 0:
            print(f"output and gradients on {world.size} ranks match one process")


if __name__ == "__main__":
    main()
