"""bench/serving.py, with a mock in place of vLLM, and with given times."""

import json
import sys
from contextlib import contextmanager

import httpx
import pytest
import serving
from blockdraft.data.rows import Reply
from blockdraft.errors import UserError
from engine_server import DidNotStart, running
from overfitted import write_prompts
from speculating_server import SpeculatingServer
from zlab_drafters import save_zlab_drafter


class SteppedServer:
    """A step gives every request a token, and takes 1 s and a further 0.25 s for each. A prompt is a reply's length."""

    def __init__(self):
        self.now, self.written, self.lengths = 0.0, {}, {}

    @property
    def pending(self):
        return len(self.written)

    def add(self, key, prompt, draw):
        self.written[key], self.lengths[key] = [], len(prompt)

    def step(self):
        self.now += 1 + 0.25 * self.pending
        for tokens in self.written.values():
            tokens.append(0)
        ended = [key for key, tokens in self.written.items() if len(tokens) == self.lengths[key]]
        return {key: Reply(self.written.pop(key), False) for key in ended}


@pytest.mark.parametrize("load", [1, 3, 32])
def test_the_rate_is_that_of_a_full_server_however_uneven_the_replies(load):
    server = SteppedServer()
    rate = serving.tokens_per_second(server, [[0] * length for length in (2, 90, 7, 1)], load, lambda: server.now)
    assert (rate, server.pending) == (pytest.approx(load / (1 + 0.25 * load)), 0)


def test_the_advice_is_judged_against_the_drafter_and_plain_decoding():
    rates = {"plain": {"1": 100, "8": 500}, "drafter-3": {"1": 200, "8": 400}, "ngram-7": {"1": 300, "8": 600}}
    advice = [{"concurrency": load, "num_speculative_tokens": drafts} for load, drafts in ((1, 0), (8, 0), (9, None))]
    assert serving.judge_advice(serving.advised_methods({"advice": advice}), rates) == [
        "At 1 at once, the advised plain gets 50.0% of drafter-3.",
        "At 8 at once, the advised plain gets 100.0% of plain.",
    ]
    assert serving.table(rates).splitlines()[3] == "| drafter-3 | 200 (2.00) | 400 (0.80) |"


def test_each_method_is_launched_once_and_a_second_run_goes_on(target, tmp_path, monkeypatch):
    save_zlab_drafter(drafter := tmp_path / "drafter")
    advice = tmp_path / "eval.json"
    advice.write_text(json.dumps({"advice": [{"concurrency": 2, "num_speculative_tokens": 1}]}))
    words = ["--target", target, "--drafter", drafter, "--data", write_prompts(tmp_path / "prompts.jsonl", 2)]
    words += ["--out", tmp_path / "out.json", "--advice", advice, "--concurrency", 1, "--max-new-tokens", 4]
    launched = []

    def run(*more):
        return serving.run(serving.parser().parse_args(map(str, [*words, *more, "--", "--enforce-eager"])))

    @contextmanager
    def mock(command):
        assert command[:3] + command[-2:] == [
            "vllm",
            "serve",
            str(target),
            "--no-enable-prefix-caching",
            "--enforce-eager",
        ]
        launched.append(json.loads(command[4]) if command[6:] else None)
        yield server.url

    monkeypatch.setattr(serving, "running", mock)
    with SpeculatingServer("vllm", target, None, 0) as server:
        run("--method", "ngram-3")
        text = run("--method", "ngram-3", "--method", "mtp-2")
    assert launched == [
        None,
        {"method": "ngram", "num_speculative_tokens": 3, **serving.NGRAM_LENGTHS},
        {"method": "dflash", "model": str(drafter), "num_speculative_tokens": 1},
        {"method": "mtp", "num_speculative_tokens": 2},
    ]
    assert text.startswith("vLLM 1.0.1, eager")
    assert "At 2 at once, the advised drafter-1" in text
    with pytest.raises(UserError, match="other options"):
        run("--prompts", 1)


def test_a_server_is_waited_for_and_stopped_and_one_that_fails_is_noticed(tmp_path):
    (tmp_path / "health").touch()
    script = f'#!/bin/sh\n"{sys.executable}" -m http.server --directory "{tmp_path}" --bind "$2" "$4"\n'
    (tmp_path / "engine").write_text(script)
    (tmp_path / "engine").chmod(0o755)
    with running(["engine"], programs=tmp_path) as url:
        assert httpx.get(f"{url}/health", trust_env=False).is_success
    with pytest.raises(httpx.TransportError):
        httpx.get(f"{url}/health", trust_env=False)
    with pytest.raises(DidNotStart, match="status 1"), running(["false"]):
        pass
