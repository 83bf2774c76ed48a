"""Trains a drafter with SpecForge's model and optimizer, sped up as the baseline is, for the study to compare with."""

import itertools
import shutil
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from baseline import as_graph, compile_modules, on_gpu, skip_package_init
from safetensors.torch import save_file


def padded(chunks: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids and masks, [rows, length]. One length serves all, so nothing recompiles; one row in 100 is cut to it."""

    def column(values: str, offsets: str) -> list[torch.Tensor]:
        spans = ((chunk, span) for chunk in chunks for span in itertools.pairwise(chunk[offsets]))
        return [torch.tensor(chunk[values][start:end].astype("int64")) for chunk, (start, end) in spans]

    ids, masks = column("ids", "id_offsets"), column("mask", "mask_offsets")
    length = sorted(map(len, ids))[len(ids) * 99 // 100]
    ids, masks = (torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)[:, :length] for rows in (ids, masks))
    return ids, masks.float()


def train_with_specforge(
    target_folder: Path, like: Path, chunks: list[Any], out: Path, steps: int, rows: int, recipe: dict[str, Any]
) -> float:
    """A fresh drafter with the config of `like`. Returns the seconds of training, less compilation."""
    skip_package_init("specforge.modeling.draft")
    from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
    from specforge.modeling.draft.dflash import DFlashDraftModel
    from specforge.optimizer import BF16Optimizer

    all_ids, all_masks = padded(chunks)
    torch.manual_seed(0)
    order = torch.cat([torch.randperm(len(all_ids)) for _ in range(steps * rows // len(all_ids) + 1)])
    target = transformers.AutoModelForCausalLM.from_pretrained(target_folder, dtype=torch.bfloat16)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu") as device:
        target.requires_grad_(False).to(device)
        config = transformers.Qwen3Config.from_pretrained(like)
        attention = "flex_attention" if on_gpu() else "sdpa"
        drafter = DFlashDraftModel._from_config(config, dtype=torch.bfloat16, attn_implementation=attention)
        graphs = on_gpu()
    if graphs:
        compile_modules(drafter, "MLP", "RMSNorm")
        compile_modules(target, "MLP", "RMSNorm")
    model = OnlineDFlashModel(
        drafter,
        target.lm_head,
        target.get_input_embeddings(),
        mask_token_id=config.dflash_config["mask_token_id"],
        block_size=config.block_size,
        attention_backend=attention,
        num_anchors=round(recipe["anchors"] / rows),
        loss_decay_gamma=7,
    )
    optimizer = BF16Optimizer(drafter, lr=recipe["lr"], max_grad_norm=1, total_steps=steps, warmup_ratio=0.04)
    all_ids, all_masks, order = all_ids.to(device), all_masks.to(device), order.to(device)
    ids = all_ids[:rows].clone()

    @torch.no_grad()
    def tap() -> torch.Tensor:
        states = target.model(ids, use_cache=False, output_hidden_states=True).hidden_states
        return torch.cat([states[layer + 1] for layer in config.dflash_config["target_layer_ids"]], dim=-1)

    taps = as_graph(tap) if graphs else tap
    model(ids, taps(), all_masks[:rows])[0].backward()
    drafter.zero_grad()
    started = time.perf_counter()
    for batch in order[: steps * rows].view(steps, rows):
        ids.copy_(all_ids[batch])
        loss = model(ids, taps(), all_masks[batch])[0]
        loss.backward()
        optimizer.step()
    loss.item()
    seconds = time.perf_counter() - started

    out.mkdir(parents=True, exist_ok=True)
    shutil.copy(like / "config.json", out)
    save_file(drafter.state_dict(), out / "model.safetensors")
    return seconds
