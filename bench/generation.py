"""Batched generation: blockdraft beside transformers' `generate`, on one GPU, in bf16, on the same prompts.

    python bench/generation.py --target HuggingFaceTB/SmolLM2-135M-Instruct --data prompts.jsonl

Replies are greedy and never stop early, so both sides write the same number of tokens, and transformers loses nothing
to finished rows. It is given all the prompts as one batch. Both sides are timed after a warm-up, with their prefills.
"""

import argparse
import time
from collections.abc import Callable

import torch
from blockdraft.data.prompts import read_prompts
from blockdraft.data.settings import DataSettings
from blockdraft.engine import engine
from blockdraft.hub import model_folder
from blockdraft.settings import Compute
from transformers import AutoModelForCausalLM

Generate = Callable[[list[list[int]], int], list[list[int]]]


def ours(folder) -> Generate:
    target = engine.Target(folder, Compute(device="cuda", precision="bf16").backend())

    def generate(prompts, new_tokens):
        replies = {}
        keep = lambda index, tokens, _: replies.update({index: tokens})  # noqa: E731
        engine.generate_replies(target, prompts, [0] * len(prompts), {"max_new_tokens": new_tokens}, keep)
        return [replies[index] for index in range(len(prompts))]

    return generate


def theirs(folder) -> Generate:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    model.generation_config.eos_token_id = None
    # cuDNN's attention plans anew for every length of the cache, which would cost transformers most of its time.
    torch.backends.cuda.enable_cudnn_sdp(False)

    def generate(prompts, new_tokens):
        longest = max(map(len, prompts))
        ids = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts], device="cuda")
        texts = model.generate(
            ids.clamp_min(0), attention_mask=ids >= 0, max_new_tokens=new_tokens, do_sample=False, pad_token_id=0
        )
        return texts[:, longest:].tolist()

    return generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--prompts", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=128)
    flags = parser.parse_args()
    folder = model_folder(flags.target)
    prompts = [prompt.tokens for prompt in read_prompts(folder, DataSettings(data=(flags.data,)), flags.prompts)]
    print(f"{len(prompts)} prompts, {flags.new_tokens} new tokens each, on {torch.cuda.get_device_name()}")

    rates, replies = [], []
    for name, load in (("blockdraft", ours), ("transformers", theirs)):
        generate = load(folder)
        generate(prompts, 4)
        start = time.perf_counter()
        replies.append(generate(prompts, flags.new_tokens))
        rates.append(sum(map(len, replies[-1])) / (time.perf_counter() - start))
        print(f"{name:>12}: {rates[-1]:,.0f} tokens/s", flush=True)
    same = sum(first[:8] == second[:8] for first, second in zip(*replies, strict=True))
    print(f"{rates[0] / rates[1]:.2f} times as fast; {same} replies begin with the same 8 tokens")


if __name__ == "__main__":
    main()
