"""`distcomm bench` on real ranks. Nothing here asserts on a measured time."""

import importlib.util
import json
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

SABOTAGE = """
import sys
import distcomm as dc
from distcomm.cli import main

honest = dc.Group.all_reduce

def off_by_one_on_rank_1(self, x, **options):
    result = honest(self, x, **options)
    result[-1] += self.rank
    return result

dc.Group.all_reduce = off_by_one_on_rank_1
sys.exit(main(["bench", "--quick", "--no-torch", "-k", "one_4k all_[a-z]+$", "models", "--json"]))
"""


def distcomm(*words, folder=None):
    command = [sys.executable, "-m", "distcomm", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder, timeout=120)


def cases_of(done):
    assert done.returncode == 0, done.stderr
    return {f"{case['suite']}/{case['name']}": case for case in json.loads(done.stdout)["cases"]}


def test_table_json_and_plot(tmp_path):
    pytest.importorskip("matplotlib", reason="matplotlib is not installed")
    chosen = "models/one_4k (bound )?all_reduce|sweep/(4B|1KiB) all_gather|stack 8 of|link/.*all_reduce"
    options = "--quick", "--no-torch", "--json", "all times.json", "--plot", "plot.png"
    done = distcomm("bench", "-k", chosen, *options, folder=tmp_path)
    assert done.returncode == 0, done.stderr
    for text in ("one_4k bound all_reduce", "bus GB/s", "speed-up", "needs several hosts", "DeepSpeed are left out"):
        assert text in done.stdout
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    document = json.loads((tmp_path / "all times.json").read_text())
    assert list(document) == ["machine", "notes", "cases"]
    assert (document["machine"]["ranks"], document["machine"]["hosts"]) == (2, 1)
    assert "MPI" in document["machine"]["mpi"]
    assert len(document["cases"]) == 7
    case = document["cases"][0]
    ours, peer = case.pop("contenders")
    assert case == {
        "suite": "models",
        "name": "one_4k all_reduce",
        "skipped": None,
        "problems": [],
        "bytes": 4096,
        "tensors": 1,
        "seconds": statistics.median(ours["samples"]),
        "bus_bandwidth": pytest.approx(4096 / ours["seconds"]),
        "peer": "mpi4py per tensor",
        "peer_seconds": statistics.median(peer["samples"]),
        "speedup": pytest.approx(peer["seconds"] / ours["seconds"]),
        "floor_seconds": float(case["floor_seconds"]),
        "reading_unit": None,
    }
    assert list(ours) == ["name", "seconds", "samples", "calls_per_sample", "reading", "problem"]


def test_uneven_shards_on_the_ranks_of_an_existing_job():
    chosen = "scaling/1000 tensors concat_by|sweep/64B|cliffs/no out one_4k all_gather"
    cases = cases_of(
        distcomm("run", "-n", 3, "-m", "distcomm", "bench", "--quick", "--no-torch", "-k", chosen, "--json")
    )
    assert len(cases) == 5
    case = cases["sweep/64B reduce_scatter"]
    assert case["bus_bandwidth"] == pytest.approx(64 / case["seconds"] * 2 / 3)


def test_every_peer_gives_the_right_result():
    chosen = "models/many_small all_g|odd many_small red|dtype bfloat16 red|transposed all_g|(unstack|tile).* 32x"
    cases = cases_of(distcomm("bench", "--quick", "-k", chosen, "--json"))
    with_torch = importlib.util.find_spec("torch") is not None
    names = [contender["name"] for contender in cases["models/many_small all_gather"]["contenders"]]
    assert names == ["distcomm", "mpi4py per tensor", "mpi4py concatenated", *["gloo coalesced"] * with_torch]
    assert all(contender["samples"] for case in cases.values() for contender in case["contenders"])


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed")
def test_deepspeed_competes_where_it_can_sum_and_leaves_no_file():
    before = set(Path("/dev/shm").glob("deepspeed*"))
    cases = cases_of(distcomm("bench", "--quick", "-k", "models/many_small all_r|dtype int32 all_r", "--json"))
    floats, integers = ([contender["name"] for contender in case["contenders"]] for case in cases.values())
    assert floats[-2:] == ["DeepSpeed per tensor", "DeepSpeed concatenated"]
    assert integers == ["distcomm", "mpi4py per tensor", "gloo coalesced"]
    assert set(Path("/dev/shm").glob("deepspeed*")) == before


def test_a_deepspeed_that_cannot_load_is_left_out_with_the_reason(tmp_path):
    pytest.importorskip("torch", reason="PyTorch is not installed")
    (tmp_path / "deepspeed.py").write_text("print('loading'); raise RuntimeError('no compiler')")
    done = distcomm("bench", "--quick", "-k", "models/one_4k all_reduce", "--json", folder=tmp_path)
    assert len(cases_of(done)) == 1
    assert "RuntimeError: no compiler" in json.loads(done.stdout)["notes"][0]


def test_a_wrong_result_on_one_rank_fails_the_run_and_loses_no_other_row(tmp_path):
    (tmp_path / "sabotage.py").write_text(SABOTAGE)
    done = distcomm("run", "-n", 2, tmp_path / "sabotage.py")
    assert done.returncode == 1
    assert "models/one_4k all_reduce: distcomm: rank 1: wrong result" in done.stderr
    gather, reduce = json.loads(done.stdout)["cases"]
    assert (gather["problems"], reduce["seconds"], reduce["speedup"]) == ([], None, None)
    assert gather["speedup"] is not None


def test_list_names_the_chosen_cases():
    done = distcomm("bench", "models", "-k", "gpt2 all_", "--list")
    assert done.stdout.splitlines() == ["models/gpt2 all_gather", "models/gpt2 all_reduce"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["modles"], "'modles' is no suite"),
        (["-k", "nothing like it"], "matches no case"),
        (["-k", "("], "not a regular expression"),
        (["--json", "missing/out.json"], "cannot write 'missing/out.json'"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(tmp_path, words, message):
    done = distcomm("bench", *words, folder=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_one_rank_skips_the_case_that_needs_a_receiver():
    cases = cases_of(distcomm("bench", "others", "-n", 1, "-k", "128KiB", "--quick", "--no-torch", "--json"))
    assert [name for name, case in cases.items() if case["skipped"]] == ["others/128KiB send"]
    assert not any(case["problems"] for case in cases.values())
