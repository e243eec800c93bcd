"""Runs the backend suite that ships inside PyTorch on this job's ranks. Each rank writes `outcomes-RANK.json`.

The argument is a pattern for the names of tests to leave out.

The suite gates most tests on the backend's name when it is imported. It is therefore imported as gloo, so that
all that gloo must pass is run, and then pointed at distcomm. MPI starts the ranks, in place of the suite's spawner.
"""

import json
import os
import re
import sys
import traceback
import unittest
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from torch.testing._internal import common_distributed, common_utils

import distcomm as dc
import distcomm.torch


def load_suite(world, folder):
    for name in "barrier", "test_dir":
        (folder / name).mkdir(exist_ok=True)
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(world.size), TEMP_DIR=str(folder), INIT_METHOD="distcomm://")
    # This asks for 8 ranks, but the tests that it guards use only a subgroup of ranks 1 and 2.
    common_distributed.skip_if_small_worldsize = lambda test: test
    from torch.testing._internal.distributed import distributed_test as suite

    os.environ["BACKEND"] = "distcomm"
    for backends in suite.DistTestCases.backend_feature.values():
        if "gloo" in backends:
            backends.add("distcomm")

    class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        pass

    return suite, Tests


def run_test(suite, tests, name, world, folder):
    method = getattr(tests, name)
    reason = getattr(method, "__unittest_skip_why__", None)
    if reason and not reason.startswith("Only MPI supports"):  # distcomm has all_to_all on the CPU too
        return "skipped", reason
    # These read the name only to choose between a CPU and a CUDA model. The process group is still distcomm's.
    suite.BACKEND = "gloo" if name.startswith("test_accumulate_gradients") else "distcomm"
    test = tests(name)
    test.rank, test.file_name = world.rank, str(folder / f"{name}.store")
    if world.rank == 0:
        suite.Barrier.init()
    suite.Barrier.barrier_id = 0
    world.barrier()
    # What the suite gets from a new process for each test.
    common_utils.set_rng_seed(1234)
    os.environ.pop("TORCH_DISTRIBUTED_DEBUG", None)
    dist.set_debug_level_from_env()
    dist.init_process_group("distcomm", init_method="distcomm://", timeout=timedelta(seconds=60))
    try:
        method(test)
        return "passed", ""
    except unittest.SkipTest as skip:
        return "skipped", str(skip)
    except SystemExit as stop:
        reasons = {skip.exit_code: skip.message for skip in common_distributed.TEST_SKIPS.values()}
        return ("skipped", reasons[stop.code]) if stop.code in reasons else ("failed", traceback.format_exc())
    except Exception:
        return "failed", traceback.format_exc()
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def main(left_out):
    folder = Path.cwd()
    with dc.init() as world:
        suite, tests = load_suite(world, folder)
        outcomes = {}
        for name in unittest.TestLoader().getTestCaseNames(tests):
            if re.fullmatch(left_out, name):
                outcomes[name] = "left out", ""
            else:
                outcomes[name] = run_test(suite, tests, name, world, folder)
                if world.rank == 0 or outcomes[name][0] == "failed":
                    print(" ".join([name, *outcomes[name]]), flush=True)
                world.barrier()
        (folder / f"outcomes-{world.rank}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(left_out=sys.argv[1])
