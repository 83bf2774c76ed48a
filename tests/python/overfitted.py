"""A drafter that knows a tiny target's replies to a few prompts by heart, so that any misreading shows."""

import json
import random
import shutil

import blockdraft
from zlab_drafters import edit_config

REPLY_TOKENS = 40


def write_prompts(path, count, seed=0):
    draw = random.Random(seed)
    path.write_text("".join(json.dumps({"input_ids": draw.choices(range(3, 200), k=6)}) + "\n" for _ in range(count)))
    return str(path)


def overfit(target, start, prompts, out, steps=60):
    schedule = {"steps": steps, "lr": 5e-3, "loss": "ce", "batch_tokens": 192, "anchors": 96, "held_out": 0}
    flags = {"max_new_tokens": REPLY_TOKENS, "device": "cpu", "cache_dir": out.parent / "cache"}
    return blockdraft.train(target, out, init=str(start), data=prompts, **flags | schedule)["drafter"]


def edited_copy(drafter, out, **changes):
    """With keys that are the same at the top level and in dflash_config."""
    shutil.copytree(drafter, out)
    config = json.loads((out / "config.json").read_text())
    top = {key: value for key, value in changes.items() if key in config}
    edit_config(out, top | {"dflash_config": config["dflash_config"] | changes})
    return out
