"""Training on the hidden states of a server."""

import json
import shutil
import socket
import threading
from contextlib import ExitStack

import blockdraft
import pytest
import torch
from blockdraft.data.writing import connection
from blockdraft.errors import UserError
from blockdraft.export import export_drafter
from devices import DEVICES
from extracting_server import ExtractingServer, launched_ids
from runs import assert_same_state, command, finish, flags, losses, start, write_lines, write_rows
from safetensors.torch import load_file
from test_long_rows import row, write_turns
from test_resume import interrupt
from tiny_models import randomise, tiny_model
from torchrun import TORCHRUN
from transformers import AutoConfig, AutoModelForCausalLM

UNUSED_URL = "http://unused.invalid"  # `plan` sends nothing
TAPS, LAYER_IDS = [1, 2], [2, 3, 4]
_SIZES = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 4, "intermediate_size": 96}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
OTHER_FAMILIES = {
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0},
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 3.0},  # gains less 1, and tied tables
    "starcoder2": {},  # LayerNorm with a bias
    "cohere": {"logit_scale": 0.5},  # and without
    "deepseek_v3": _LATENT | _EXPERTS | {"num_key_value_heads": 4, "first_k_dense_replace": 2},
}


def save_other_family(family, folder, **options):
    config = AutoConfig.for_model(family, **_SIZES | OTHER_FAMILIES[family])
    model = randomise(AutoModelForCausalLM.from_config(config)).eval()
    model.save_pretrained(folder, **options)
    return model


@pytest.fixture(scope="module")
def own():
    """The model of the `target` fixture."""
    return tiny_model("qwen3", eos_token_id=None)


@pytest.fixture
def serve(own, tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "FIRST_PAUSE_SECONDS", 0.001)
    with ExitStack() as cleanup:
        yield lambda model=own, ids=LAYER_IDS: cleanup.enter_context(ExtractingServer(model, ids, tmp_path / "states"))


@pytest.fixture
def short(settings):
    return settings | {"taps": TAPS, "steps": 3, "max_new_tokens": 6}


@pytest.fixture
def granite(short, tmp_path):
    """Settings for a family that the engine does not run, and its model."""
    return short | {"target": tmp_path / "granite"}, save_other_family("granite", tmp_path / "granite")


def rows_asked(server):
    """Less the probes and the replies."""
    return [prompt for prompt, body in server.requests if body["max_tokens"] == 1 and "logprobs" not in body]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("changes", [{}, {"loss": "ce,kl", "labels": "target", "taps": [0, 3], "scale_features": True}])
def test_a_server_gives_the_losses_of_our_own_target(short, serve, tmp_path, changes, device):
    chosen = short | changes | {"device": device}
    server = serve(ids=launched_ids(blockdraft.plan(**chosen, feature_server=UNUSED_URL)["feature_server"]["launch"]))
    native = blockdraft.train(out=tmp_path / "native", **chosen)
    served = blockdraft.train(out=tmp_path / "served", feature_server=server.url, **chosen)

    tolerance = 1e-4 if device == "cpu" else 5e-2
    assert losses(tmp_path / "served") == pytest.approx(losses(tmp_path / "native"), rel=tolerance)
    for key in ("agreement", "acceptance_length", "lookup_acceptance_length"):
        assert served[key] == pytest.approx(native[key], abs=tolerance)
    assert served["feature_server"] == {"layer_ids": server.layer_ids, "unchecked_layer_ids": []}
    assert not list(server.storage.iterdir())


