"""Writing replies: blockdraft beside vLLM, on one GPU, with the same prompts and the same reply lengths.

    python bench/replies.py qwen3.6-27b [--workload NAME ...] [--precision fp8] [--without-vllm]

The weights and the prompts are random. Neither side speculates. Each runs in a process of its own, and is timed after a
warm-up, with its prefills.
"""

import argparse
import multiprocessing
import random
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import baseline
from blockdraft.engine import engine
from blockdraft.settings import Compute
from random_checkpoint import QWEN_WORKLOADS, write_config


@dataclass(frozen=True)
class Workload:
    prompts: int
    prompt_tokens: int
    max_new_tokens: int
    stop_share: float = 0.0  # of the vocabulary. With any, replies are sampled, and end at random

    def draw_prompts(self, vocabulary: int) -> list[list[int]]:
        draw = random.Random(self.max_new_tokens)  # so that no workload finds another's prompts cached
        return [draw.choices(range(vocabulary), k=self.prompt_tokens) for _ in range(self.prompts)]


WORKLOADS = {
    "even": Workload(512, 200, 512),
    "uneven": Workload(512, 200, 16384, stop_share=1 / 500),
    "long": Workload(128, 4000, 2000),
}
WARM_UP_PROMPTS = [[index] * 8 for index in range(512)] + [[512 + index] * 4000 for index in range(2)]
Lengths = dict[str, list[int]]


def write(target: Any, prompts: list[list[int]], **settings: Any) -> list[int]:
    """The lengths of the replies."""
    batch, lengths = engine.ReplyBatch(target, settings), {}
    for index, prompt in enumerate(prompts):
        batch.add(index, prompt, index)
    while batch.pending:
        lengths |= {index: len(tokens) for index, tokens, _ in batch.step()}
    return [lengths[index] for index in range(len(prompts))]


def tune(target: Any) -> None:
    """A machine tunes each size of a step and of a prefill once, and keeps the results on disk."""
    stops = list(range(target.config["vocabulary"] // 8))
    write(target, [[1]] * 512, max_new_tokens=64, stop_tokens=stops, temperature=1.0)
    for tokens in range(256, 4097, 256):
        write(target, [[1] * tokens], max_new_tokens=1)


def ours(folder: Path, compute: Compute, workloads: dict[str, Workload]) -> tuple[dict[str, float], Lengths]:
    """The seconds of each workload, and the lengths of its replies."""
    target = engine.Target.random(folder, compute.backend())
    vocabulary, seconds, lengths = target.config["vocabulary"], {}, {}
    tune(target)
    for name, workload in workloads.items():
        stops = random.Random(0).sample(range(vocabulary), round(vocabulary * workload.stop_share))
        settings = {"max_new_tokens": workload.max_new_tokens, "stop_tokens": stops, "temperature": float(bool(stops))}
        prompts, began = workload.draw_prompts(vocabulary), time.perf_counter()
        lengths[name] = write(target, prompts, **settings)
        seconds[name] = time.perf_counter() - began
        print(f"{name}: blockdraft {sum(lengths[name]) / seconds[name]:,.0f} tokens/s", flush=True)
    return seconds, lengths


def open_vllm(folder: Path) -> Any:
    from vllm import LLM

    longest = max(each.prompt_tokens + each.max_new_tokens for each in WORKLOADS.values())
    limits = {"max_model_len": longest + 1, "max_num_seqs": 512}
    return LLM(str(folder), load_format="dummy", skip_tokenizer_init=True, language_model_only=True, **limits)


def seconds_in_vllm(model: Any, prompts: list[list[int]], reply_lengths: list[int], temperature: float) -> float:
    from vllm import SamplingParams

    common = {"temperature": temperature, "ignore_eos": True, "detokenize": False}
    sampling = [SamplingParams(max_tokens=each, **common) for each in reply_lengths]
    began = time.perf_counter()
    model.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)
    return time.perf_counter() - began


def vllm(folder: Path, workloads: dict[str, Workload], lengths: Lengths, our_seconds: dict[str, float]) -> None:
    model = open_vllm(folder)
    for temperature in (0.0, 1.0):
        seconds_in_vllm(model, WARM_UP_PROMPTS, [4] * len(WARM_UP_PROMPTS), temperature)
    for name, workload in workloads.items():
        prompts = workload.draw_prompts(model.model_config.get_vocab_size())
        seconds = seconds_in_vllm(model, prompts, lengths[name], float(workload.stop_share > 0))
        rate, ratio = sum(lengths[name]) / seconds, seconds / our_seconds[name]
        print(f"{name}: vLLM {rate:,.0f} tokens/s, and blockdraft {ratio:.2f} times that", flush=True)


def model_folder(name: str) -> Path:
    """It holds only a config. vLLM keeps what it compiled under the folder's name."""
    folder = Compute().cache / "bench" / name
    write_config(baseline.WORKLOADS[name], folder)
    return folder


def in_own_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=QWEN_WORKLOADS)
    parser.add_argument("--workload", action="append", choices=WORKLOADS)
    parser.add_argument("--precision", help="blockdraft's. vLLM's is bf16.")
    parser.add_argument("--without-vllm", action="store_true")
    flags = parser.parse_args()
    folder, compute = model_folder(flags.model), Compute(precision=flags.precision)
    workloads = {name: WORKLOADS[name] for name in flags.workload or WORKLOADS}
    seconds, lengths = in_own_process(ours, folder, compute, workloads)
    if not flags.without_vllm:
        in_own_process(vllm, folder, workloads, lengths, seconds)


if __name__ == "__main__":
    main()
