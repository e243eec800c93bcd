"""The heat equation on a periodic plate, with a bound halo exchange, checked against one process.

    distcomm run -n 4 examples/heat.py

Each rank has a block of the plate, with a border of one cell that mirrors its neighbours' edges.
"""

import numpy as np

import distcomm as dc

SHAPE, STEPS, DIFFUSION = (45, 64), 50, 0.2


def diffuse(block: np.ndarray) -> None:
    """Updates all but the border."""
    inside = block[1:-1, 1:-1]
    inside += DIFFUSION * (block[:-2, 1:-1] + block[2:, 1:-1] + block[1:-1, :-2] + block[1:-1, 2:] - 4 * inside)


def one_process(plate: np.ndarray) -> np.ndarray:
    for _ in range(STEPS):
        bordered = np.pad(plate, 1, mode="wrap")
        diffuse(bordered)
        plate = bordered[1:-1, 1:-1]
    return plate


def main() -> None:
    plate = np.random.default_rng(0).random(SHAPE)
    with dc.init() as world:
        grid = np.arange(world.size).reshape(1 if world.size % 2 else 2, -1)
        blocks = dc.Layout(0, 1, ranks=grid, halo=1, periodic=True)
        block = world.reshard(plate, dc.Layout(), blocks)
        exchange_halos = dc.Pipeline(world).reshard(blocks, blocks).bind(block, out=block)
        for _ in range(STEPS):
            diffuse(block)
            exchange_halos()

        np.testing.assert_array_equal(world.reshard(block, blocks, dc.Layout()), one_process(plate), strict=True)
        if world.rank == 0:
            print(f"the temperatures on {world.size} ranks match one process")


if __name__ == "__main__":
    main()
