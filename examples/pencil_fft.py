"""A 3-D FFT on a grid of pencils, checked against one process.

    distcomm run -n 4 examples/pencil_fft.py

A pencil is whole along one axis, so a rank can transform that axis alone. Four ranks make a 2 x 2 grid.
"""

import numpy as np

import distcomm as dc

SHAPE = (18, 21, 16)


def main() -> None:
    rng = np.random.default_rng(0)
    whole = rng.normal(size=SHAPE) + 1j * rng.normal(size=SHAPE)
    with dc.init() as world:
        grid = np.arange(world.size).reshape(1 if world.size % 2 else 2, -1)
        pencils = [dc.Layout(*cut_axes, ranks=grid) for cut_axes in [(1, 2), (0, 2), (0, 1)]]

        x, layout = whole, dc.Layout()
        for axis, along_axis in enumerate(pencils):
            x, layout = np.fft.fft(world.reshard(x, layout, along_axis), axis=axis), along_axis

        np.testing.assert_allclose(world.reshard(x, layout, dc.Layout()), np.fft.fftn(whole), atol=1e-9, strict=True)
        if world.rank == 0:
            print(f"the spectra on {world.size} ranks match one process")


if __name__ == "__main__":
    main()
