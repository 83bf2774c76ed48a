"""How much of its acceptance length a drafter keeps at a long context, before and after `--recipe long`.

    python bench/long_context.py --drafter RUN --data gsm8k/train.jsonl --eval-data gsm8k/test.jsonl \
        --other-text book.txt --out runs/long

The long prompts are the data's questions, each after a stretch of the other text. Training takes its stretches from the
first half of that text, and evaluation from the second. Replies that loop are left out.
"""

import argparse
import json
import random
from pathlib import Path

import blockdraft
from transformers import AutoTokenizer


def questions_of(path: Path) -> list[str]:
    return [json.loads(line)["question"] for line in path.read_text().splitlines()]


def write_prompts(path: Path, prompts: list[str]) -> Path:
    path.write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))
    return path


def main(flags: argparse.Namespace) -> None:
    tokenizer, draw = AutoTokenizer.from_pretrained(flags.target), random.Random(0)
    text = tokenizer.encode(flags.other_text.read_text(), verbose=False)

    def after_text(question: str, half: int) -> str:
        start = half * len(text) // 2 + draw.randrange(len(text) // 2 - flags.context)
        return f"{tokenizer.decode(text[start : start + flags.context])}\n\n{question}"

    flags.out.mkdir(parents=True, exist_ok=True)
    training, held_out = questions_of(flags.data), questions_of(flags.eval_data)[: flags.eval_prompts]
    prompts = [after_text(each, 0) for each in training[: flags.long_rows]]
    prompts += training[flags.long_rows :][: flags.short_rows]
    tests = {
        "short": write_prompts(flags.out / "short.jsonl", held_out),
        "long": write_prompts(flags.out / "long.jsonl", [after_text(each, 1) for each in held_out]),
    }
    shared = {"max_new_tokens": flags.max_new_tokens, "cache_dir": flags.out / "cache"}

    def report(name: str, drafter: str) -> None:
        for kind, data in tests.items():
            result = blockdraft.evaluate(flags.target, drafter, data=data, tree_budgets=[0], **shared)
            print(f"{name}, {kind}: {result['acceptance_length_without_loops']} ({result['looping']} loop)", flush=True)

    report("before", flags.drafter)
    stage = {"recipe": "long", "init": flags.drafter, "held_out": 0, "eval_every": 0, "save_every": 0}
    data = write_prompts(flags.out / "train.jsonl", prompts)
    report("after", blockdraft.train(flags.target, flags.out / "run", data=data, **shared | stage)["drafter"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--drafter", required=True, help="trained on short rows")
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines with a `question` in each")
    parser.add_argument("--eval-data", type=Path, required=True)
    parser.add_argument("--other-text", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--context", type=int, default=7000, help="tokens of other text")
    parser.add_argument("--long-rows", type=int, default=2500)
    parser.add_argument("--short-rows", type=int, default=1000, help="questions that are trained on as they are")
    parser.add_argument("--eval-prompts", type=int, default=128)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    main(parser.parse_args())