@pytest.mark.parametrize("data", ["long rows", "a tree"])
@pytest.mark.parametrize("drafter", [{"window": 0, "loss": "kl"}, {"window": 20, "full_layers": []}])
def test_rows_in_parts_give_those_losses_too_and_are_sent_whole(short, serve, tmp_path, data, drafter):
    lengths = [30, 200, 65, 150]
    rows = [row(length, (length - 10, length), seed=seed) for seed, length in enumerate(lengths)]
    path = write_turns(tmp_path, joined=True) if data == "a tree" else write_lines(tmp_path / "rows.jsonl", rows)
    chosen = short | drafter | {"data": path, "held_out": 0, "mask_token_id": 255, "target_devices": "cpu,cpu"}
    server = serve()
    blockdraft.train(out=tmp_path / "native", **chosen)
    blockdraft.train(out=tmp_path / "served", feature_server=server.url, **chosen)

    assert losses(tmp_path / "served") == pytest.approx(losses(tmp_path / "native"), rel=1e-4)
    assert set(map(len, rows_asked(server))) == ({49, 170, 75, 212} if data == "a tree" else set(lengths))
    assert not list(server.storage.iterdir())


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_another_family_trains_from_the_shards_of_its_vocabulary(short, serve, tmp_path, family):
    folder = tmp_path / family
    model = save_other_family(family, folder, max_shard_size="60KB")
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    unneeded = set(shards.values()) - {shard for name, shard in shards.items() if ".layers." not in name}
    assert unneeded
    for shard in unneeded:
        (folder / shard).unlink()
    prompts = [row(length, seed=length)["input_ids"] for length in range(8, 14)]
    replies = [model.generate(torch.tensor([each]), max_new_tokens=8, do_sample=False)[0].tolist() for each in prompts]
    rows = [
        {"input_ids": whole, "loss_mask": [int(index >= len(prompt)) for index in range(len(whole))]}
        for prompt, whole in zip(prompts, replies, strict=True)
    ]
    chosen = short | {"target": folder, "data": write_lines(tmp_path / "rows.jsonl", rows), "held_out": 0}
    chosen |= {"loss": "kl", "steps": 6, "accumulate": 2}
    summary = blockdraft.train(out=tmp_path / "run", feature_server=serve(model).url, **chosen)

    assert summary["agreement"] == 1  # so the final norm and the head are the model's
    assert losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0]
    assert (summary["problems"], summary["feature_server"]["unchecked_layer_ids"]) == ([], [2, 3])
    assert "vLLM" in export_drafter(tmp_path / "run", folder, tmp_path / "exported", "hf").launch


def test_without_a_server_another_family_is_told_of_the_flag(granite, tmp_path):
    with pytest.raises(UserError, match=r'"granite" is not implemented.*--feature-server'):
        blockdraft.train(out=tmp_path / "run", **granite[0])


def test_plan_prints_the_launch_line_from_the_config_alone(granite):
    chosen = granite[0] | {"taps": "1,2", "max_length": 100, "copy_share": 0.2}
    (chosen["target"] / "model.safetensors").unlink()
    line = command("plan", *flags(chosen), "--feature-server", UNUSED_URL).stdout.splitlines()[-1]
    assert line.startswith(f"  vllm serve {chosen['target']} ") and "--max-model-len 107 " in line
    assert launched_ids(line) == LAYER_IDS


def test_it_writes_missing_replies_held_out_replies_and_exercises(granite, serve, tmp_path):
    chosen, model = granite
    data = write_rows(tmp_path / "rows.jsonl", count=20)
    server = serve(model)
    chosen |= {"data": data, "keep_replies": False, "copy_share": 0.3, "cache_dir": tmp_path / "cache"}
    summary = blockdraft.train(out=tmp_path / "run", feature_server=server.url, **chosen)

    assert (summary["data"]["rows"] + summary["data"]["held_out_prompts"], summary["agreement"]) == (20, 1)
    record = json.loads((tmp_path / "run/run.json").read_text())
    for prompt, reply in zip(record["split"]["prompts"], record["replies"], strict=True):
        assert model.generate(torch.tensor([prompt]), max_new_tokens=6)[0, len(prompt) :].tolist() == reply
    [exercises] = (tmp_path / "run").glob("*exercises*")
    written = [[token for token in text if token >= 0] for text in load_file(exercises)["tokens"].tolist()]
    assert any(written) and all(text in rows_asked(server) for text in written if text)
    assert not list(server.storage.iterdir())


def test_a_run_resumes_with_another_url(short, serve, tmp_path):
    chosen, first, second, whole = short | {"steps": 14, "accumulate": 1, "eval_every": 0}, serve(), serve(), serve()
    blockdraft.train(out=tmp_path / "whole", feature_server=whole.url, **chosen)
    reached = interrupt(chosen | {"feature_server": first.url}, tmp_path / "run", 2)
    assert not list(first.storage.iterdir())
    with pytest.raises(UserError, match="began with --feature-server"):
        blockdraft.train(out=tmp_path / "run", **chosen)
    assert blockdraft.train(out=tmp_path / "run", feature_server=second.url, **chosen)["resumed_from"] == reached < 14

    assert_same_state(tmp_path / "whole", tmp_path / "run")
    assert len(rows_asked(second)) < len(rows_asked(whole))


