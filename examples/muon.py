"""The Muon optimiser on weights that are sharded by rows, checked against one process.

    distcomm run -n 2 examples/muon.py

Muon orthogonalises each matrix's update, which needs the whole matrix. Each matrix gets an owner, so that this work is
done once. One exchange takes all matrices to their owners, and another brings the rows back.
"""

# mypy: disable-error-code="no-any-return"
import numpy as np

import distcomm as dc

SHAPES = {"attention": (24, 72), "projection": (24, 24), "up": (24, 96), "down": (97, 24)}
STEPS, RATE, MOMENTUM = 3, 0.02, 0.95

Matrices = dict[str, np.ndarray]


def orthogonalised(matrix: np.ndarray) -> np.ndarray:
    """Newton-Schulz iterations drive all singular values towards 1."""
    x = matrix / np.linalg.norm(matrix)
    for _ in range(10):
        x = 1.5 * x - 0.5 * x @ x.T @ x
    return x


def on_owners(world: dc.Group, rows: Matrices) -> Matrices:
    owners = {name: dc.Layout(ranks=[at % world.size]) for at, name in enumerate(rows)}
    wholes = world.reshard(rows, dc.Layout(0), owners)  # It has None for the matrices of other owners.
    updates = {name: None if whole is None else orthogonalised(whole) for name, whole in wholes.items()}
    return world.reshard(updates, owners, dc.Layout(0))


def train(weights: Matrices, world: dc.Group | None) -> Matrices:
    """The loss is the sum of the weights' fourth powers, so that each rank can find its own rows' gradients."""
    velocity = {name: np.zeros_like(weight) for name, weight in weights.items()}
    for _ in range(STEPS):
        velocity = {name: MOMENTUM * velocity[name] + 4 * weight**3 for name, weight in weights.items()}
        updates = on_owners(world, velocity) if world else {name: orthogonalised(v) for name, v in velocity.items()}
        weights = {name: weight - RATE * updates[name] for name, weight in weights.items()}
    return weights


def main() -> None:
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(size=shape) for name, shape in SHAPES.items()}
    with dc.init() as world:
        found = world.all_gather(train(world.shard(weights), world))
        for name, expected in train(weights, None).items():
            np.testing.assert_allclose(found[name], expected, atol=1e-12, strict=True)
        if world.rank == 0:
            print(f"Muon's weights on {world.size} ranks match one process")


if __name__ == "__main__":
    main()
