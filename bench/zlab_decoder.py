"""Speculative decoding with real weights: blockdraft beside z-lab's `dflash` decoder, on one drafter, in bf16.

    python bench/zlab_decoder.py --target HuggingFaceTB/SmolLM2-135M-Instruct --drafter run/drafter --data prompts.jsonl

Both decode the same prompts greedily, one at a time, after a warm-up, and are timed from a reply's first token to its
last. Each speed-up is over the same decoder's plain decoding.
"""

import argparse

import blockdraft
import torch
from blockdraft.data.prompts import read_prompts
from blockdraft.data.settings import DataSettings
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.hub import model_folder
from dflash.model import DFlashDraftModel, dflash_generate
from transformers import AutoModelForCausalLM


def show(name: str, timing: dict, plain: dict) -> None:
    rate = timing["tokens_per_second"]
    print(
        f"{name:<22}{rate:9,.1f} tokens/s, acceptance length {timing['acceptance_length']:.2f}, "
        f"speed-up {rate / plain['tokens_per_second']:.2f}",
        flush=True,
    )


def time_ours(flags: argparse.Namespace, data: DataSettings) -> None:
    speed = blockdraft.evaluate(
        flags.target,
        flags.drafter,
        data=data.data,
        max_rows=data.max_rows,
        timed_prompts=flags.prompts,
        max_new_tokens=flags.new_tokens,
        device=flags.device,
        precision="bf16",
    )["speed"]
    print(f"{speed['prompts']} prompts, up to {flags.new_tokens} new tokens each, on {speed['device']}")
    show("blockdraft, plain", speed["plain"], speed["plain"])
    for timing in speed["methods"]:
        budget = timing["tree_budget"]
        show(f"blockdraft, tree {budget}" if budget else "blockdraft, chain", timing, speed["plain"])


def time_theirs(flags: argparse.Namespace, data: DataSettings) -> None:
    folder = model_folder(flags.target)
    target = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(flags.device)
    drafter = DFlashDraftModel.from_pretrained(model_folder(flags.drafter), dtype=torch.bfloat16).to(flags.device)
    prompts = [torch.tensor([prompt.tokens], device=flags.device) for prompt in read_prompts(folder, data)]
    stops = Tokenizer(folder).stop_tokens
    # cuDNN's attention plans anew for every length of the cache, which would cost this decoder most of its time.
    torch.backends.cuda.enable_cudnn_sdp(False)

    def time_blocks(size: int) -> dict:
        dflash_generate(drafter, target, prompts[0], 8, None, block_size=size)
        runs = [
            dflash_generate(drafter, target, prompt, flags.new_tokens, stops, block_size=size, return_stats=True)
            for prompt in prompts
        ]
        rounds = [length for run in runs for length in run.acceptance_lengths]
        seconds = sum(run.time_per_output_token * run.num_output_tokens for run in runs)
        return {"tokens_per_second": sum(rounds) / seconds, "acceptance_length": sum(rounds) / len(rounds)}

    plain = time_blocks(1)
    show("dflash, plain", plain, plain)
    show("dflash, chain", time_blocks(drafter.block_size), plain)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--target", "--drafter", "--data"):
        parser.add_argument(name, required=True)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=128)
    flags = parser.parse_args()
    data = DataSettings(data=(flags.data,), max_rows=flags.prompts)
    time_ours(flags, data)
    time_theirs(flags, data)


if __name__ == "__main__":
    main()
