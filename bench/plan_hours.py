"""Compares the times that `plan` gives for a job with those that the job then takes.

    python bench/random_checkpoint.py qwen3.6-27b /dev/shm/qwen3.6-27b
    python bench/plan_hours.py /dev/shm/qwen3.6-27b --out runs/plan-hours

The prompts are random text. A folder with no tokenizer is given one. Loading and start-up are in neither time.
Run bench/replies.py first, or the replies' time includes tuning their GEMMs.
"""

import argparse
import json
import random
from pathlib import Path

import blockdraft
from transformers import AutoTokenizer


def write_prompts(flags: argparse.Namespace) -> Path:
    tokenizer, draw = AutoTokenizer.from_pretrained(flags.tokenizer), random.Random(0)
    if not (flags.target / "tokenizer.json").exists():
        tokenizer.save_pretrained(flags.target)
    words = sorted(word[1:] for word in tokenizer.get_vocab() if word[0] == "Ġ" and word[1:].isascii())
    prompts = [" ".join(draw.choices(words, k=flags.prompt_words)) for _ in range(flags.prompts)]
    flags.out.mkdir(parents=True)
    path = flags.out / "prompts.jsonl"
    path.write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))
    return path


def main(flags: argparse.Namespace) -> None:
    job = {"data": write_prompts(flags), "max_new_tokens": flags.reply_tokens, "epochs": flags.epochs, "held_out": 0}
    job |= {"precision": flags.precision, "eval_every": 0, "save_every": 0}
    hours = blockdraft.plan(flags.target, reply_tokens=flags.reply_tokens, **job)["hours"]
    summary = blockdraft.train(flags.target, flags.out / "run", **job)
    for stage, seconds in {"replies": summary["stage_seconds"]["replies"], "training": summary["seconds"]}.items():
        print(f"{stage}: planned {hours[stage] * 3600:.1f} s, measured {seconds:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=384)
    parser.add_argument("--prompt-words", type=int, default=100)
    parser.add_argument("--reply-tokens", type=int, default=256, help="random weights seldom write a stop token")
    parser.add_argument("--epochs", type=float, default=1.0)
    parser.add_argument("--precision")
    main(parser.parse_args())
