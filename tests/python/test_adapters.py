"""Targets with a LoRA adapter, against PEFT."""

import json
import shlex
import shutil

import pytest
import torch
from blockdraft.embedding import Embedding
from blockdraft.errors import UserError
from blockdraft.export import export_drafter
from blockdraft.hub import Adapted, model_folder
from huggingface_hub import ModelCard
from peft_adapters import save_adapter
from safetensors.torch import load_file, save_file
from test_target import assert_matches, load
from tiny_models import save_official, save_tiny_model, tiny_model
from zlab_drafters import save_zlab_drafter

ATTENTION = ["q_proj", "v_proj", "o_proj"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("the base")
    save_tiny_model("qwen3", folder)
    return folder


def edit_adapter(folder, **keys):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("qwen3_5", {}),
        ("qwen3_moe", {"target_modules": ATTENTION}),
        ("qwen3", {"use_rslora": True, "layers_to_transform": [1, 3], "target_modules": ATTENTION}),
        (
            "qwen3",
            {
                "rank_pattern": {"q_proj": 2, r"layers\.[12]\..*proj": 7},
                "alpha_pattern": {"^model.layers.0.mlp.up_proj": 40, "proj": 1},
            },
        ),
        ("qwen2", {"bias": "all"}),
        ("qwen3_5", {"target_modules": ATTENTION, "modules_to_save": ["mlp", "norm", "lm_head"]}),
        ("qwen3", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("qwen3_5", {"vocabulary": 261, "modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
def test_the_target_is_pefts_merge(tmp_path, family, options):
    save_tiny_model(family, tmp_path / "base")
    merged = save_adapter(tmp_path / "base", tmp_path / "adapter", **options).merge_and_unload()
    assert_matches(model_folder(tmp_path / "adapter"), merged)


@pytest.mark.parametrize("vocabulary", [0, 260])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_tied_tables_are_as_they_were_in_training(tmp_path, options, vocabulary):
    """The reference is the model before its merge, which could add an update of one table to both."""
    save_tiny_model("llama", tmp_path / "base", tie_word_embeddings=True, num_hidden_layers=1)
    adapted = save_adapter(tmp_path / "base", tmp_path / "adapter", vocabulary=vocabulary, **options)
    folder = model_folder(tmp_path / "adapter")
    assert_matches(folder, adapted.get_base_model())
    assert Embedding.find(folder).rows == (vocabulary or 256)


@pytest.mark.parametrize("fp8_scales", [None, torch.float32])
def test_an_official_release_takes_either_spelling_of_the_names(tmp_path, fp8_scales):
    model = tiny_model("qwen3_5")
    save_official(model, tmp_path / "base", fp8_scales=fp8_scales)
    options = {"target_modules": [*ATTENTION, "in_proj_qkv"], "modules_to_save": ["up_proj"]}
    merged = save_adapter(tmp_path / "base", tmp_path / "adapter", model=model, **options).merge_and_unload()
    target = Adapted(str(tmp_path / "base"), str(tmp_path / "adapter"))
    assert_matches(model_folder(target), merged)

    file = tmp_path / "adapter/adapter_model.safetensors"
    renamed = {
        key.replace(".layers.", ".language_model.layers."): each.clone() for key, each in load_file(file).items()
    }
    save_file(renamed | {"base_model.model.model.visual.blocks.0.attn.qkv.lora_A.weight": torch.ones(4, 3)}, file)
    assert_matches(model_folder(target), merged)


@pytest.mark.parametrize("infix", [".modules_to_save", ".modules_to_save.default"])
def test_a_module_that_is_saved_only_under_its_name_in_the_peft_model(tmp_path, infix):
    save_tiny_model("llama", tmp_path / "base", tie_word_embeddings=True)
    adapted = save_adapter(tmp_path / "base", tmp_path / "adapter", modules_to_save=["lm_head", "norm"])
    file = tmp_path / "adapter/adapter_model.safetensors"
    tensors = {key: each.clone() for key, each in load_file(file).items()}
    save_file(
        {key if "lora_" in key else key.replace(".weight", f"{infix}.weight"): tensors[key] for key in tensors}, file
    )
    assert_matches(model_folder(tmp_path / "adapter"), adapted.get_base_model())


def test_unsloths_notes_in_the_config_change_nothing(base, tmp_path):
    merged = save_adapter(base, tmp_path / "adapter").merge_and_unload()
    edit_adapter(tmp_path / "adapter", unsloth_training_method="lora")
    assert_matches(model_folder(tmp_path / "adapter"), merged)


def test_a_saved_copy_of_a_quantised_layer_keeps_its_scales(tmp_path):
    save_official(model := tiny_model("qwen3"), tmp_path / "base", fp8_scales=torch.float32)
    merged = save_adapter(tmp_path / "base", tmp_path / "adapter", model=model).merge_and_unload()
    stored = {
        key: each for shard in (tmp_path / "base").glob("*.safetensors") for key, each in load_file(shard).items()
    }
    copies = {f"base_model.model.{key}": each for key, each in stored.items() if "layers.0.mlp.up_proj" in key}
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({key: each.clone() for key, each in (load_file(file) | copies).items()}, file)
    assert_matches(model_folder(Adapted(str(tmp_path / "base"), str(tmp_path / "adapter"))), merged)


def test_an_adapter_beside_its_base_is_merged_with_a_warning(base, tmp_path, capsys):
    folder = shutil.copytree(base, tmp_path / "both")
    merged = save_adapter(base, folder).merge_and_unload()
    edit_adapter(folder, base_model_name_or_path="/nowhere")
    assert_matches(model_folder(folder), merged)
    model_folder(folder)
    assert capsys.readouterr().err.count("holds an adapter beside a model") == 1
    with pytest.raises(UserError, match="holds a PEFT adapter"):
        load(folder)
    save_adapter(base, tmp_path / "other")
    with pytest.raises(UserError, match="only one is merged"):
        model_folder(Adapted(str(folder), str(tmp_path / "other")))


def test_an_adapter_and_a_base_that_are_saved_again_are_read_again(tmp_path):
    for seed, shard_size in enumerate(["1GB", "100KB"]):
        shutil.rmtree(tmp_path / "base", ignore_errors=True)
        tiny_model("qwen3", seed).save_pretrained(tmp_path / "base", max_shard_size=shard_size)
        merged = save_adapter(tmp_path / "base", tmp_path / "adapter", seed=seed).merge_and_unload()
        assert_matches(model_folder(tmp_path / "adapter"), merged)


def test_the_adapters_tokenizer_replaces_the_bases_whole(base, tmp_path):
    own = shutil.copytree(base, tmp_path / "base")
    for name in ("tokenizer.json", "chat_template.jinja", "added_tokens.json"):
        (own / name).write_text("base")
    save_adapter(own, tmp_path / "adapter")

    def sources():
        files = model_folder(tmp_path / "adapter").iterdir()
        return {file.name: file.read_text() for file in files if file.name.startswith(("token", "chat", "added"))}

    (tmp_path / "adapter/chat_template.jinja").write_text("adapter")
    assert sources() == {"tokenizer.json": "base", "chat_template.jinja": "adapter", "added_tokens.json": "base"}
    (tmp_path / "adapter/tokenizer.json").write_text("adapter")
    assert sources() == {"tokenizer.json": "adapter", "chat_template.jinja": "adapter"}


def test_hub_ids_fetch_the_bases_weights_only_when_asked(base, tmp_path, monkeypatch):
    merged = save_adapter(base, tmp_path / "adapter").merge_and_unload()
    edit_adapter(tmp_path / "adapter", base_model_name_or_path="org/base", revision="v2")
    repositories = {("org/base", "v2"): base, ("me/tuned", None): tmp_path / "adapter"}

    def download(name, revision, allow_patterns, ignore_patterns):
        (snapshot := tmp_path / "hub" / name).mkdir(parents=True, exist_ok=True)
        for pattern in allow_patterns:
            for file in repositories[name, revision].glob(pattern):
                shutil.copy(file, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    folder = model_folder("me/tuned", weights=False)
    save_zlab_drafter(tmp_path / "drafter")
    exported = export_drafter(tmp_path / "drafter", "me/tuned", tmp_path / "out")
    assert "serve org/base --revision v2 --enable-lora --lora-modules tuned=me/tuned " in exported.launch["vLLM"]
    assert ModelCard.load(exported.card).data.base_model == "me/tuned"
    assert not (tmp_path / "hub/org/base/model.safetensors").exists()
    assert model_folder("me/tuned") == folder
    assert_matches(folder, merged)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"target_parameters": ["gate_up_proj"]}, "target_parameters"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 4], [2, 4]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"a_later_method": {"size": 2}}, "a_later_method"),
        ({"r": 5}, "rank 5"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 2}}, "alpha_pattern"),
        ({"rank_pattern": [1]}, "rank_pattern"),
        ({"modules_to_save": "lm_head"}, "modules_to_save"),
        ({"modules_to_save": ["lm_head"]}, "lacks lm_head.weight"),
        ({"base_model_name_or_path": None}, "does not name its base.*--adapter"),
        ({"base_model_name_or_path": "/on/another/machine"}, "not found.*--adapter"),
    ],
)
def test_any_other_config_is_refused_by_name(base, tmp_path, keys, cause):
    save_adapter(base, tmp_path / "adapter")
    edit_adapter(tmp_path / "adapter", **keys)
    with pytest.raises(UserError, match=cause):
        model_folder(tmp_path / "adapter", weights=False)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("model.layers.0.mlp.up_proj.lora_B.weight", None, "lacks the tensor"),
        ("model.layers.0.mlp.up_proj.lora_B.weight", torch.ones(50, 4), "trained on another model"),
        ("model.layers.0.mlp.up_proj.lora_B.weight", torch.full((96, 4), torch.nan), "NaN"),
        ("model.layers.0.mlp.up_proj.lora_magnitude_vector", torch.ones(96), "lora_magnitude_vector"),
        ("model.norm.weight", torch.ones(3), "norm.weight has the shape"),
        ("model.norm.weight", torch.full([64], torch.inf), "NaN or infinity"),
        ("model.layers.0.mlp.experts.down_proj", torch.ones(2, 2, 2), "no part of plain LoRA"),
        ("score.weight", torch.ones(2, 64), "changes score.weight"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(base, tmp_path, name, tensor, cause):
    save_adapter(base, tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_model.safetensors"
    tensors = load_file(file) | {f"base_model.model.{name}": tensor}
    save_file({key: each.clone() for key, each in tensors.items() if each is not None}, file)
    with pytest.raises(UserError, match=cause):
        load(model_folder(tmp_path / "adapter"))


def test_missing_and_damaged_files_are_named(base, tmp_path):
    with pytest.raises(UserError, match="has no adapter_config"):
        model_folder(Adapted(str(base), str(base)))
    save_adapter(base, tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match="is damaged"):
        model_folder(tmp_path / "adapter")
    file.rename(file.with_suffix(".bin"))
    with pytest.raises(UserError, match="Pickles are never read"):
        model_folder(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("options", "applying"),
    [
        ({"r": 20}, {"vLLM", "SGLang"}),
        ({"r": 20, "use_rslora": True}, {"vLLM"}),
        ({"modules_to_save": ["norm"]}, set()),
    ],
)
def test_a_launch_line_has_the_adapter_or_asks_for_the_merged_model(base, tmp_path, options, applying):
    save_adapter(base, tmp_path / "tuned", **options)
    save_zlab_drafter(tmp_path / "drafter")
    exported = export_drafter(tmp_path / "drafter", tmp_path / "tuned", tmp_path / "out")
    for name, flag in (("vLLM", "--lora-modules"), ("SGLang", "--lora-paths")):
        wanted = [str(base), "--enable-lora", flag, f"tuned={tmp_path / 'tuned'}"]
        assert (shlex.join(wanted) if name in applying else " MERGED_MODEL ") in exported.launch[name]
    assert ("--max-lora-rank 32" in exported.launch["vLLM"]) == ("vLLM" in applying)
    assert ("merge_and_unload" in exported.card.read_text()) == (len(applying) < 2)


def test_the_speculators_layout_names_the_base_if_that_has_the_same_tables(base, tmp_path):
    save_zlab_drafter(tmp_path / "drafter")
    save_adapter(base, tmp_path / "tuned")
    export_drafter(tmp_path / "drafter", tmp_path / "tuned", tmp_path / "out", "speculators")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["speculators_config"]["verifier"]["name_or_path"] == str(base)
    save_adapter(base, tmp_path / "tuned", modules_to_save=["lm_head"])
    with pytest.raises(UserError, match="the adapter changes them"):
        export_drafter(tmp_path / "drafter", tmp_path / "tuned", tmp_path / "other", "speculators")