def test_processes_each_ask_for_their_own_rows(short, serve, tmp_path):
    chosen, alone, shared = short | {"taps": "1,2", "accumulate": 2}, serve(), serve()
    blockdraft.train(out=tmp_path / "one", feature_server=alone.url, **chosen)
    finish(start(chosen | {"feature_server": shared.url}, tmp_path / "two", TORCHRUN))

    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-4)
    assert sorted(rows_asked(shared)) == sorted(rows_asked(alone))
    assert not list(shared.storage.iterdir())


def test_states_in_another_dtype_are_converted(short, serve, tmp_path):
    chosen = short | {"data": write_lines(tmp_path / "rows.jsonl", [row(600, (500, 600))]), "batch_tokens": 640}
    chosen |= {"held_out": 0, "accumulate": 1, "steps": 1}
    server = serve()
    server.spoil = change("hidden_states", torch.Tensor.half)
    blockdraft.train(out=tmp_path / "native", **chosen)
    blockdraft.train(out=tmp_path / "served", feature_server=server.url, **chosen)
    assert losses(tmp_path / "served") == pytest.approx(losses(tmp_path / "native"), rel=1e-3)


def test_requests_run_ahead_within_a_bound(short, serve, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", count=12, lengths=(40, 60))  # one in each micro-batch
    chosen = short | {"data": data, "held_out": 0, "steps": 12}
    plain, cached = serve(), serve()
    blockdraft.train(out=tmp_path / "cached", feature_server=cached.url, cache_features="memory", **chosen)
    blockdraft.train(out=tmp_path / "plain", feature_server=plain.url, **chosen)
    assert 2 <= plain.most_files <= 5
    assert len(rows_asked(plain)) - len(rows_asked(cached)) == 24  # two epochs
    assert losses(tmp_path / "plain") == losses(tmp_path / "cached")


def test_fewer_long_rows_are_requested_ahead(short, serve, tmp_path):
    rows = [row(400, (390, 400), seed=seed) for seed in range(8)]  # each has the tokens of six micro-batches
    chosen = short | {"data": write_lines(tmp_path / "rows.jsonl", rows), "held_out": 0, "mask_token_id": 255}
    server = serve()
    blockdraft.train(out=tmp_path / "run", feature_server=server.url, **chosen)
    assert 1 <= server.most_files <= 2


def test_a_server_that_hangs_is_left_out_before_the_run_stalls(short, serve, tmp_path, capsys):
    steady, hanging, is_over = serve(), serve(), threading.Event()

    def hang(line):
        hanging.fault = lambda prompt: is_over.wait() and (500, {})

    chosen = short | {"steps": 12, "stall_timeout": 15, "feature_server": [hanging.url, steady.url]}
    try:
        assert blockdraft.train(out=tmp_path / "run", on_metrics=hang, **chosen)["finished"]
    finally:
        is_over.set()
    assert f"{hanging.url} has failed: no states within 5 s" in capsys.readouterr().err


def test_a_server_without_the_final_state_trains_what_needs_no_logits(short, serve, tmp_path):
    without = short | {"server_final_state": False}
    ids = launched_ids(blockdraft.plan(**without, feature_server=UNUSED_URL)["feature_server"]["launch"])
    without |= {"feature_server": serve(ids=ids).url}
    blockdraft.train(out=tmp_path / "native", **short)
    summary = blockdraft.train(out=tmp_path / "served", **without)

    assert (ids, summary["agreement"]) == ([2, 3], None)
    assert losses(tmp_path / "served") == pytest.approx(losses(tmp_path / "native"), rel=1e-4)
    with pytest.raises(UserError, match="gives no logits"):
        blockdraft.train(out=tmp_path / "kl", loss="kl", **without)


def test_another_machines_server_is_compared_with_the_first_ones(granite, serve, tmp_path):
    chosen, model = granite
    chosen |= {"taps": "1,2", "accumulate": 2}
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        launch = ["-m", "torch.distributed.run", "--nnodes=2", f"--master-port={free.getsockname()[1]}"]
    servers = [serve(model), serve(model, [1, 3, 4])]
    machines = [
        start(chosen | {"feature_server": server.url}, tmp_path / "run", [*launch, f"--node-rank={rank}"])
        for rank, server in enumerate(servers)
    ]
    _, second = map(finish, machines)
    assert f"ids [2], the hidden states of {servers[1].url} differ" in second


def test_servers_share_the_work_and_outlast_failures(short, serve, tmp_path, capsys):
    steady, flaky, dying, alone = serve(), serve(), serve(), serve()
    flaky.fault = lambda prompt: (503, {}) if len(flaky.requests) == 20 else None
    flaky.spoil = lambda tensors: failed_writes.pop() if failed_writes else None
    dying.fault = lambda prompt: (500, {}) if len(dying.requests) > 20 else None
    failed_writes = [False]
    blockdraft.train(out=tmp_path / "one", feature_server=alone.url, **short)
    blockdraft.train(out=tmp_path / "three", feature_server=[steady.url, flaky.url, dying.url], **short)

    assert_same_state(tmp_path / "one", tmp_path / "three")
    assert all(rows_asked(server) for server in (steady, flaky, dying))
    errors = capsys.readouterr().err
    assert f"{dying.url} has failed: HTTP 500" in errors and errors.count("has failed") == 1
    assert not list(steady.storage.iterdir())


def test_a_run_whose_server_dies_stops_by_name_and_resumes(short, serve, tmp_path):
    server, chosen = serve(), short | {"steps": 12, "save_every": 1}

    def die(line):
        if line["step"] == 3:
            server.fault = lambda prompt: (500, {})

    with pytest.raises(UserError, match=f"{server.url} has failed: HTTP 500.*Run the same command again"):
        blockdraft.train(out=tmp_path / "run", feature_server=server.url, on_metrics=die, **chosen)
    assert blockdraft.train(out=tmp_path / "run", feature_server=serve().url, **chosen)["resumed_from"] > 0


def change(name, how):
    return lambda tensors: tensors.update({name: how(tensors[name])})


def zero_a_token(tensors):
    if len(tensors["token_ids"]) > 32:  # past the probe
        tensors["hidden_states"][5, 1] = 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (change("token_ids", lambda ids: ids.roll(1)), "other token ids than were sent"),
        (change("hidden_states", lambda states: states[..., :32]), "width 32, and the target's is 64"),
        (change("hidden_states", lambda states: states[1:]), "hidden states for 16 tokens of a row of 17"),
        (change("hidden_states", lambda states: states * torch.nan), "infinite or NaN"),
        (change("hidden_states", lambda states: states.to(torch.float8_e4m3fn)), "--kv-cache-dtype"),
        (zero_a_token, "only zeros for token 5 of a row of .*, at layer id 3"),
        (lambda tensors: tensors.pop("hidden_states"), "without token_ids and hidden_states"),
        (lambda tensors: False, "file of hidden states is missing"),
    ],
)
def test_a_faulty_file_is_named(short, serve, tmp_path, spoil, message):
    server = serve()
    server.spoil = spoil
    with pytest.raises(UserError, match=f"{server.url}.*{message}"):
        blockdraft.train(out=tmp_path / "run", feature_server=server.url, server_retries=1, **short)


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        (lambda file: None, "names no file of hidden states"),
        (lambda file: str(file.parent / "elsewhere" / file.name), "must see its shared_storage_path"),
        (lambda file: str(file.parent / "kept.safetensors"), "Cannot open the lock"),
        (lambda file: str(file.parent / "kept.txt"), "unusable answer"),
    ],
)
def test_a_file_that_is_not_the_servers_is_neither_read_nor_deleted(short, serve, tmp_path, rename, message):
    server = serve()
    server.rename = rename
    kept = [server.storage / name for name in ("kept.safetensors", "kept.txt", "kept.txt.lock")]
    for file in kept:
        file.touch()
    with pytest.raises(UserError, match=message):
        blockdraft.train(out=tmp_path / "run", feature_server=server.url, server_retries=0, **short)
    assert all(file.exists() for file in kept)


