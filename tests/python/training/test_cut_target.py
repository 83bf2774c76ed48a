"""A target that is cut between its layers gives what the whole one does, and `plan` cuts one that fits no GPU."""

import json
from types import SimpleNamespace

import blockdraft
import pytest
from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.training import rank_devices
from runs import assert_same_state, command, kill_at_random, write_lines
from test_long_rows import row
from test_plan import large  # noqa: F401
from tiny_models import save_tiny_model
from transformers import AutoConfig

TWO, THREE = "cpu+cpu", "cpu+cpu+cpu"


@pytest.fixture(scope="module")
def hybrid(settings, tmp_path_factory):
    """It has short and long rows, and a loss that needs the final hidden state."""
    folder = tmp_path_factory.mktemp("hybrid")
    save_tiny_model("qwen3_5", folder / "target", eos_token_id=None)
    rows = [row(length, (length - 9, length), seed=seed) for seed, length in enumerate([30, 150, 20, 64, 12] * 5)]
    data = write_lines(folder / "rows.jsonl", rows)
    return settings | {"target": folder / "target", "data": data, "loss": "ce,kl", "held_out": 0.2}


@pytest.fixture(scope="module")
def whole(hybrid, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    return out, blockdraft.train(out=out, **hybrid)


@pytest.mark.parametrize(("devices", "workers"), [(TWO, 2), (THREE, 3), (f"{TWO},cpu,{THREE}", 6)])
def test_training_ends_in_the_same_state(hybrid, whole, tmp_path, devices, workers):
    summary = blockdraft.train(out=tmp_path, target_devices=devices, **hybrid)
    assert_same_state(whole[0], tmp_path)
    assert summary["acceptance_length"] == whole[1]["acceptance_length"]
    assert [each["role"] for each in summary["workers"]].count("target") == workers


def test_stages_that_copy_through_the_host_end_in_the_same_state(hybrid, whole, tmp_path):
    blockdraft.train(out=tmp_path, target_devices=THREE, host_staging=True, **hybrid)
    assert_same_state(whole[0], tmp_path)


def test_stages_after_the_last_tap_are_not_run(settings, tmp_path):
    shallow = settings | {"taps": "0,1", "layers": 2}
    blockdraft.train(out=tmp_path / "whole", **shallow)
    blockdraft.train(out=tmp_path / "cut", target_devices="cpu+cpu+cpu+cpu", cache_features="memory", **shallow)
    assert_same_state(tmp_path / "whole", tmp_path / "cut")


def test_a_killed_run_resumes_with_another_cut(settings, tmp_path):
    chosen = settings | {"steps": 90}
    blockdraft.train(out=tmp_path / "unbroken", **chosen)
    kill_at_random(chosen | {"target_devices": THREE}, tmp_path / "killed", 2)
    assert blockdraft.train(out=tmp_path / "killed", target_devices=TWO, **chosen)["resumed_from"] > 0
    assert_same_state(tmp_path / "unbroken", tmp_path / "killed")


def test_eval_and_generate_give_the_same(hybrid, whole):
    def results(**devices):
        target, drafter = hybrid["target"], whole[0] / "drafter"
        text = blockdraft.generate(target, [5, 6, 7], drafter=drafter, tree_budget=15, max_new_tokens=20, **devices)
        figures = blockdraft.evaluate(target, drafter, data=hybrid["data"], max_rows=5, max_new_tokens=12, **devices)
        return text.tokens, text.round_lengths, figures["methods"]

    assert results(target_devices=THREE) == results(device="cpu")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"target_devices": "cpu+"}, "a device on each side of a"),
        ({"target_devices": "cpu+gpu"}, 'Unknown device "gpu"'),
        ({"target_devices": "+".join(["cpu"] * 5)}, "4 layers cannot be cut over 5 devices"),
        ({"drafter_devices": TWO}, "A drafter cannot be cut"),
    ],
)
def test_a_bad_cut_is_refused(settings, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        blockdraft.train(out=tmp_path, **settings | flags)


def test_a_command_that_runs_one_target_refuses_two(target):
    with pytest.raises(UserError, match="runs one target"):
        blockdraft.generate(target, [5], target_devices="cpu,cpu")


@pytest.fixture(scope="module")
def huge(tmp_path_factory):
    """The shapes of Qwen3-235B-A22B-FP8."""
    folder = tmp_path_factory.mktemp("huge")
    shapes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 94, "vocab_size": 151936}
    shapes |= {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128}
    shapes |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    AutoConfig.for_model("qwen3_moe", **shapes, quantization_config=fp8).save_pretrained(folder)
    return folder


