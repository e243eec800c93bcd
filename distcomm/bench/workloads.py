"""The tensor shapes of the benchmark's models."""

import math
import random
from collections.abc import Callable, Sequence

from distcomm.bench.case import Shape

VOCABULARY, CONTEXT, WIDTH = 50257, 1024, 768  # GPT-2 and DistilGPT-2


def resnet50() -> list[Shape]:
    def normalised_convolution(inputs: int, outputs: int, kernel: int) -> list[Shape]:
        return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]

    shapes = normalised_convolution(3, 64, 7)
    channels = 64
    for stage, depth in enumerate((3, 4, 6, 3)):
        narrow, wide = 64 << stage, 256 << stage
        for _ in range(depth):
            shapes += normalised_convolution(channels, narrow, 1)
            shapes += normalised_convolution(narrow, narrow, 3)
            shapes += normalised_convolution(narrow, wide, 1)
            if channels != wide:
                shapes += normalised_convolution(channels, wide, 1)
            channels = wide
    return [*shapes, (1000, channels), (1000,)]


def gpt2(layers: int = 12) -> list[Shape]:
    def linear(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs, outputs), (outputs,)]

    norm: list[Shape] = [(WIDTH,), (WIDTH,)]
    attention = norm + linear(WIDTH, 3 * WIDTH) + linear(WIDTH, WIDTH)
    perceptron = norm + linear(WIDTH, 4 * WIDTH) + linear(4 * WIDTH, WIDTH)
    return [(VOCABULARY, WIDTH), (CONTEXT, WIDTH), *(attention + perceptron) * layers, *norm]


def gpt2_matrices() -> list[Shape]:
    return [shape for shape in gpt2() if len(shape) == 2]


def vectors(count: int, longest: int) -> list[Shape]:
    """`count` vectors of random even lengths from 16 to `longest`, the same in every run."""
    draw = random.Random(0).randint
    return [(2 * draw(8, longest // 2),) for _ in range(count)]


def ddp_buckets(shapes: Sequence[Shape]) -> list[Shape]:
    """DDP's default float32 buckets: last parameter first, closed at 1 MiB, then at every 25 MiB."""
    buckets = [0]
    for shape in reversed(shapes):
        if 4 * buckets[-1] >= (25 << 20 if len(buckets) > 1 else 1 << 20):
            buckets.append(0)
        buckets[-1] += math.prod(shape)
    return [(count,) for count in buckets]


WORKLOADS: dict[str, Callable[[], list[Shape]]] = {
    "one_4k": lambda: [(1024,)],
    "one_1m": lambda: [(262144,)],
    "many_small": lambda: vectors(1000, 2048),
    "resnet50": resnet50,
    "gpt2": gpt2,
}
