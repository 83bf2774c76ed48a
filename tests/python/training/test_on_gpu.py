"""The pipeline with its kernels, streams and graphs. The tests named `several` need two GPUs or more."""

import re
from functools import partial

import blockdraft
import pytest
import torch
from devices import NEEDS_GPU
from runs import assert_same_state, finish, kill_at_random, losses, metrics, start, write_rows
from tiny_models import save_tiny_model

GPUS = [f"cuda:{index}" for index in range(torch.cuda.device_count())]

pytestmark = NEEDS_GPU
several = pytest.mark.skipif(len(GPUS) < 2, reason="needs two GPUs")


@pytest.fixture(scope="module")
def on_gpu(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    shapes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "vocab_size": 512}
    delta = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 4}
    save_tiny_model("qwen3_5", folder / "target", eos_token_id=None, **shapes, **delta)
    return settings | {
        "target": folder / "target",
        "data": write_rows(folder / "rows.jsonl", count=600, lengths=(3, 256)),
        "device": "cuda:0",
        "taps": "0,2",
        "block_size": 8,
        "window": 48,
        "batch_tokens": 256,
        "anchors": 32,
        "chunk_anchors": 16,
        "accumulate": 6,
        "steps": 40,
        "lr": 1e-3,
        "stall_timeout": 30,
    }


@pytest.fixture(scope="module")
def plain(on_gpu, tmp_path_factory):
    out = tmp_path_factory.mktemp("plain")
    summary = blockdraft.train(out=out, **on_gpu)
    assert summary["graphs"], summary["kernels"]
    return out


def split(targets, drafters):
    return {"target_devices": ",".join(targets), "drafter_devices": ",".join(drafters)}


def assert_similar_losses(first, second):
    assert losses(second) == pytest.approx(losses(first), rel=5e-3)


@pytest.mark.parametrize(
    "changes",
    [
        {"graphs": False},
        {"host_staging": True},
        {"cache_features": "disk"},
        {"target_devices": "cuda:0,cuda:0,cuda:0"},
        {"target_devices": "cuda:0+cuda:0+cuda:0"},
        {"target_devices": "cuda:0+cuda:0", "host_staging": True},
    ],
    ids=str,
)
def test_how_the_work_is_sent_changes_no_bit(on_gpu, plain, tmp_path, changes):
    blockdraft.train(out=tmp_path, **on_gpu | changes)
    assert_same_state(plain, tmp_path)


@pytest.mark.parametrize("changes", [{"loss": "ce:0.2,lk:0.8", "weighting": "dpace"}, {"optimizer": "muon"}], ids=str)
def test_other_objectives_and_optimizers_follow_their_reference(on_gpu, tmp_path, changes):
    chosen = on_gpu | changes | {"drafter_devices": "cuda:0,cuda:0", "steps": 20}
    summary = blockdraft.train(out=tmp_path / "fused", **chosen)
    blockdraft.train(out=tmp_path / "reference", **chosen | {"precision": "fp32"})
    assert summary["graphs"]
    assert metrics(tmp_path / "fused")[-2]["reserved_gib"] == summary["reserved_gib_at_start"]
    assert_similar_losses(tmp_path / "reference", tmp_path / "fused")


