"""Seeds each fuzz target with valid inputs and runs it: run.py FOLDER SECONDS [TARGET...]. Findings stay in FOLDER."""

import json
import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path


def joined(*files: dict | bytes) -> bytes:
    return b"\0".join(file if isinstance(file, bytes) else json.dumps(file).encode() for file in files)


def tensors() -> bytes:
    header = joined(
        {
            "__metadata__": {"format_version": "1", "checksum": "0"},
            "scalar": {"dtype": "F32", "shape": [], "data_offsets": [0, 4]},
            "vector": {"dtype": "F32", "shape": [4], "data_offsets": [4, 20]},
            "matrix": {"dtype": "BF16", "shape": [2, 1], "data_offsets": [20, 24]},
        }
    )
    return struct.pack("<Q", len(header)) + header + bytes(range(24))


def configs() -> list[bytes]:
    sizes = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "head_dim": 16}
    sizes |= {"intermediate_size": 8, "num_key_value_heads": 2, "rms_norm_eps": 1e-6, "eos_token_id": [1, 2]}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "mlp_only_layers": [1]}
    hybrid = {"layer_types": ["linear_attention", "full_attention"] * 2, "linear_num_key_heads": 2}
    scaled = {"factor": 8, "original_max_position_embeddings": 64, "low_freq_factor": 1, "high_freq_factor": 4}
    targets = [
        sizes | {"model_type": "llama", "rope_scaling": scaled | {"rope_type": "llama3"}},
        sizes | {"model_type": "qwen2", "rope_scaling": scaled | {"type": "yarn"}},
        sizes | experts | {"model_type": "qwen3_moe", "quantization_config": {"quant_method": "fp8"}},
        {"model_type": "qwen3_5", "text_config": sizes | hybrid | {"partial_rotary_factor": 0.5}},
    ]
    layers = sizes | {"use_sliding_window": True, "sliding_window": 8, "rope_parameters": {"rope_theta": 1e6}}
    dflash = {"mask_token_id": 9, "target_layer_ids": [0, 2], "block_size": 8, "causal": False}
    speculators = {"speculators_model_type": "dflash", "aux_hidden_state_layer_ids": [1, 3], "mask_token_id": 9}
    types = {"layer_types": ["sliding_attention", "full_attention"] * 2}
    selector = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 3}
    markov = {"markov_rank": 8, "markov_head_type": "vanilla", "enable_confidence_head": True}
    drafters = [
        layers | {"dflash_config": dflash | selector, "architectures": ["DFlash2DraftModel"]},
        layers | dflash | markov | {"architectures": ["Qwen3DSparkModel"], "confidence_head_with_markov": True},
        layers | {"dflash_config": dflash, "max_window_layers": 2, "architectures": ["DFlashDraftModel"]},
        speculators | {"transformer_layer_config": layers | types},
    ]
    return [joined(target, drafter) for target in targets for drafter in drafters]


SEEDS = {
    "safetensors": [joined(b"", tensors()), joined({"weight_map": {"vector": "shard"}}, tensors())],
    "configs": configs(),
    "checkpoint": [tensors()],
    "tuner_cache": [joined({"version": 1, "choices": {"linear 64x64": 2, "norm": 7}})],
}


def fuzz(folder: Path, name: str, seconds: str) -> int:
    corpus = folder / f"corpus-{name}"
    corpus.mkdir(exist_ok=True)
    for index, seed in enumerate(SEEDS[name]):
        (corpus / f"seed-{index}").write_bytes(seed)
    command = [folder / f"fuzz_{name}", corpus, f"-max_total_time={seconds}", "-timeout=30", "-print_final_stats=1"]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:  # each input is written to files
        environment = os.environ | {"TMPDIR": scratch}
        return subprocess.run([*command, f"-artifact_prefix={folder}/{name}-"], env=environment, check=False).returncode


if __name__ == "__main__":
    folder, seconds, *names = sys.argv[1:]
    failed = [name for name in names or SEEDS if fuzz(Path(folder), name, seconds)]
    sys.exit(f"Findings in: {', '.join(failed)}" if failed else 0)
