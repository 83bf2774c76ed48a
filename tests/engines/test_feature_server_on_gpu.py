"""A drafter that is trained on a real vLLM's hidden states is as good as one that is trained on the engine's own."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import blockdraft
import pytest
from blockdraft.engine import engine
from blockdraft.feature_server.launch import STORAGE
from engine_server import running
from llama_tools import ENGINES

VLLM = ENGINES / "venv/bin/vllm"
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(engine.gpu_count() == 0, reason="needs a GPU"),
    pytest.mark.skipif(not VLLM.exists(), reason=f"vLLM is not installed as {VLLM}"),
]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICKSTART = Path(__file__).parents[2] / "examples/quickstart"
TRAINING = {"layers": 2, "block_size": 8, "steps": 300, "batch_tokens": 2048, "anchors": 256, "max_length": 2048}


def test_a_drafter_from_vllms_states_is_within_two_percent_of_a_native_one(tmp_path):
    """Both learn the same replies with the exact gradient, and the engine's own target judges both."""
    rows, replies = tmp_path / "rows", {"max_new_tokens": 96}
    words = ["--target", SMOLLM2, "--data", QUICKSTART / "train.jsonl", "--max-new-tokens", "96", "--out", rows]
    subprocess.run([sys.executable, "-m", "blockdraft", "regenerate", *words], check=True)
    settings = TRAINING | replies | {"data": rows, "cache_dir": tmp_path / "cache", "head_samples": 0}
    native = blockdraft.train(SMOLLM2, tmp_path / "native", **settings)

    line = blockdraft.plan(SMOLLM2, feature_server="http://unused.invalid", **settings)["feature_server"]["launch"]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as storage:
        line = f"{line.replace(STORAGE, storage)} --enforce-eager --gpu-memory-utilization 0.3"
        with running(shlex.split(line), VLLM.parent) as url:
            served = blockdraft.train(SMOLLM2, tmp_path / "served", feature_server=url, **settings)
        assert not list(Path(storage).iterdir())

    def acceptance_length(run):
        prompts = QUICKSTART / "held_out.jsonl"
        return blockdraft.evaluate(SMOLLM2, run["drafter"], data=prompts, **replies)["acceptance_length"]

    assert not served["feature_server"]["unchecked_layer_ids"]
    print(lengths := {"served": acceptance_length(served), "native": acceptance_length(native)})
    assert lengths["served"] == pytest.approx(lengths["native"], rel=0.02)