def test_no_gemm_runs_in_a_grid_of_thread_blocks(on_gpu, tmp_path):
    """At these sizes cuBLAS would take clusters of 4 x 2, which can fault on a card that processes share."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("reads the names of cuBLAS's kernels for Hopper")
    shapes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    save_tiny_model("llama", tmp_path / "target", eos_token_id=None, **shapes)
    changes = {"target": tmp_path / "target", "taps": "0,1", "optimizer": "muon", "steps": 2, "cache_dir": tmp_path}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        blockdraft.train(out=tmp_path / "run", **on_gpu | changes)
    GEMMs = {event.name for event in profile.events() if event.name.startswith("nvjet")}
    assert GEMMs
    assert {name for name in GEMMs if not re.search(r"_(1x\d+|\d+x1)_[hv]_", name)} == set()


@pytest.mark.parametrize("changes", [{"arch": "dflash2"}, {"arch": "dspark", "loss": "ce:0.1,tv:1.8"}], ids=str)
def test_a_variant_trains_and_decodes_in_graphs(on_gpu, tmp_path, changes):
    chosen = on_gpu | changes | {"steps": 12, "accumulate": 2, "head_rows": 64, "eval_prompts": 4}
    summary = blockdraft.train(out=tmp_path / "fused", **chosen)
    assert summary["graphs"], summary["kernels"]
    assert metrics(tmp_path / "fused")[-2]["reserved_gib"] == summary["reserved_gib_at_start"]
    blockdraft.train(out=tmp_path / "direct", graphs=False, **chosen)
    assert_same_state(tmp_path / "fused", tmp_path / "direct")
    tolerances = {"fp32": 2e-2} | ({"fp8": 5e-2} if torch.cuda.get_device_capability() >= (8, 9) else {})
    for precision, tolerance in tolerances.items():
        blockdraft.train(out=tmp_path / precision, precision=precision, **chosen)
        assert losses(tmp_path / "fused") == pytest.approx(losses(tmp_path / precision), rel=tolerance)

    generate = partial(blockdraft.generate, chosen["target"], [5, 6, 7], max_new_tokens=8, device="cuda:0")
    for budget in (0, 20):
        assert generate(drafter=summary["drafter"], tree_budget=budget).tokens == generate().tokens


@pytest.mark.parametrize("changes", [{"loss": "ce"}, {"loss": "kl"}, {"arch": "dspark", "loss": "tv"}], ids=str)
def test_underfull_batches_run_in_graphs_of_several_shapes(on_gpu, tmp_path, changes):
    rows = write_rows(tmp_path / "rows.jsonl", count=100, lengths=(520, 1024))  # one to a batch, and attention is tuned
    sizes = {"batch_tokens": 1024, "anchors": 512, "chunk_anchors": 256, "head_rows": 1000}
    chosen = on_gpu | changes | sizes | {"data": rows, "accumulate": 2, "steps": 20}
    summary = blockdraft.train(out=tmp_path / "fused", **chosen)
    assert summary["graphs"], summary["kernels"]
    assert summary["shapes"] > 2
    assert metrics(tmp_path / "fused")[-2]["reserved_gib"] == summary["reserved_gib_at_start"]
    blockdraft.train(out=tmp_path / "direct", graphs=False, **chosen)
    assert_same_state(tmp_path / "fused", tmp_path / "direct")
    blockdraft.train(out=tmp_path / "reference", precision="fp32", **chosen)
    assert losses(tmp_path / "fused") == pytest.approx(losses(tmp_path / "reference"), rel=2e-2)


@several
def test_a_target_that_is_cut_over_several_gpus(on_gpu, plain, tmp_path):
    summary = blockdraft.train(out=tmp_path, **on_gpu | split(["+".join(GPUS[:4])], GPUS[:1]))
    assert summary["graphs"]
    assert_similar_losses(plain, tmp_path)


def test_kernels_follow_their_fp32_reference(on_gpu, plain, tmp_path):
    blockdraft.train(out=tmp_path, **on_gpu | {"precision": "fp32"})
    assert_similar_losses(plain, tmp_path)


@pytest.mark.parametrize(
    "changes",
    [split(["cuda:0"] * 5, ["cuda:0"] * 3), {"kernels": "portable"}],
    ids=str,
)
def test_other_workers_and_kernels_give_similar_losses(on_gpu, plain, tmp_path, changes):
    blockdraft.train(out=tmp_path, **on_gpu | changes)
    assert_similar_losses(plain, tmp_path)


def test_workers_on_the_cpu_join_those_on_the_gpu(on_gpu, plain, tmp_path):
    warm = on_gpu | {"init": plain / "drafter", "steps": 10}  # a seed draws other weights on the CPU
    blockdraft.train(out=tmp_path / "gpu", **warm)
    blockdraft.train(out=tmp_path / "mixed", **warm | split(["cpu", "cuda:0"], ["cuda:0", "cpu"]))
    assert_similar_losses(tmp_path / "gpu", tmp_path / "mixed")


def test_memory_stays_flat_over_2000_steps_of_eight_workers(on_gpu, tmp_path):
    changes = split(["cuda:0"] * 5, ["cuda:0"] * 3) | {
        "steps": 2000,
        "accumulate": 4,
        "eval_every": 200,
        "save_every": 150,
    }
    summary = blockdraft.train(out=tmp_path, **on_gpu | changes)
    assert summary["graphs"]
    assert summary["skipped_steps"] == 0
    assert {line["reserved_gib"] for line in metrics(tmp_path) if "loss" in line} == {summary["reserved_gib_at_start"]}


def test_a_run_killed_three_times_ends_as_the_unbroken_one(on_gpu, tmp_path):
    chosen = on_gpu | split(["cuda:0"] * 2, ["cuda:0"] * 2) | {"steps": 200}
    kill_at_random(chosen, tmp_path / "killed", 3)
    assert blockdraft.train(out=tmp_path / "killed", **chosen)["resumed_from"] > 0
    blockdraft.train(out=tmp_path / "unbroken", **chosen)
    assert_same_state(tmp_path / "unbroken", tmp_path / "killed")


def test_one_process_for_each_gpu_over_nccl(on_gpu, plain, tmp_path):
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(len(GPUS)))
    summary = finish(start(on_gpu | {"device": "cuda"}, tmp_path, torchrun))
    assert sorted({worker["device"] for worker in summary["workers"]}) == sorted(GPUS)
    assert_similar_losses(plain, tmp_path)


@several
@pytest.mark.parametrize("host_staging", [False, True])
def test_several_gpus_give_the_bits_of_as_many_workers_on_one(on_gpu, tmp_path, host_staging):
    blockdraft.train(out=tmp_path / "one", **on_gpu | split(["cuda:0"], ["cuda:0"] * len(GPUS)))
    blockdraft.train(out=tmp_path / "all", host_staging=host_staging, **on_gpu | split(GPUS, GPUS))
    assert_same_state(tmp_path / "one", tmp_path / "all")
