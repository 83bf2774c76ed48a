"""How each engine counts its speculation.

Engines differ in whether the prefill's token counts, and drafts that were accepted past a reply's end. So a meter finds
the rounds, and divides the tokens by them as `eval` does.
"""

import asyncio
import itertools
import json
import math
import re
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from blockdraft.data.writing.connection import Connection, Failure
from blockdraft.errors import UserError
from blockdraft.settings import ServerSettings

T = TypeVar("T")

# vLLM adds a step to its counters just after it has answered.
COUNTER_READS = 20
SECONDS_BETWEEN_READS = 0.1
FOREIGN_TOKEN_SHARE = 0.01
# llama.cpp drafts no further than the reply may go, so this leaves room for whole blocks.
PROBE_TOKENS = 64


@dataclass(frozen=True)
class Counts:
    tokens: int  # without each reply's first
    rounds: int
    drafts: int  # in a round
    logged_acceptance_length: float  # by the engine's own formula


class Meter(ABC):
    """It is made before the measured requests, is shown the answer to each, and is read after the last."""

    engine: ClassVar[str]
    version_at: ClassVar[tuple[str, str]]  # a path and a key

    def __init__(self, settings: ServerSettings, model: str, sample_prompt: list[int]) -> None:
        self._settings, self._model, self._sample_prompt = settings, model, sample_prompt
        self._url = settings.servers[0]
        self._start()

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def add(self, answer: Any) -> None: ...

    @abstractmethod
    def read(self) -> Counts: ...

    def version(self) -> str | None:
        path, key = self.version_at
        with suppress(UserError):
            return self._ask(path, None, lambda text: re.sub(r"[^\w.+-]", "", json.loads(text)[key])[:40]) or None
        return None

    def _ask(self, path: str, body: Any, parse: Callable[[str], T]) -> T:
        async def ask() -> T:
            async with aclosing(Connection(self._url, self._settings)) as connection:
                try:
                    return await connection.ask(path, body, parse, as_text=True)
                except Failure as failure:
                    raise UserError(
                        f"{connection.url}{path} gives {failure}. Check that --server is the engine itself, and is up."
                    ) from None

        return asyncio.run(ask())

    def _not_speculating(self, remedy: str) -> UserError:
        return UserError(
            f"{self.engine} at {self._url} reports no drafts. Launch it {remedy}, as the drafter's README.md shows, "
            "and leave --max-new-tokens room for a block."
        )


class VllmMeter(Meter):
    """Its Prometheus counters cover all requests, so the server must have no others."""

    engine = "vLLM"
    version_at = ("/version", "version")
    _REMEDY = "with --speculative-config and without --disable-log-stats"

    def _start(self) -> None:
        self._written: list[int] = []
        self._before = self._ask("/metrics", None, _vllm_counters)
        if "spec_decode_num_drafts" not in self._before:
            raise self._not_speculating(self._REMEDY)

    def add(self, answer: Any) -> None:
        self._written.append(_count(answer["usage"]["completion_tokens"]))

    def read(self) -> Counts:
        written = sum(self._written)
        for _ in range(COUNTER_READS):
            after = self._ask("/metrics", None, _vllm_counters)
            added = after - self._before
            if added["generation_tokens"] >= written:
                break
            time.sleep(SECONDS_BETWEEN_READS)
        if abs(added["generation_tokens"] - written) > FOREIGN_TOKEN_SHARE * written:
            raise UserError(
                f"vLLM at {self._url} counted {added['generation_tokens']:,} new tokens while it wrote {written:,} for "
                "`eval`, so its counters are not of these replies alone. Use one server that has no other requests."
            )
        drafted, accepted = added["spec_decode_num_drafts"], added["spec_decode_num_accepted_tokens"]
        if not drafted:
            raise self._not_speculating(self._REMEDY)
        tokens = written - len(self._written)
        drafts = after["positions"] or math.ceil(added["spec_decode_num_draft_tokens"] / drafted)
        # A round that drafts nothing is not counted as a draft, but every round adds one token of the target's own.
        return Counts(tokens, max(drafted, tokens - accepted), drafts, 1 + accepted / drafted)


