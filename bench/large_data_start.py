"""Times `blockdraft train` with a tiny target, from its launch to its first step, on 23 GB of token rows.

python bench/large_data_start.py [--scratch DIR] [--gigabytes N] [flags of train]

The rows have speculators' layout. They are dropped from the page cache as they are written, so the first run is cold.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

FILES = 52
BATCH_ROWS = 1000  # as `datasets` writes them
VOCABULARY = 256
# A random target never ends a reply, and evaluating on long ones would take far longer than anything the data needs.
TRAIN_FLAGS = "--device cpu --steps 1000 --batch-tokens 2048 --anchors 32 --max-new-tokens 4"


def write_target(folder: Path) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes)).save_pretrained(folder)


def write_rows(folder: Path, size: float) -> dict[str, float]:
    """Each batch has fresh ids, in rows of 200 to 2000 tokens of which the first 100 are the prompt."""
    folder.mkdir()
    draw = np.random.default_rng(0)
    lengths = draw.integers(200, 2000, BATCH_ROWS)
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    mask = pa.ListArray.from_arrays(offsets, np.concatenate([np.arange(each) >= 100 for each in lengths]).astype("i8"))
    schema = pa.schema({"input_ids": pa.list_(pa.int32()), "loss_mask": mask.type, "seq_len": pa.int64()})
    rows = written = 0
    for number in range(FILES):
        with (folder / f"data-{number:05}-of-{FILES:05}.arrow").open("wb") as file:
            with pa.ipc.new_stream(file, schema) as stream:
                while written + file.tell() < size * (number + 1) / FILES or not file.tell():
                    ids = np.frombuffer(draw.bytes(offsets[-1]), np.uint8).astype(np.int32)
                    stream.write_batch(
                        pa.record_batch([pa.ListArray.from_arrays(offsets, ids), mask, lengths], schema=schema)
                    )
                    rows += BATCH_ROWS
            written += file.tell()
            file.flush()
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return {"files": FILES, "rows": rows, "gigabytes": round(written / 1e9, 1)}


def measure(folder: Path, name: str, flags: list[str]) -> dict[str, object]:
    """Memory is what the process holds beyond the page cache: anonymous and shared pages, and page tables."""
    paths = ["--target", folder / "target", "--data", folder / "rows", "--out", folder / name]
    command = [sys.executable, "-m", "blockdraft", "train", *paths]
    metrics, peak, start = folder / name / "metrics.jsonl", 0, time.monotonic()
    with subprocess.Popen([*command, *TRAIN_FLAGS.split(), *flags]) as process:
        while not (metrics.exists() and '"loss"' in metrics.read_text()):
            if process.poll() is not None:
                sys.exit("train ended before its first step")
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, sum(map(int, re.findall(r"(?:RssAnon|RssShmem|VmPTE):\s*(\d+)", status))))
            time.sleep(0.05)
        seconds = time.monotonic() - start
        process.kill()
        usage = os.wait4(process.pid, 0)[2]
    times = {"seconds": round(seconds, 1), "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1)}
    return {"run": name, **times, "peak_mib": peak >> 10, "read_mib": usage.ru_inblock >> 11}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", help="where the rows are written, and then removed")
    parser.add_argument("--gigabytes", type=float, default=23)
    arguments, train_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        write_target(Path(scratch) / "target")
        print(json.dumps(write_rows(Path(scratch) / "rows", arguments.gigabytes * 1e9)), flush=True)
        for name in ("cold", "warm"):
            print(json.dumps(measure(Path(scratch), name, train_flags)), flush=True)
