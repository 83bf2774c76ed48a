import pytest
from runs import write_rows
from tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    save_tiny_model("qwen3", folder, eos_token_id=None)
    return folder


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl")


@pytest.fixture(scope="session")
def settings(target, rows, tmp_path_factory):
    """A run of a few seconds, as keywords of `train`."""
    return {
        "target": target,
        "data": rows,
        "device": "cpu",
        "cache_dir": tmp_path_factory.mktemp("cache"),
        "layers": 2,
        "block_size": 4,
        "batch_tokens": 64,
        "anchors": 8,
        "accumulate": 3,
        "steps": 8,
        "optimizer": "adamw",
        "scale_features": False,  # rounding can change a scale, and with it the start of runs that are compared
        "lr": 3e-3,
        "held_out": 0.1,
        "max_new_tokens": 12,
    }