class SglangMeter(Meter):
    """Each answer has its rounds, unless it had none."""

    engine = "SGLang"
    version_at = ("/server_info", "version")

    def _start(self) -> None:
        self._replies = self._written = self._rounds = self._drafted = 0

    def add(self, answer: Any) -> None:
        info = answer["meta_info"]
        drafted = info.get("spec_num_proposed_drafts", info.get("spec_proposed_drafts", 0))  # its name in 0.5.11
        written, rounds, drafted = map(_count, (info["completion_tokens"], info.get("spec_verify_ct", 0), drafted))
        self._replies += 1
        self._written += written
        self._rounds += rounds
        self._drafted += drafted

    def read(self) -> Counts:
        if not self._rounds:
            raise self._not_speculating("with --speculative-algorithm")
        drafts = round(self._drafted / self._rounds)
        return Counts(self._written - self._replies, self._rounds, drafts, self._written / self._rounds)


class LlamaCppMeter(Meter):
    """Each answer has its drafted and accepted tokens, but neither its rounds nor the size of a block."""

    engine = "llama.cpp"
    version_at = ("/props", "build_info")

    def _start(self) -> None:
        self._tokens = self._rounds = self._accepted = 0
        probe = {"model": self._model, "prompt": self._sample_prompt, "n_predict": PROBE_TOKENS, "temperature": 0}
        probe |= dict.fromkeys(("ignore_eos", "stream", "timings_per_token"), True)
        self._drafts = self._ask("/completion", probe, _most_drafts_in_a_round)
        if not self._drafts:
            raise self._not_speculating("with -md and --spec-type")

    def add(self, answer: Any) -> None:
        timings = answer["timings"]
        drafted, accepted = (_count(timings.get(key, 0)) for key in ("draft_n", "draft_n_accepted"))
        tokens = _count(timings["predicted_n"]) - 1
        self._tokens += tokens
        self._accepted += accepted
        # The first is too few if the stop token was a draft, and the second if a block was cut short.
        self._rounds += max(tokens - accepted, math.ceil(drafted / self._drafts))

    def read(self) -> Counts:
        return Counts(self._tokens, self._rounds, self._drafts, 1 + self._accepted / max(self._rounds, 1))


# By the `owned_by` of the server's models, as the dialects are.
METERS: dict[str, type[Meter]] = {"vllm": VllmMeter, "sglang": SglangMeter, "llamacpp": LlamaCppMeter}


def _count(value: Any) -> int:
    if not 0 <= value < 2**53:
        raise ValueError(value)
    return int(value)


def _vllm_counters(text: str) -> Counter[str]:
    """Each is summed over its labels, such as the engines of a data-parallel server. `positions` is those of drafts."""
    counters: Counter[str] = Counter()
    for name, value in re.findall(r"^vllm:(\w+)_total(?:\{.*\})? (\S+)", text, re.MULTILINE):
        counters[name] += _count(float(value))
    positions = re.findall(r'^vllm:spec_decode_num_accepted_tokens_per_pos_total.*position="(\d+)"', text, re.MULTILINE)
    counters["positions"] = len(set(positions))
    return counters


def _most_drafts_in_a_round(stream: str) -> int:
    """From the running counts that come with each token. One that ends within a character is not sent by itself."""
    events = (json.loads(line.removeprefix("data:")) for line in stream.split("\n") if line.startswith("data:"))
    timings = [event["timings"] for event in events if "timings" in event]
    counts = [(1, 0), *((_count(each["predicted_n"]), _count(each.get("draft_n", 0))) for each in timings)]
    steps = itertools.pairwise(counts)
    return max((after - before for (token, before), (later, after) in steps if later == token + 1), default=0)
