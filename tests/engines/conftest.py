import shutil

import pytest
from blockdraft.hub import model_folder
from llama_tools import VOCABULARY, convert
from tiny_models import save_tiny_model


@pytest.fixture(scope="module", params=["qwen3", "qwen3_5"])
def target(request, tmp_path_factory):
    """A random model with SmolLM2's tokenizer, since llama.cpp converts only tokenizers that it knows."""
    folder = tmp_path_factory.mktemp(request.param)
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
    hybrid = {"rope_parameters": rope, "full_attention_interval": 2, "linear_key_head_dim": 32}
    hybrid["layer_types"] = ["linear_attention", "full_attention"] * 2
    save_tiny_model(request.param, folder, vocab_size=VOCABULARY, **hybrid if request.param == "qwen3_5" else {})
    for file in model_folder("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False).glob("tokenizer*.json"):
        shutil.copy(file, folder)
    convert(folder, folder / "target.gguf", "--outtype", "f32", *["--no-mtp"] if request.param == "qwen3_5" else [])
    return folder
