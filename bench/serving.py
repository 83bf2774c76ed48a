"""vLLM's tokens/s at several loads, with a drafter at each number of drafts and with the free alternatives.

    blockdraft eval --target T --drafter D --data F --concurrency 1 --concurrency 8 --concurrency 32 --json > eval.json
    python bench/serving.py --target T --drafter D --data F --advice eval.json --out serving.json [-- VLLM'S FLAGS]

Each method gets a server of its own, from the `vllm` on PATH. Replies are greedy, and their times include the prefill.
Methods that are already in --out are not measured again.
"""

import argparse
import json
import re
import shlex
import signal
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import httpx
from blockdraft.data.prompts import read_prompts
from blockdraft.data.rows import NoReply
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.data.writing.server import Server, first_model
from blockdraft.drafters import open_drafter
from blockdraft.errors import UserError
from blockdraft.export.launch import lines_for_drafts, lines_without_drafter
from blockdraft.export.stored import StoredDrafter, Target
from blockdraft.settings import DataSettings, ServerSettings
from engine_server import DidNotStart, running

METHODS = ["plain", "drafter-3", "drafter-7", "drafter-15", "ngram-7"]
LOADS = [1, 8, 32]
NGRAM_LENGTHS = {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
SAME_WORK = ("target", "drafter", "data", "prompts", "max_new_tokens", "loads", "vllm_flags")

Rates = dict[str, dict[str, float]]  # tokens/s, by method and then by load


def method_name(text: str) -> str:
    if not re.fullmatch(r"plain|(drafter|ngram|mtp)-[1-9]\d*", text):
        raise argparse.ArgumentTypeError("give plain, or drafter-N, ngram-N or mtp-N for N drafts")
    return text


def command_for(method: str, target: str, drafter: str) -> list[str]:
    kind, _, drafts = method.partition("-")
    found = Target.find(target)
    if kind == "drafter":
        with open_drafter(drafter, target) as folder:
            lines = lines_for_drafts(StoredDrafter(folder, found), drafter, int(drafts))
        if "vLLM" not in lines:
            raise UserError(f"vLLM does not serve {drafter} as it is stored. `blockdraft check` says why.")
        return shlex.split(lines["vLLM"])
    plain = shlex.split(lines_without_drafter(found)["vLLM"])
    if kind == "plain":
        return plain
    speculation = {"method": kind, "num_speculative_tokens": int(drafts)} | (NGRAM_LENGTHS if kind == "ngram" else {})
    return [*plain, "--speculative-config", json.dumps(speculation)]


def tokens_per_second(
    server: Server, prompts: list[list[int]], load: int, clock: Callable[[], float] = time.perf_counter
) -> float:
    """Untimed requests go before and after the prompts, so that each is answered among `load` requests.

    The rate is then the load times that of one request (Little's law).
    """
    timed = range(load, load + len(prompts))
    began: list[float] = []
    tokens, seconds, left = 0, 0.0, len(prompts)
    while left or server.pending:
        while left and server.pending < load:
            server.add(len(began), prompts[len(began) % len(prompts)], len(began))
            began.append(clock())
        for request, reply in server.step().items():
            if isinstance(reply, NoReply):
                raise UserError(f"At {load} requests, {reply}.")
            if request in timed:
                tokens, seconds, left = tokens + len(reply.tokens), seconds + clock() - began[request], left - 1
    return load * tokens / seconds


def measure(method: str, flags: argparse.Namespace) -> tuple[dict[str, float], str]:
    """The rate at each load, and vLLM's version."""
    folder, data = Target.find(flags.target).folder, DataSettings(data=tuple(flags.data))
    tokenizer = Tokenizer(folder, data)
    prompts = [prompt.tokens for prompt in read_prompts(folder, data, flags.prompts)]
    # The prompts repeat, so a cache of prefixes would spare later loads their prefills.
    command = [*command_for(method, flags.target, flags.drafter), "--no-enable-prefix-caching", *flags.vllm_flags]
    with running(command) as url:
        settings = ServerSettings(server=(url,), max_new_tokens=flags.max_new_tokens, server_retries=0)
        with closing(Server(url, first_model(settings), settings, tokenizer, seed=0)) as server:
            rates = {str(load): tokens_per_second(server, prompts, load) for load in flags.loads}
        return rates, httpx.get(f"{url}/version", trust_env=False).json()["version"]


def table(rates: Rates) -> str:
    loads = list(next(iter(rates.values())))
    rows = [["Tokens/s (speed-up)", *(f"{load} at once" for load in loads)], ["---"] * (1 + len(loads))]
    for method, by_load in rates.items():
        cells = (f"{by_load[load]:,.0f} ({by_load[load] / rates['plain'][load]:.2f})" for load in loads)
        rows.append([method, *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def advised_methods(evaluation: dict[str, Any]) -> dict[str, str]:
    """By load, from the output of `eval --json`."""
    drafts = {str(each["concurrency"]): each["num_speculative_tokens"] for each in evaluation["advice"]}
    return {load: f"drafter-{count}" if count else "plain" for load, count in drafts.items() if count is not None}


def judge_advice(advised: dict[str, str], rates: Rates) -> list[str]:
    lines = []
    for load, method in advised.items():
        rivals = {name: each[load] for name, each in rates.items() if name.startswith(("plain", "drafter"))}
        best = max(rivals, key=rivals.__getitem__)
        lines.append(f"At {load} at once, the advised {method} gets {rivals[method] / rivals[best]:.1%} of {best}.")
    return lines


def run(flags: argparse.Namespace) -> str:
    advised = advised_methods(json.loads(flags.advice.read_text())) if flags.advice else {}
    flags.loads = sorted({*(flags.concurrency or LOADS), *map(int, advised)})
    work = {name: getattr(flags, name) for name in SAME_WORK}
    record = json.loads(flags.out.read_text()) if flags.out.exists() else {"work": work, "rates": {}}
    if record.get("work") != work:
        raise UserError(f"{flags.out} was measured with other options. Name another --out.")
    for method in dict.fromkeys(["plain", *(flags.method or METHODS), *advised.values()]):
        if method not in record["rates"]:
            record["rates"][method], record["version"] = measure(method, flags)
            flags.out.write_text(json.dumps(record, indent=2))
    mode = "eager, which flatters a drafter" if "--enforce-eager" in flags.vllm_flags else "compiled"
    title = f"vLLM {record['version']}, {mode}"
    return "\n".join([title, "", table(record["rates"]), "", *judge_advice(advised, record["rates"])])


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("--target", required=True)
    flags.add_argument("--drafter", required=True)
    flags.add_argument("--data", required=True, action="append")
    flags.add_argument("--out", required=True, type=Path)
    flags.add_argument("--advice", type=Path, help="The output of `blockdraft eval --concurrency N --json`.")
    flags.add_argument("--method", action="append", type=method_name, help=f"Default: {', '.join(METHODS)}.")
    flags.add_argument("--concurrency", action="append", type=int, help=f"Default: {LOADS}.")
    flags.add_argument("--prompts", type=int, default=64, help="Of each source.")
    flags.add_argument("--max-new-tokens", type=int, default=256)
    flags.add_argument("vllm_flags", nargs="*")
    return flags


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
    try:
        print(run(parser().parse_args()))
    except (UserError, DidNotStart) as error:
        parser().error(str(error))
