"""What is downloaded for a Hub id. A folder stands for the Hub."""

import json
import shutil

import httpx
import huggingface_hub
import pytest
from blockdraft.errors import UserError
from blockdraft.export import check_drafter
from blockdraft.hub import model_folder, vocabulary_folder
from huggingface_hub.utils import filter_repo_objects
from tiny_models import tiny_model
from zlab_drafters import save_zlab_drafter


@pytest.fixture
def repository(monkeypatch, tmp_path):
    hub, cache = tmp_path / "hub", tmp_path / "cache"

    def download(name, *, revision=None, **patterns):
        cache.mkdir(exist_ok=True)
        for file in filter_repo_objects([file.name for file in hub.iterdir()], **patterns):
            shutil.copy(hub / file, cache)
        return cache

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return hub


def test_only_the_shards_of_the_vocabulary_are_downloaded(repository):
    tiny_model("qwen3", tie_word_embeddings=False).save_pretrained(repository, max_shard_size="60KB")
    shards = json.loads((repository / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {shards[name] for name in ("model.embed_tokens.weight", "lm_head.weight", "model.norm.weight")}
    downloaded = {file.name for file in vocabulary_folder("owner/model").glob("*.safetensors")}
    assert downloaded == needed < set(shards.values())


def test_a_model_in_one_file_is_downloaded_whole(repository):
    tiny_model("qwen3").save_pretrained(repository)
    assert (vocabulary_folder("owner/model") / "model.safetensors").exists()


def test_a_learned_mask_embedding_is_refused_on_the_hub_too(repository, target):
    save_zlab_drafter(repository)
    (repository / "mask_embedding.pt").touch()
    assert "mask_embedding.pt" in check_drafter(target, "owner/drafter")[0]


def test_a_gated_model_says_how_to_log_in(monkeypatch):
    def download(name, **options):
        response = httpx.Response(401, request=httpx.Request("GET", "http://hub.invalid"))
        raise huggingface_hub.errors.GatedRepoError("401 Client Error.\n\nCannot access gated repo", response=response)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(UserError, match=r"owner/model is gated.*`hf auth login`"):
        model_folder("owner/model")
