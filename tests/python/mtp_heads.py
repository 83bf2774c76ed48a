"""Tiny random MTP heads, run by the layer of `speculators` and stored as Qwen stores them."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from speculators.convert.mtp.converter import MTP_EXACT_REMAP, MTP_PREFIX_REMAP
from speculators.models.mtp.model_definitions import mtp_model_classes
from tiny_models import randomise


def tiny_head(model):
    return randomise(mtp_model_classes[model.config.model_type].first_layer_class(model.config), seed=2).eval()


def stored_tensors(head) -> dict[str, torch.Tensor]:
    """Its parameters themselves, by their names in a checkpoint."""
    renamings = [*MTP_EXACT_REMAP.items(), *MTP_PREFIX_REMAP]
    tensors = {}
    for name, parameter in head.named_parameters("mtp_layers.0"):
        stored, own = next(pair for pair in renamings if name.startswith(pair[1]))
        tensors[stored + name.removeprefix(own)] = parameter
    return tensors


def add_tensors(folder: Path, tensors: dict[str, torch.Tensor]) -> None:
    path = folder / "model.safetensors"
    save_file(load_file(path) | {name: each.detach().clone() for name, each in tensors.items()}, path, {"format": "pt"})


@torch.no_grad()
def draft_logits(model, head, text: list[int], drafts: int, forced: list[int] | None = None) -> torch.Tensor:
    """Of one round after `text`, which ends with the anchor. Each draft is the likeliest token, or one of `forced`."""
    states = model.model(torch.tensor([text[:-1]]), use_cache=False).last_hidden_state
    tokens, logits = text[1:], []
    for draft in range(drafts):
        length = states.shape[1]
        rotations = model.model.rotary_emb(states, torch.arange(length).expand(3, 1, -1))
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        out = head(states, model.model.embed_tokens(torch.tensor([tokens])), mask, position_embeddings=rotations)
        logits.append(model.lm_head(out[0, -1]))
        states = torch.cat([states, out[:, -1:]], 1)
        tokens = [*tokens, forced[draft] if forced else int(logits[-1].argmax())]
    return torch.stack(logits)
