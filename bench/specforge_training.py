"""Trains a drafter with SpecForge's model and optimizer, sped up as the baseline is, for the study to compare with."""

import itertools
import shutil
import time
from collections.abc import Iterator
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


class SpecForgeRun:
    """A fresh drafter with the config of the folder `like`, which takes `rows` rows a step."""

    def __init__(self, target_folder: Path, like: Path, chunks: list[Any], rows: int, recipe: dict[str, Any]) -> None:
        skip_package_init("specforge.modeling.draft")
        from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
        from specforge.modeling.draft.dflash import DFlashDraftModel

        torch.manual_seed(0)
        self.like, self.lr = like, recipe["lr"]
        target = transformers.AutoModelForCausalLM.from_pretrained(target_folder, dtype=torch.bfloat16)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu") as device:
            target.requires_grad_(False).to(device)
            config = transformers.Qwen3Config.from_pretrained(like)
            attention = "flex_attention" if on_gpu() else "sdpa"
            self.drafter = DFlashDraftModel._from_config(config, dtype=torch.bfloat16, attn_implementation=attention)
            graphs = on_gpu()
        if graphs:
            compile_modules(self.drafter, "MLP", "RMSNorm")
            compile_modules(target, "MLP", "RMSNorm")
        self.model = OnlineDFlashModel(
            self.drafter,
            target.lm_head,
            target.get_input_embeddings(),
            mask_token_id=config.dflash_config["mask_token_id"],
            block_size=config.block_size,
            attention_backend=attention,
            num_anchors=round(recipe["anchors"] / rows),
            loss_decay_gamma=7,
        )
        self.all_ids, self.all_masks = (column.to(device) for column in padded(chunks))
        self.ids = self.all_ids[:rows].clone()

        @torch.no_grad()
        def tap() -> torch.Tensor:
            states = target.model(self.ids, use_cache=False, output_hidden_states=True).hidden_states
            return torch.cat([states[layer + 1] for layer in config.dflash_config["target_layer_ids"]], dim=-1)

        self.taps = as_graph(tap) if graphs else tap

    def train(self, steps: int, out: Path) -> Path:
        for _ in self._steps(steps):
            pass
        out.mkdir(parents=True, exist_ok=True)
        shutil.copy(self.like / "config.json", out)
        save_file(self.drafter.state_dict(), out / "model.safetensors")
        return out

    def time_a_step(self, untimed: int, timed: int) -> float:
        """In seconds. It goes on training."""
        ends = []
        for step, loss in enumerate(self._steps(untimed + timed), 1):
            if step in (untimed, untimed + timed):
                loss.item()
                ends.append(time.perf_counter())
        return (ends[1] - ends[0]) / timed

    def _steps(self, steps: int) -> Iterator[torch.Tensor]:
        from specforge.optimizer import BF16Optimizer

        optimizer = BF16Optimizer(self.drafter, lr=self.lr, max_grad_norm=1, total_steps=steps, warmup_ratio=0.04)
        rows, count = len(self.ids), len(self.all_ids)
        order = torch.cat([torch.randperm(count) for _ in range(steps * rows // count + 1)]).to(self.ids.device)
        for batch in order[: steps * rows].view(steps, rows):
            self.ids.copy_(self.all_ids[batch])
            loss = self.model(self.ids, self.taps(), self.all_masks[batch])[0]
            loss.backward()
            optimizer.step()
            yield loss
