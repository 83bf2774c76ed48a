"""Tiny random DFlash 2 and DSpark drafters written by `speculators`, for the targets of tiny_models."""

from pathlib import Path

import torch
from speculators.models.dflash import DFlashDraftModel
from speculators.models.dflash2 import DFlash2DraftModel
from speculators.models.dspark import DSparkDraftModel
from tiny_models import randomise
from transformers import Qwen3Config
from zlab_drafters import TAPS

ARCHS = ("dflash2", "dspark")
_MODELS = {"dflash": DFlashDraftModel, "dflash2": DFlash2DraftModel, "dspark": DSparkDraftModel}


def save_variant(
    arch: str, folder: Path, target: Path, vocabulary: int = 256, block_size: int = 6, drafted=None, **sizes
):
    """Its values are those of bf16, so exports keep them. `drafted` is a reduced vocabulary, in ascending order."""
    if drafted is not None:
        sizes |= {"d2t": drafted - torch.arange(len(drafted)), "t2d": torch.isin(torch.arange(vocabulary), drafted)}
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
    layers = Qwen3Config(vocab_size=vocabulary, num_attention_heads=4, num_key_value_heads=2, **shape)
    model = _MODELS[arch].from_training_args(
        layers,
        verifier_name_or_path=str(target),
        target_layer_ids=[tap + 1 for tap in TAPS],
        draft_vocab_size=vocabulary if drafted is None else len(drafted),
        mask_token_id=vocabulary - 1,
        block_size=block_size,
        draft_attn_impl="eager",
        sliding_window_non_causal=True,
        **{"selector_rank": 8, "selector_top_k": 3, "markov_rank": 8} | sizes,
    )
    with torch.no_grad():
        for name, parameter in randomise(model, seed=1).named_parameters():
            parameter.copy_((parameter * (4 if "codebook" in name or "base_kernel" in name else 1)).bfloat16())
    model.load_verifier_weights()
    model.save_pretrained(folder)
    return model