@pytest.mark.parametrize(
    ("taps", "ids", "message"),
    [
        ([1, 2], [2, 3], r"gave 2 hidden states for each token, and the run needs 3.*\[2, 3, 4\]"),
        ([1, 2], [1, 2, 3], "does not give the server's own next tokens.*last layer id is not 4"),
        ([0, 2], [0, 2, 4], "is the embedding"),
    ],
)
def test_wrong_layer_ids_are_found_in_any_family_before_replies_are_written(
    granite, serve, tmp_path, taps, ids, message
):
    chosen, model = granite
    servers = [serve(model, [tap + 1 for tap in taps] + [4]), serve(model, ids)]
    with pytest.raises(UserError, match=f"{servers[1].url}.*{message}"):
        blockdraft.train(out=tmp_path / "run", feature_server=[each.url for each in servers], **chosen | {"taps": taps})
    assert all("logprobs" in body for server in servers for _, body in server.requests)


@pytest.mark.parametrize(
    ("taps", "ids", "nearest", "tap"), [([1, 2], [1, 2, 4], 0, 1), ([0, 1], [2, 3, 4], 1, 0), ([0, 1], [1, 3, 4], 2, 1)]
)
def test_taps_that_are_off_by_one_are_found_with_our_own_target(short, serve, tmp_path, taps, ids, nearest, tap):
    with pytest.raises(UserError, match=f"target's layer {nearest}, and its tap is layer {tap}"):
        blockdraft.train(out=tmp_path / "run", feature_server=serve(ids=ids).url, **short | {"taps": taps})


