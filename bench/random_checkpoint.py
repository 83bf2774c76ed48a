"""Writes a checkpoint with a workload's shapes and random bf16 weights, for the benchmarks that need a model's folder.

    python bench/random_checkpoint.py qwen3.6-27b /dev/shm/qwen3.6-27b

It has the official layout, less any vision tower, and no tokenizer. A GPU draws the weights, if there is one.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from baseline import WORKLOADS, Workload, target_config
from safetensors.torch import save_file

TENSORS_PER_SHARD = 32
MAX_POSITIONS = 262144
QWEN_WORKLOADS = [name for name, each in WORKLOADS.items() if each.family.startswith("qwen")]


def random_like(name: str, parameter: torch.Tensor, hybrid: bool) -> torch.Tensor:
    values = torch.empty_like(parameter, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu")
    if parameter.ndim > 1:
        return values.normal_(0, parameter.shape[-1] ** -0.5).cpu()
    if name.endswith("dt_bias"):
        return values.normal_(-3, 1).cpu()
    # The hybrid's norms store their gains less one, except the delta rule's own.
    return values.fill_(not hybrid or name.endswith("linear_attn.norm.weight")).cpu()


def write_config(workload: Workload, folder: Path) -> transformers.PreTrainedConfig:
    """Returns that of the language model."""
    text = target_config(workload, workload.layers)
    text.max_position_embeddings = MAX_POSITIONS
    if workload.hybrid:
        text.mamba_ssm_dtype = "float32"  # as in the real config. Without it vLLM keeps the recurrent states in bf16
    config = transformers.Qwen3_5Config(text_config=text.to_dict()) if workload.hybrid else text
    config.architectures = ["Qwen3_5ForConditionalGeneration" if workload.hybrid else "Qwen3ForCausalLM"]
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    return text


def write_checkpoint(workload: Workload, folder: Path) -> None:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(write_config(workload, folder))
    prefix = "model.language_model." if workload.hybrid else "model."
    parameters = [(name.replace("model.", prefix), each) for name, each in model.named_parameters()]

    def write_shard(first: int) -> dict[str, str]:
        own = parameters[first : first + TENSORS_PER_SHARD]
        shard = f"model-{first // TENSORS_PER_SHARD:05}.safetensors"
        save_file({name: random_like(name, each, workload.hybrid) for name, each in own}, folder / shard)
        return {name: shard for name, _ in own}

    with ThreadPoolExecutor(8) as pool:
        shards = pool.map(write_shard, range(0, len(parameters), TENSORS_PER_SHARD))
        shard_of = {name: file for shard in shards for name, file in shard.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=QWEN_WORKLOADS)
    parser.add_argument("folder", type=Path)
    flags = parser.parse_args()
    write_checkpoint(WORKLOADS[flags.workload], flags.folder)
