"""Plans for cards that are not present, from a config alone."""

import gzip
import json
import random
import subprocess
import sys
from pathlib import Path

import blockdraft
import pyarrow as pa
import pytest
from blockdraft.data import estimate
from blockdraft.errors import UserError
from pyarrow import parquet
from runs import command, write_lines, write_rows
from tiny_models import save_tiny_model
from transformers import AutoConfig


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """The shapes of Qwen3.6-27B."""
    folder = tmp_path_factory.mktemp("large")
    shapes = {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64, "vocab_size": 248320}
    shapes |= {"num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256, "linear_num_value_heads": 48}
    AutoConfig.for_model("qwen3_5_text", **shapes).save_pretrained(folder)
    return folder


def roles(plan):
    return [(device["targets"], device["drafters"]) for device in plan["devices"]]


def test_the_default_drafter_is_the_published_one(large):
    settings = blockdraft.plan(large, gpus="H200")["settings"]
    names = ("taps", "layers", "block_size", "window", "full_layers", "causal", "gamma", "anchors")
    assert [settings[name] for name in names] == [[1, 16, 31, 46, 61], 5, 16, 2048, [4], "none", 7, 512]


def test_the_logits_of_a_long_row_never_exist_whole(large):
    def planned(**changes):
        plan = blockdraft.plan(large, gpus="B200", batch_tokens=32768, anchors=4096, chunk_anchors=4096, **changes)
        return plan["devices"][0]["peak_gib"]

    rows = 4096 * 15
    assert planned(head_rows=rows) - planned() > 0.8 * rows * 248320 * 2 / 2**30


def test_both_models_share_every_gpu_where_they_fit(large):
    plan = blockdraft.plan(large, gpus="4xH200", steps=1000, optimizer="adamw")
    assert plan["fits"]
    assert roles(plan) == [(1, 1)] * 4
    assert plan["seconds"] == pytest.approx(1000 * plan["step_seconds"])
    alone = blockdraft.plan(large, gpus="H200", optimizer="adamw")
    assert plan["step_seconds"] == pytest.approx(alone["step_seconds"] / 4)


def test_muon_adds_its_gemms_to_each_step(large):
    def added(**changes):
        seconds = [blockdraft.plan(large, optimizer=name, **changes)["step_seconds"] for name in ("adamw", "muon")]
        return seconds[1] - seconds[0]

    layer = 3 * [(5120, 17408)] + 2 * [(4096, 5120)] + 2 * [(1024, 5120)]
    usual = sum(5 * (4 * short**2 * long + 2 * short**3) for short, long in [*5 * layer, (5120, 25600)])
    alone = added(gpus="H200")
    assert alone == pytest.approx(0.43 * usual / (0.59 * 989e12), rel=0.02)  # of five plain iterations
    assert added(gpus="H200", precision="fp8", accumulate=2) == pytest.approx(alone)
    assert alone / 8 < added(gpus="8xH200") < alone / 7  # whole matrices divide almost evenly


def test_otherwise_they_split_by_their_work(large):
    # No sharding, so no room for both.
    plan = blockdraft.plan(large, gpus="8xH100", sync_every=2, accumulate=24, optimizer="adamw")
    assert plan["fits"]
    assert roles(plan) == [(1, 0)] * 5 + [(0, 1)] * 3


def test_every_remedy_for_a_run_that_does_not_fit_does(large):
    words = ["plan", "--target", large, "--gpus", "H100", "--json"]
    plan = json.loads(command(*words).stdout)
    assert not plan["fits"]
    assert "--precision fp8" in plan["remedies"]
    assert all(json.loads(command(*words, *remedy.split()).stdout)["fits"] for remedy in plan["remedies"])


def test_a_run_that_does_not_fit_says_what_it_needs_with_the_drivers_memory(large):
    [device] = blockdraft.plan(large, gpus="H100")["devices"]
    assert device["needed_gib"] == pytest.approx(device["peak_gib"] + 1)
    text = command("plan", "--target", large, "--gpus", "H100").stdout
    assert f"does not fit: it needs {device['needed_gib']:.1f} GiB on cuda:0" in text
    assert "It would fit with --" in text


@pytest.mark.parametrize("recipe", sorted(Path(__file__).parents[3].glob("recipes/*.yaml")), ids=lambda path: path.stem)
def test_each_recipe_fits_its_cards_and_idles_no_drafter(large, tmp_path, recipe):
    shapes = {"hidden_size": 5120, "intermediate_size": 17408, "vocab_size": 248320, "num_hidden_layers": 5}
    draft = {"block_size": 16, "dflash_config": {"target_layer_ids": [1, 16, 31, 46, 61], "mask_token_id": 248070}}
    AutoConfig.for_model("qwen3", num_key_value_heads=8, **shapes, **draft).save_pretrained(tmp_path)
    init = ["--init", tmp_path] if "init:" in recipe.read_text() else []
    gpus = "H200" if "1gpu" in recipe.name else "4xH100" if "2+2" in recipe.name else "8xH100"
    plan = json.loads(command("plan", "--config", recipe, "--target", large, "--gpus", gpus, *init, "--json").stdout)
    assert (plan["fits"], plan["warnings"]) == (True, [])


def test_train_refuses_before_it_looks_for_weights(large, rows, tmp_path):
    with pytest.raises(UserError, match="does not fit"):
        blockdraft.train(large, tmp_path / "run", data=rows, device="cpu", mlp_width=2**24)
    assert not (tmp_path / "run").exists()


def test_no_more_drafters_are_planned_than_a_step_has_micro_batches(large):
    plan = blockdraft.plan(large, gpus="8xH200", accumulate=2)
    assert sum(drafters for _, drafters in roles(plan)) == 2
    assert "Use --accumulate 8" in plan["warnings"][0]


def test_idle_drafters_are_warned_of(large):
    split = {"gpus": "8xH100", "drafter_devices": "cuda:5,cuda:6,cuda:7"}
    [warning] = blockdraft.plan(large, accumulate=4, **split)["warnings"]
    assert "idle for 33%" in warning
    assert "--accumulate 6" in warning
    assert blockdraft.plan(large, accumulate=6, **split)["warnings"] == []


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp8"])
def test_a_processor_without_bf16_instructions_is_warned_of(large, precision):
    has_bf16 = {"avx512_bf16", "amx_bf16", "bf16"} & set(Path("/proc/cpuinfo").read_text().split())
    warnings = blockdraft.plan(large, device="cpu", precision=precision)["warnings"]
    assert ["no bf16 instructions" in text for text in warnings] == ([] if has_bf16 or precision == "fp32" else [True])


@pytest.mark.parametrize("gpus", ["0xH200", "8xZ80", "-1xH200", ""])
def test_unknown_cards_are_refused(large, gpus):
    with pytest.raises(UserError, match="--gpus takes a count and a card"):
        blockdraft.plan(large, gpus=gpus)


@pytest.mark.parametrize(
    ("given", "weighting"), [({}, "dpace"), ({"gamma": 3}, "decay"), ({"gamma": 3, "weighting": "dpace"}, "dpace")]
)
def test_a_gamma_asks_for_decay(target, given, weighting):
    assert blockdraft.plan(target, device="cpu", **given)["settings"]["weighting"] == weighting


def test_fp8_is_refused_for_a_card_without_it(target):
    with pytest.raises(UserError, match=r"A100.* has no FP8"):
        blockdraft.plan(target, gpus="8xA100", precision="fp8")


PEAK = """import json, re, sys, blockdraft
blockdraft.train(**json.loads(sys.argv[1]))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""


def test_a_real_step_holds_no_whole_logits(settings, tmp_path):
    save_tiny_model("qwen3", tmp_path / "target", vocab_size=151936, eos_token_id=None)
    chosen = settings | {"target": tmp_path / "target", "data": write_rows(tmp_path / "rows.jsonl", 1, (200, 200))}
    chosen |= {"block_size": 16, "batch_tokens": 200, "anchors": 128, "steps": 1, "accumulate": 1, "held_out": 0}

    def peak_bytes(name, **changes):
        keywords = json.dumps(chosen | changes | {"out": tmp_path / name}, default=str)
        return 1024 * int(subprocess.check_output([sys.executable, "-c", PEAK, keywords]))

    logit_bytes = 128 * 15 * 151936 * 4
    assert peak_bytes("whole", head_rows=128 * 15) - peak_bytes("planned") > logit_bytes / 2


def prompts(path, count, length=200):
    return write_lines(path, [{"input_ids": [3 + n % 100] * length} for n in range(count)])


def test_the_whole_job_has_replies_and_training(large, tmp_path):
    def planned(gpus="H200", **changes):
        return blockdraft.plan(large, gpus=gpus, data=prompts(tmp_path / "prompts.jsonl", 20_000), epochs=2, **changes)

    plan = planned(reply_tokens=512)
    hours, data = plan["hours"], plan["data"]
    assert (data["replies"], data["tokens"]) == (pytest.approx(20_000, rel=0.02), pytest.approx(20_000 * 712, rel=0.02))
    assert not data["counted"]
    assert hours["training"] == pytest.approx(2 * data["tokens"] / plan["tokens_per_second"] / 3600)
    assert plan["gpu_hours"] == hours["total"] == pytest.approx(hours["replies"] + hours["training"])
    # No step can be faster than its products at the card's peak.
    assert 3000 < data["replies"] * 512 / (hours["replies"] * 3600) < 989e12 / 54e9
    assert plan["disk_gib"] > 3 * 19

    assert planned(reply_tokens=1024)["hours"]["replies"] > 1.7 * hours["replies"]
    on_four = planned("4xH200", reply_tokens=512)
    assert on_four["hours"]["replies"] == pytest.approx(hours["replies"] / 4)
    assert on_four["gpu_hours"] == pytest.approx(4 * on_four["hours"]["total"])
    assert planned(sample=1000)["data"]["replies"] == 1000
    assert planned(server="http://127.0.0.1:1")["hours"]["replies"] is None
    with pytest.raises(UserError, match="--reply-tokens must be"):
        planned(reply_tokens=2000)


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_small_data_is_counted(target, rows, share):
    plan = blockdraft.plan(target, data=rows, regenerate_share=share, reply_tokens=5)
    assert (plan["data"]["replies"], plan["data"]["counted"]) == (40 * share, True)
    if not share:
        assert plan["data"]["tokens"] == sum(
            len(json.loads(line)["input_ids"]) for line in rows.read_text().splitlines()
        )
        assert plan["hours"]["replies"] == plan["gpu_hours"] == 0


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz", ".json", ".parquet"])
def test_large_files_are_scaled_up_from_their_start(target, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(estimate, "COUNTED_BYTES", 200_000)
    draw = random.Random(0)
    records = [{"input_ids": [draw.randrange(250) for _ in range(draw.randint(5, 60))]} for _ in range(6000)]
    path, lines = tmp_path / f"prompts{suffix}", "\n".join(map(json.dumps, records)).encode()
    if suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(records), path)
    else:
        path.write_bytes({".json": json.dumps(records).encode(), ".jsonl.gz": gzip.compress(lines)}.get(suffix, lines))
    assert blockdraft.plan(target, data=path)["data"]["replies"] == pytest.approx(6000, rel=0.1)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"title": "a"}, "No row of"),
        ({"input_ids": [1, 999]}, "outside the target's vocabulary"),
        ({"input_ids": [1, 2, 3], "loss_mask": [0, 0, 1]}, "no trainable token"),
    ],
)
def test_it_says_when_train_would_refuse_the_data(settings, tmp_path, record, cause):
    chosen = settings | {"data": write_lines(tmp_path / "rows.jsonl", [record] * 3)}
    [warning] = blockdraft.plan(**chosen)["warnings"]
    assert "would refuse the data" in warning
    assert cause in warning
    with pytest.raises(UserError, match=cause):
        blockdraft.train(out=tmp_path / "run", **chosen)


def test_it_says_when_train_would_refuse_the_prompts_to_evaluate_on(settings, tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", [{"input_ids": [1, 2, 3, 4], "loss_mask": [0, 0, 1, 1]}] * 3)
    assert blockdraft.plan(**settings | {"data": rows, "eval_data": [rows]})["warnings"] == []
    chosen = settings | {"data": rows, "eval_data": [write_lines(tmp_path / "other.jsonl", [{"title": "a"}])]}
    [warning] = blockdraft.plan(**chosen)["warnings"]
    assert "would refuse --eval-data: No row of" in warning
    with pytest.raises(UserError, match="No row of"):
        blockdraft.train(out=tmp_path / "run", **chosen)
    [warning] = blockdraft.plan(**chosen | {"eval_data": [tmp_path / "missing.jsonl"]})["warnings"]
    assert "missing.jsonl" in warning


def test_a_long_row_s_features_are_planned_once(large, tmp_path):
    def planned(length, gpus="H200"):
        mask = [0] * (length - 2048) + [1] * 2048
        data = write_lines(tmp_path / "rows.jsonl", [{"input_ids": [5] * length, "loss_mask": mask}])
        return blockdraft.plan(large, gpus=gpus, precision="fp8", data=data, max_length=2**17)

    half, whole = planned(2**16), planned(2**17)
    assert (whole["fits"], whole["longest_row"], whole["warnings"]) == (True, 2**17, [])
    features, keys_and_values = 5 * 5120 * 2, 16 * 2 * 4 * 256 * 2
    growth = (whole["devices"][0]["peak_gib"] - half["devices"][0]["peak_gib"]) * 2**30 / 2**16
    assert features + keys_and_values < growth < 6 * features

    small = planned(2**17, gpus="H100")
    assert small["fits"]
    assert "fit in memory" in small["warnings"][0]


def test_a_long_row_s_time_counts_its_attention_and_only_its_anchors(large, tmp_path):
    def seconds_a_token(length, trained):
        mask = [0] * (length - trained) + [1] * trained
        data = write_lines(tmp_path / "rows.jsonl", [{"input_ids": [5] * length, "loss_mask": mask}])
        return 1 / blockdraft.plan(large, gpus="H200", data=data, max_length=2**17)["tokens_per_second"]

    short = seconds_a_token(4096, 4096)
    assert seconds_a_token(8192, 8192) == pytest.approx(short, rel=0.03)
    assert seconds_a_token(8192, 2048) < 0.85 * short
    assert seconds_a_token(2**16, 2**16) > 1.1 * short
