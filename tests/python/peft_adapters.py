"""LoRA adapters written by PEFT, for the targets of tiny_models."""

import warnings
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM


@torch.no_grad()
def save_adapter(base: Path, folder: Path, *, seed: int = 0, vocabulary: int = 0, model=None, **options):
    """Returns the PEFT model, with all that it would train moved at random. `options` are those of LoraConfig."""
    torch.manual_seed(seed)
    model = model or AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
        adapted = peft.get_peft_model(model, config).eval()
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
        adapted.save_pretrained(folder)
    return adapted
