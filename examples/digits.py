"""Train a small network on handwritten digits, with Adam sharded over the ranks.

    distcomm run -n 2 examples/digits.py [--device cuda]

Each rank takes a slice of every batch and owns a slice of every parameter. A step is one fused
reduce_scatter of the gradients, Adam on the owned slices, and one fused all_gather of the weights.
"""

import argparse
from typing import Any

import numpy as np
from sklearn.datasets import load_digits  # type: ignore[import-untyped]

import distcomm as dc

EPOCHS, BATCH, HIDDEN, HELD_OUT = 30, 96, 128, 357
RATE, BETA1, BETA2, EPSILON = 5e-3, 0.9, 0.999, 1e-6

Array = Any  # NumPy or CuPy
Params = dict[str, Array]


def array_module(device: str, world: dc.Group) -> Any:
    if device == "cpu":
        return np
    import cupy

    cupy.cuda.Device(world.local_rank % cupy.cuda.runtime.getDeviceCount()).use()
    return cupy


def initial_params(xp: Any, rng: np.random.Generator) -> Params:
    params = {
        "w1": rng.normal(0, 64**-0.5, (64, HIDDEN)),
        "b1": np.zeros(HIDDEN),
        "w2": rng.normal(0, HIDDEN**-0.5, (HIDDEN, 10)),
        "b2": np.zeros(10),
    }
    return {name: xp.asarray(value, dtype=np.float32) for name, value in params.items()}


def forward(xp: Any, params: Params, images: Array) -> tuple[Array, Array]:
    hidden = xp.tanh(images @ params["w1"] + params["b1"])
    return hidden, hidden @ params["w2"] + params["b2"]


def backward(xp: Any, params: Params, images: Array, targets: Array) -> tuple[Array, Params]:
    """This rank's terms of the batch's mean cross-entropy and of its gradients."""
    hidden, logits = forward(xp, params, images)
    logits -= logits.max(axis=1, keepdims=True)
    log_probs = logits - xp.log(xp.exp(logits).sum(axis=1, keepdims=True))
    d_logits = (xp.exp(log_probs) - targets) / BATCH
    d_hidden = d_logits @ params["w2"].T * (1 - hidden**2)
    grads = {"w1": images.T @ d_hidden, "b1": d_hidden.sum(0), "w2": hidden.T @ d_logits, "b2": d_logits.sum(0)}
    return -(targets * log_probs).sum() / BATCH, grads


class Adam:
    """Knows nothing of ranks: it is given only this rank's shards, so it keeps only their state."""

    def __init__(self, params: Params) -> None:
        self.params = params
        self.moments = {name: (0 * value, 0 * value) for name, value in params.items()}
        self.steps = 0

    def step(self, grads: Params) -> None:
        self.steps += 1
        rate = RATE * (1 - BETA2**self.steps) ** 0.5 / (1 - BETA1**self.steps)
        for name, (mean, square) in self.moments.items():
            mean += (1 - BETA1) * (grads[name] - mean)
            square += (1 - BETA2) * (grads[name] ** 2 - square)
            self.params[name] -= rate * mean / (square**0.5 + EPSILON)


def train(world: dc.Group, xp: Any, rng: np.random.Generator, images: Array, targets: Array) -> Params:
    params = initial_params(xp, rng)
    mine = world.shard(params, axis=None)
    adam = Adam(mine)
    for epoch in range(1, EPOCHS + 1):
        batches = xp.asarray(rng.permutation(len(images)).reshape(-1, BATCH))
        total = 0
        for rows in world.shard(batches, axis=1):
            loss, grads = backward(xp, params, images[rows], targets[rows])
            adam.step(world.reduce_scatter(grads, "sum", axis=None))
            world.all_gather(mine, axis=None, out=params)
            total += loss
        mean_loss = world.all_reduce(float(total)) / len(batches)
        if world.rank == 0 and (epoch == 1 or epoch % 5 == 0):
            print(f"epoch {epoch:2}/{EPOCHS}  [{'#' * epoch:{EPOCHS}}]  loss {mean_loss:.4f}", flush=True)
    return params


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a digit classifier with sharded Adam.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda needs CuPy")
    parser.add_argument("--save", metavar="FILE.npz", help="write the trained weights here")
    args = parser.parse_args()

    with dc.init() as world:
        xp = array_module(args.device, world)
        rng = np.random.default_rng(0)  # one seed, so all ranks draw the same weights and batches
        digits = load_digits()
        order = rng.permutation(len(digits.target))
        images = xp.asarray(digits.data[order] / 16, dtype=np.float32)
        labels = xp.asarray(digits.target[order])
        targets = xp.eye(10, dtype=np.float32)[labels]

        params = train(world, xp, rng, images[HELD_OUT:], targets[HELD_OUT:])

        if world.rank == 0:
            _, logits = forward(xp, params, images[:HELD_OUT])
            accuracy = float((logits.argmax(axis=1) == labels[:HELD_OUT]).mean())
            print(f"held-out accuracy {accuracy:.1%} ({HELD_OUT} images, {world.size} ranks, {args.device})")
            if args.save:
                xp.savez(args.save, **params)


if __name__ == "__main__":
    main()
