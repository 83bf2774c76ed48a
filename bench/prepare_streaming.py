"""Times `blockdraft prepare` on some chats and on ten times as many, and reports its peak memory.

python bench/prepare_streaming.py [--target T] [--rows N]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROMPTS = Path(__file__).parents[1] / "examples" / "quickstart" / "train.jsonl"


def write_chats(path: Path, rows: int) -> None:
    """One turn each, of about 300 tokens."""
    sentences = [json.loads(line)["prompt"] for line in PROMPTS.read_text().splitlines()]
    draw = random.Random(0)
    with path.open("w") as file:
        for _ in range(rows):
            turns = {"user": draw.choices(sentences, k=3), "assistant": draw.choices(sentences, k=15)}
            messages = [{"role": role, "content": " ".join(said)} for role, said in turns.items()]
            print(json.dumps({"messages": messages}), file=file)


def measure(target: str, rows: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        write_chats(data := Path(folder) / "chats.jsonl", rows)
        command = ["prepare", "--target", target, "--data", data, "--out", Path(folder) / "rows", "--json"]
        start = time.monotonic()
        process = subprocess.Popen([sys.executable, "-m", "blockdraft", *command], stdout=subprocess.PIPE)
        result = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
        return {
            "rows": result["rows"],
            "tokens": result["tokens"],
            "seconds": round(time.monotonic() - start, 1),
            "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
            "peak_mib": usage.ru_maxrss >> 10,
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=12_000)
    arguments = parser.parse_args()
    for rows in (1, arguments.rows, 10 * arguments.rows):  # one row shows the cost of starting
        print(json.dumps(measure(arguments.target, rows)), flush=True)
