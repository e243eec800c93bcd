"""Every case, by device and suite. Listing them allocates nothing and starts no MPI."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from distcomm.bench import (
    collectives,
    gpu_queues,
    gradients,
    irregular,
    kernels,
    new_shapes,
    other_calls,
    pipelines,
    resharding,
    sequences,
)
from distcomm.bench.case import Case, Shape
from distcomm.bench.collectives import COLLECTIVES
from distcomm.bench.entry import Entry
from distcomm.bench.job import Job
from distcomm.bench.layouts import LAYOUTS
from distcomm.bench.workloads import WORKLOADS, ddp_buckets, gpt2, gpt2_matrices, resnet50, vectors

REDUCED_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
MOVED_DTYPES = ("float8_e4m3fn", "float8_e5m2")

# Count, shape of each, axis and dtype, for the kernel that joins and for its inverse.
STACKS: list[tuple[int, Shape, int, str]] = [
    (64, (512, 512), 2, "float32"),
    (3, (4096, 4096), 2, "float16"),
    (64, (512, 512), 0, "float32"),
    (64, (512, 512), 1, "float32"),
    (2, (1048576,), 1, "float32"),
    (3, (1080, 1920), 2, "uint8"),
    (7, (333, 333), 2, "float64"),
    (32, (3, 224, 224), 0, "float32"),
    (1000, (256,), 0, "float32"),
    (1000, (256,), 1, "float32"),
    (8, (32, 64), 1, "float32"),
]
CONCATS: list[tuple[int, Shape, int, str]] = [
    (4, (1024, 1024), 0, "float32"),
    (4, (1024, 1024), 1, "float32"),
    (3, (4096, 2304), 1, "float16"),
    (2, (32, 64, 28, 28), 1, "float32"),
    (4, (262144, 3), 1, "float32"),
    (5, (65536, 17), 1, "uint8"),
    (26, (2048, 16), 1, "float32"),
    (1000, (4, 64), 0, "float32"),
    (2, (32, 64), 1, "float32"),
]
# Shape, repeats and dtype.
TILES: list[tuple[Shape, Shape, str]] = [
    ((2097152, 3), (1, 4), "float32"),
    ((1024, 1024), (2, 4), "float32"),
    ((1024, 1024), (2, 1), "float32"),
    ((65536, 16), (1, 2), "float32"),
    ((1, 4096), (2048, 1), "float32"),
    ((65536, 1), (1, 64), "float32"),
    ((3,), (100000,), "float32"),
    ((16, 32, 33), (4, 4, 8), "float16"),
    ((32, 32), (2, 2), "float32"),
]
# The same, for gradients with very many copies.
BIASES: list[tuple[Shape, Shape, str]] = [
    ((1, 256), (100000, 1), "float32"),
    ((1, 64, 1, 1), (32, 1, 28, 28), "float32"),
]
# Shape, count, axis and dtype.
REPEATS: list[tuple[Shape, int, int, str]] = [
    ((2, 2048, 8, 128), 4, 2, "float16"),
    ((1024, 1024), 4, 0, "float32"),
    ((200, 5001), 3, 0, "float32"),
    ((1024, 1024), 2, 1, "float32"),
    ((1048576,), 3, 0, "uint8"),
    ((32, 64), 2, 0, "float32"),
]
# The kernel, its inputs, and their columns.
NEW_KERNELS = [
    *((name, count, width) for name in ("concat", "stack") for count, width in ((4, 16), (64, 1), (16, 64))),
    *((name, 1, width) for name in ("split", "tile") for width in (32, 256)),
]
# Batches, sequences in each, most rows in a sequence, and elements in a row.
RAGGED = [(3, 20000, 7, 64), (2, 100000, 20, 1), (2, 1024, 200, 64)]

GPU_STACKS = [(64, (2048, 1024), axis, "float32") for axis in range(3)]
GPU_CONCATS = [(3, (32768, 2304), 1, "float16")]
GPU_TILES: list[tuple[Shape, Shape, str]] = [((1024, 1024), (8, 16), "float32"), ((64, 128, 33), (8, 8, 16), "float16")]


def _entry(name: str, build: Callable[..., Case], *arguments: Any, **flags: bool) -> Entry:
    return Entry(name, lambda job: build(job, *arguments), **flags)


def _each_collective(
    name: str, build: Callable[..., Case], *arguments: Any, headline: bool = False, **options: Any
) -> Iterator[Entry]:
    for collective in COLLECTIVES:
        yield _entry(f"{name} {collective}", partial(build, **options), collective, *arguments, headline=headline)


def _text(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _typed(name: str, dtype: str) -> str:
    return name if dtype == "float32" else f"{name} {dtype}"


def _models() -> Iterator[Entry]:
    for name, shapes in WORKLOADS.items():
        yield from _each_collective(name, collectives.ordinary, shapes(), headline=name != "gpt2")
        if name == "one_4k":
            yield from _each_collective("one_4k bound", collectives.ordinary, shapes(), headline=True, bound=True)
    yield from _each_collective("resnet50 bfloat16", collectives.ordinary, resnet50(), dtype="bfloat16")


def _sweep() -> Iterator[Entry]:
    for power in range(2, 31, 2):
        size = f"{1 << power % 10}{('B', 'KiB', 'MiB', 'GiB')[power // 10]}"
        yield from _each_collective(size, collectives.ordinary, [(1 << power - 2,)])


def _awkward_tensors(moved_dtypes: tuple[str, ...] = ()) -> Iterator[Entry]:
    for length in (16411, 4194319):
        yield from _each_collective(f"odd {length}", collectives.ordinary, [(length,)])
    odd = [(length + 1,) for (length,) in WORKLOADS["many_small"]()]
    yield from _each_collective("odd many_small", collectives.ordinary, odd)
    for dtype in REDUCED_DTYPES:
        yield from _each_collective(f"dtype {dtype}", collectives.ordinary, [(1 << 20,)], dtype)
    for dtype in moved_dtypes:
        yield _entry(f"dtype {dtype} all_gather", collectives.ordinary, "all_gather", [(1 << 20,)], dtype)
    for layout in LAYOUTS:
        yield from _each_collective(f"strided {layout}", collectives.strided, layout, 1000, 1000)
    for name in ("one_4k", "one_1m", "many_small", "resnet50"):
        yield from _each_collective(f"no out {name}", collectives.allocating, WORKLOADS[name]())


def _cliffs() -> Iterator[Entry]:
    yield from _awkward_tensors(MOVED_DTYPES)
    for name in ("one_4k", "one_1m", "many_small", "resnet50"):
        yield from _each_collective(f"first call {name}", new_shapes.first_call, WORKLOADS[name]())
    for name in irregular.CALLS:
        for tensors in (1, 1000):
            yield _entry(f"new shapes {name} of {tensors}", irregular.irregular, name, tensors)
    for size, length in (("128KiB", 1 << 15), ("4MiB", 1 << 20)):
        for name in ("all_gather", "all_to_all"):
            yield _entry(f"unknown lengths {size} {name}", new_shapes.unknown_lengths, name, length)
    for name, count, width in NEW_KERNELS:
        title = f"first call {name} {count} of width {width}"
        yield _entry(title, new_shapes.first_kernel, name, count, width, local=True)


def _others() -> Iterator[Entry]:
    for size, length in (("128KiB", 1 << 15), ("1MiB", 1 << 18), ("16MiB", 1 << 22)):
        for name in other_calls.CALLS:
            yield _entry(f"{size} {name}", other_calls.other_call, name, length)


def _scaling() -> Iterator[Entry]:
    for count in (1000, 10000, 100000):
        shapes = vectors(count, 64)  # short, so that the cost per tensor shows and not the cost per byte
        yield from _each_collective(f"{count} tensors", collectives.ordinary, shapes, torch_peers=False)
        for build in (kernels.concat_by_numel, kernels.split_by_numel):
            yield _entry(f"{count} tensors {build.__name__}", build, shapes, local=True)


def _memory() -> Iterator[Entry]:
    for transport in ("shm", "mpi"):
        yield from _each_collective(f"gpt2 {transport}", collectives.peak_memory, gpt2(), transport, False)
        name = f"10 gpt2 in place {transport}"
        yield from _each_collective(name, collectives.peak_memory, gpt2() * 10, transport, True)
    yield _entry("gpt2 reshard", resharding.peak_memory, gpt2_matrices())


def _link() -> Iterator[Entry]:
    return _each_collective("resnet50", collectives.between_hosts, resnet50())


def _by_numel(bound: bool) -> Iterator[Entry]:
    for name in ("many_small", "resnet50", "gpt2"):
        for build in (kernels.concat_by_numel, kernels.split_by_numel):
            title = f"{build.__name__} {name}{' bound' * bound}"
            yield _entry(title, build, WORKLOADS[name](), bound, local=True, headline=name == "many_small")


def _joins(builds: tuple[Callable[..., Case], ...], rows: list[Any], headline: bool = False) -> Iterator[Entry]:
    for build in builds:
        for row in rows:
            count, shape, axis, dtype = row
            name = _typed(f"{build.__name__} {count} of {_text(shape)} axis {axis}", dtype)
            yield _entry(name, build, *row, local=True, headline=headline and row is rows[0])


def _tiles(build: Callable[..., Case], rows: list[tuple[Shape, Shape, str]], headline: bool = False) -> Iterator[Entry]:
    for row in rows:
        shape, repeats, dtype = row
        name = _typed(f"{build.__name__} {_text(shape)} by {_text(repeats)}", dtype)
        yield _entry(name, build, *row, local=True, headline=headline and row is rows[0])


def _kernels() -> Iterator[Entry]:
    yield from _by_numel(bound=False)
    yield from _joins((kernels.stack,), STACKS, headline=True)
    yield from _joins((kernels.unstack,), STACKS)
    yield from _joins((kernels.concat, kernels.split), CONCATS)
    yield from _tiles(kernels.tile, TILES, headline=True)
    for shape, count, axis, dtype in REPEATS:
        name = _typed(f"repeat {_text(shape)} by {count} axis {axis}", dtype)
        yield _entry(name, kernels.repeat, shape, count, axis, dtype, local=True)
    yield from _sums_and_sequences()


def _sums_and_sequences() -> Iterator[Entry]:
    # NumPy rounds float16 sums as it goes, so only float32 has one right answer.
    yield from _tiles(kernels.tile_grad, [(shape, repeats, "float32") for shape, repeats, _ in TILES + BIASES])
    for row in RAGGED:
        size = "{} of {} up to {}x{}".format(*row)
        yield _entry(f"sequence_concat {size} same offsets", sequences.sequence_concat, *row, False, local=True)
        yield _entry(f"sequence_concat {size} new offsets", sequences.sequence_concat, *row, True, local=True)
        yield _entry(f"sequence_split {size}", sequences.sequence_split, *row, local=True)


def _drawn_kernel(seed: int) -> Entry:
    """One that writes about 64 KiB to 16 MiB."""
    draw = random.Random(seed)
    build = getattr(kernels, draw.choice(["concat", "split", "stack", "unstack", "tile", "repeat"]))
    dtype, size = draw.choice([("uint8", 1), ("float16", 2), ("float32", 4), ("float64", 8), ("complex128", 16)])
    layout = draw.choice(["dense", "dense", "dense", "every other", "half rows", "transposed"])
    count, weights = draw.choice([2, 3, 4, 7, 16, 50]), [draw.uniform(0.1, 1) for _ in range(draw.randint(1, 3))]
    elements = 2 ** draw.uniform(16, 24) / size / count
    shape = tuple(max(2, round(elements ** (weight / sum(weights)))) for weight in weights)
    axis = draw.randrange(len(shape) + (build in (kernels.stack, kernels.unstack)))
    arguments: tuple[Any, ...] = (count, shape, axis)
    if build is kernels.tile:
        arguments = (shape, tuple(count if at == axis else 1 for at in range(len(shape))))
    elif build is kernels.repeat:
        arguments = (shape, count, axis)
    name = _typed(f"{build.__name__} {count} of {_text(shape)} axis {axis} {layout}", dtype)
    return _entry(name, build, *arguments, dtype, layout, local=True)


def _shapes() -> Iterator[Entry]:
    return map(_drawn_kernel, range(50))


def _pipelines() -> Iterator[Entry]:
    return (_entry(name, pipelines.fused, chain) for name, chain in pipelines.CHAINS.items())


def _rows_to_columns() -> Iterator[Entry]:
    yield _entry("gpt2 rows to columns", resharding.transpose, gpt2_matrices(), (0, 1))


def _resharding() -> Iterator[Entry]:
    yield from _rows_to_columns()
    yield _entry("gpt2 beside DTensor", resharding.beside_dtensor, gpt2_matrices())
    yield _entry("gpt2 first call", resharding.first_call, gpt2_matrices())
    yield _entry("gpt2 to other ranks in bfloat16", resharding.to_other_ranks, gpt2_matrices())
    for axis in (0, 1):
        name = f"256x256x256 complex64 axis {axis} to {axis + 1}"
        yield _entry(name, resharding.transpose, [(256, 256, 256)], (axis, axis + 1), "complex64")
    for axis in (0, 2):
        yield _entry(f"halos of 8 of 128x128x128 axis {axis}", resharding.halos, 8, 128, axis)
    yield _entry("planning gpt2 for 32x32 ranks", resharding.planning, gpt2_matrices(), 32, local=True)


def _ddp_step(job: Job) -> Case:
    job.require_torch()
    from distcomm.bench.ddp import training_step

    return training_step(job)


def _training() -> Iterator[Entry]:
    yield _entry("distilgpt2 DDP buckets", collectives.torch_buckets, ddp_buckets(gpt2(layers=6)))
    yield _entry("distilgpt2 time added to a DDP step", _ddp_step)
    yield from _each_collective("resnet50 torch tensors", collectives.torch_lists, resnet50())
    yield _entry("many_small all_gather and its gradient", gradients.differentiated_gather, WORKLOADS["many_small"]())


def _gpu_kernels() -> Iterator[Entry]:
    yield from _by_numel(bound=False)
    yield from _by_numel(bound=True)
    yield from _tiles(kernels.tile, GPU_TILES, headline=True)
    yield from _joins((kernels.stack, kernels.unstack), GPU_STACKS, headline=True)
    yield from _joins((kernels.concat, kernels.split), GPU_CONCATS)
    yield from _sums_and_sequences()


def _gpu_models() -> Iterator[Entry]:
    for name in ("many_small", "resnet50"):
        yield from _each_collective(name, collectives.ordinary, WORKLOADS[name](), headline=name == "resnet50")


def _gpu_queues() -> Iterator[Entry]:
    yield _entry("host time of all_reduce behind a kernel", gpu_queues.behind_a_kernel, WORKLOADS["one_4k"]())
    for name in ("one_4k", "one_1m"):
        yield _entry(f"{name} all_reduce back to back", gpu_queues.back_to_back, "all_reduce", WORKLOADS[name]())
    yield from _each_collective("back to back resnet50", gpu_queues.back_to_back, resnet50())
    yield _entry("all_to_all of 16MB with new sizes", gpu_queues.new_sizes, 4_000_000)
    yield _entry("host time of concat of 16 new shapes", gpu_queues.new_concat, 16, 64, local=True)


def _gpu_step(job: Job, name: str) -> Case:
    job.require_torch()
    from distcomm.bench.gpu_steps import STEPS

    return STEPS[name](job)


def _gpu_training() -> Iterator[Entry]:
    for name in ("decode", "DDP step", "FSDP2 step"):
        yield _entry(name, _gpu_step, name, headline=name == "DDP step")


SUITES: dict[str, dict[str, Callable[[], Iterator[Entry]]]] = {
    "cpu": {
        "memory": _memory,  # first, before other suites have grown MPI's own pools
        "models": _models,
        "sweep": _sweep,
        "cliffs": _cliffs,
        "others": _others,
        "scaling": _scaling,
        "link": _link,
        "kernels": _kernels,
        "shapes": _shapes,
        "pipelines": _pipelines,
        "resharding": _resharding,
        "training": _training,
    },
    "cuda": {  # in this order, rank 0 has the GPU to itself at first
        "kernels": _gpu_kernels,
        "shapes": _shapes,
        "models": _gpu_models,
        "sweep": _sweep,
        "cliffs": _awkward_tensors,
        "resharding": _rows_to_columns,
        "queues": _gpu_queues,
        "training": _gpu_training,
    },
}