def test_a_target_that_fits_no_gpu_is_cut(huge):
    plan = blockdraft.plan(huge, gpus="8xH100")
    assert plan["fits"]
    assert all(sum(cut["layers"]) == 94 and len(cut["layers"]) >= 4 for cut in plan["cut_targets"])
    assert sum(device["peak_gib"] for device in plan["devices"]) > 235e9 / 2**30 * len(plan["cut_targets"]) > 0
    assert plan["writers"] == [cut["devices"] for cut in plan["cut_targets"]]
    assert engine.plan_replies(huge, plan, "8xH100", 1000, 200, 1000, 4096)["writers"] == len(plan["writers"])


def test_a_target_that_fits_no_cut_gets_the_reason(huge):
    result = command("plan", "--target", huge, "--gpus", "2xH100", "--json")
    plan = json.loads(result.stdout)
    assert not plan["fits"]
    assert [cut["devices"] for cut in plan["cut_targets"]] == ["cuda:0+cuda:1"]
    assert all(device["peak_gib"] > 235e9 / 2**30 / 2 - 5 for device in plan["devices"])


def test_a_stage_that_shares_its_gpu_with_a_drafter_gets_fewer_layers(large):  # noqa: F811
    plan = blockdraft.plan(large, gpus="2xH200", target_devices="cuda:0+cuda:1", drafter_devices="cuda:1")
    (cut,) = plan["cut_targets"]
    assert cut["layers"][0] > 1.5 * cut["layers"][1]
    alone = blockdraft.plan(large, gpus="H200")["step_seconds"]
    assert alone / 2 < plan["step_seconds"] < alone


def test_replies_are_written_on_as_few_gpus_as_hold_the_target(large, huge):  # noqa: F811
    assert engine.writer_devices(large, "", "2xH100") == ["cuda:0", "cuda:1"]
    assert engine.writer_devices(large, "fp8", "4xRTX-4090") == ["cuda:0+cuda:1", "cuda:2+cuda:3"]
    assert engine.writer_devices(huge, "", "8xH100") == ["cuda:0+cuda:1+cuda:2+cuda:3", "cuda:4+cuda:5+cuda:6+cuda:7"]


def test_every_cut_target_has_room_for_all_its_layers_to_write_replies(huge):
    devices = "cuda:0+cuda:1+cuda:2+cuda:3,cuda:4+cuda:5+cuda:6+cuda:7"
    chosen = {"target_devices": devices, "drafter_devices": "cuda:8", "taps": "1,20,46", "loss": "ce"}
    plan = blockdraft.plan(huge, gpus="9xH100", labels="data", **chosen)
    assert plan["fits"]
    assert max(count for cut in plan["cut_targets"] for count in cut["layers"]) * 235e9 / 94 < 80 * 2**30


def test_a_long_row_does_not_have_a_target_cut_that_fits_whole(large, tmp_path):  # noqa: F811
    data = write_lines(tmp_path / "rows.jsonl", [row(200_000, (199_000, 200_000))])
    plan = blockdraft.plan(large, data=data, gpus="8xL40S", precision="fp8", max_length=200_000, held_out=0)
    assert plan["fits"] and not plan["cut_targets"]
    assert 4096 < plan["longest_row"] < 200_000


def test_a_slow_link_adds_to_the_step_and_gets_a_warning(large):  # noqa: F811
    def planned(card, accumulate):
        devices = {"target_devices": "cuda:0,cuda:1,cuda:2,cuda:3", "drafter_devices": "cuda:4,cuda:5,cuda:6,cuda:7"}
        plan = blockdraft.plan(large, gpus=f"8x{card}", precision="fp8", accumulate=accumulate, **devices)
        return plan["step_seconds"] / accumulate, any("exchanging gradients" in each for each in plan["warnings"])

    (often, warns), (seldom, warns_still) = planned("RTX-PRO-6000", 4), planned("RTX-PRO-6000", 64)
    assert often > 1.25 * seldom
    assert (warns, warns_still, planned("H200", 4)[1]) == (True, False, False)


def test_processes_that_name_the_same_gpus_share_them_out(monkeypatch):
    monkeypatch.setattr(rank_devices, "gpu_ids", lambda names: [f"own {name}" for name in names if name != "cpu"])

    def share(names, rank):
        """Two machines with two processes each."""
        other = [f"other {name}" for name in names]
        cluster = SimpleNamespace(rank=rank, gather=lambda own: [other, other, own, own])
        return rank_devices.own_share("--target-devices", names, cluster)

    names = ["cuda:0+cuda:1", "cuda:2", "cuda:4+cuda:5", "cuda:6"]
    assert (share(names, 2), share(names, 3)) == (names[:2], names[2:])
    assert share(["cpu"], 3) == ["cpu"]
    with pytest.raises(UserError, match="2 processes on this machine were given --target-devices cuda:0, and each"):
        share(["cuda:0"], 2)
