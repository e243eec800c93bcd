"""Data-parallel JAX with optax, with the collective inside `jit`, checked against one process.

    distcomm run -n 2 examples/jax_data_parallel.py

An ordered callback is neither dropped nor moved by the compiler, so all ranks make their calls in the same order.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import io_callback

import distcomm as dc

ROWS, FEATURES, STEPS = 50, 6, 10


def train(inputs: np.ndarray, targets: np.ndarray, total: Callable[[Any], Any]) -> Any:
    optimizer = optax.adam(0.1)

    def loss(params: Any) -> jax.Array:
        return jnp.sum((inputs @ params["w"] + params["b"] - targets) ** 2) / ROWS

    @jax.jit
    def step(params: Any, state: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(total(jax.grad(loss)(params)), state)
        return optax.apply_updates(params, updates), state

    params = {"w": jnp.zeros(FEATURES), "b": jnp.zeros(())}
    state = optimizer.init(params)
    for _ in range(STEPS):
        params, state = step(params, state)
    return jax.block_until_ready(params)  # JAX runs ahead, and its callbacks must end before the group does.


def main() -> None:
    rng = np.random.default_rng(0)
    data = [rng.normal(size=shape).astype(np.float32) for shape in [(ROWS, FEATURES), ROWS]]
    with dc.init() as world:
        found = train(*world.shard(data), lambda grads: io_callback(world.all_reduce, grads, grads, ordered=True))
        for name, expected in train(*data, lambda grads: grads).items():
            np.testing.assert_allclose(found[name], expected, atol=1e-5)
        if world.rank == 0:
            print(f"the trained weights on {world.size} ranks match one process")


if __name__ == "__main__":
    main()