def test_a_server_of_another_model_is_refused(short, serve, tmp_path):
    with pytest.raises(UserError, match="serves another model"):
        blockdraft.train(out=tmp_path / "run", feature_server=serve(tiny_model("qwen3", seed=1)).url, **short)


def test_states_that_differ_between_servers_or_after_a_resume_are_warned_of(granite, serve, tmp_path, capsys):
    chosen, model = granite
    right, wrong = serve(model), serve(model, [1, 3, 4])
    blockdraft.train(out=tmp_path / "run", feature_server=[right.url, wrong.url], **chosen)
    assert f"ids [2], the hidden states of {wrong.url} differ from those of {right.url}" in capsys.readouterr().err
    blockdraft.train(out=tmp_path / "run", feature_server=right.url, **chosen)
    assert "differ" not in capsys.readouterr().err
    blockdraft.train(out=tmp_path / "run", feature_server=wrong.url, **chosen)
    assert "differ from those that the run began with" in capsys.readouterr().err


def test_logits_with_an_unknown_scale_are_refused_only_where_they_are_needed(granite, serve, tmp_path):
    chosen, model = granite
    model.config.logits_scaling = 1.0
    chosen |= {"feature_server": serve(model).url}
    with pytest.raises(UserError, match=r"scales its logits by 4\.000"):
        blockdraft.train(out=tmp_path / "kl", loss="kl", **chosen)
    assert blockdraft.train(out=tmp_path / "ce", **chosen)["finished"]


def test_rows_that_are_too_long_for_the_server_are_refused_at_the_start(short, serve, tmp_path):
    server = serve()
    server.context = 36
    with pytest.raises(UserError, match=r"takes only 35\. Raise its --max-model-len"):
        blockdraft.train(out=tmp_path / "run", feature_server=server.url, **short)


def test_a_bad_url_and_a_missing_shard_are_named(granite, serve, tmp_path):
    chosen, model = granite
    with pytest.raises(UserError, match="--feature-server takes a URL"):
        blockdraft.plan(feature_server="localhost:8000", **chosen)
    with pytest.raises(UserError, match=r"gives no list of models.*Check --feature-server"):
        blockdraft.train(out=tmp_path / "run", feature_server=f"{serve(model).url}/wrong", **chosen)
    shutil.rmtree(folder := chosen["target"])
    model.save_pretrained(folder, max_shard_size="60KB")
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    (folder / shards["lm_head.weight"]).unlink()
    with pytest.raises(UserError, match=r"which holds lm_head\.weight, is missing"):
        blockdraft.train(out=tmp_path / "run", feature_server=serve(model).url, **chosen)
