import collections
import json
import random
import shutil
import subprocess
import sys
import threading
from functools import partial

import pytest
from blockdraft.data.settings import DataSettings, ReplySettings
from blockdraft.data.training import training_rows
from blockdraft.data.writing import connection, conversations
from blockdraft.errors import UserError
from blockdraft.settings import Compute
from chats import VOCABULARY, chat, message, turns_of, write_lines
from mock_server import MockServer

PROMPTS = [{"prompt": f"Number {index}"} for index in range(12)]
KEY = "sk-not-a-real-key"


@pytest.fixture
def serve(monkeypatch):
    """Replies spell `the` in three tokens, which no tokenising of their text would give, and the prompt's length."""
    monkeypatch.setattr(connection, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.delenv("BLOCKDRAFT_API_KEY", raising=False)
    started = []

    def start(bench, kind="vllm", opening=""):
        def write(prompt):
            pieces = [*"the", *str(len(prompt)), "<|im_end|>"]
            return bench.tokenizer.encode(opening) + bench.tokenizer.convert_tokens_to_ids(pieces)

        decode = partial(bench.tokenizer.decode, skip_special_tokens=True)
        started.append(MockServer(kind, write, decode, bench.target.name))
        return started[-1]

    yield start
    for each in started:
        each.shutdown()
        each.server_close()


@pytest.mark.parametrize("kind", ["vllm", "sglang", "llamacpp"])
def test_every_turn_is_written_and_keeps_its_token_ids(bench_with, serve, kind, capsys):
    bench = bench_with("qwen3")
    mock = serve(bench, kind, "<think>\nHm.\n</think>\n\n")
    rows = bench.regenerate([chat("One", "stale", "Two", "stale"), {"turns": ["One", "Two"]}], "--server", mock.url)
    history = [message("user", "One")]
    first = bench.served(history)
    second = bench.served([*history, message("assistant", f"the{len(first)}"), message("user", "Two")])
    assert list(turns_of(rows)) == [(first, mock.write(first)), (second, mock.write(second))] * 2
    assert len(mock.requests) == 2
    assert not any(row["cut_off"] for row in rows)
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["vllm", "sglang", "llamacpp"])
def test_sampling_is_sent_and_cut_off_replies_are_marked(bench, serve, kind):
    mock = serve(bench, kind)
    flags = ["--temperature", 0.7, "--top-k", 20, "--top-p", 0.9, "--max-new-tokens", 2]
    rows = bench.regenerate(PROMPTS[:1] * 2, "--server", mock.url + "/v1/", *flags)
    assert [(sum(row["loss_mask"]), row["cut_off"]) for row in rows] == [(2, True)] * 2
    assert bench.result["cut_off"] == 2
    sent = [sampling for _, sampling in mock.requests]
    assert {(each["temperature"], each["top_k"], each["top_p"], each["min_p"]) for each in sent} == {(0.7, 20, 0.9, 0)}
    assert len({each.get("seed", each.get("sampling_seed")) for each in sent}) == 2


def test_kept_replies_stay_and_only_the_missing_are_written(bench, serve):
    mock = serve(bench)
    rows = bench.regenerate([chat("One", "Kept", "Two")], "--server", mock.url, "--keep-replies")
    [(prompt, _)] = mock.requests
    assert bench.replies(rows) == ["Kept<|im_end|>", f"the{len(prompt)}<|im_end|>"]


def test_tool_results_still_follow_the_calls_that_they_answer(bench, serve):
    calling = message("assistant", "", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": {}}}])
    messages = [message("user", "Go"), calling, message("tool", "42"), message("assistant", "stale")]
    rows = bench.regenerate([{"messages": messages}], "--server", serve(bench).url)
    assert [context for context, _ in turns_of(rows)] == [bench.served(messages[:1]), bench.served(messages[:3])]
    assert all(reply.startswith("the") for reply in bench.replies(rows))


def test_requests_are_concurrent_and_rows_keep_their_order(bench, serve, monkeypatch):
    monkeypatch.setattr(conversations, "BLOCK", 2)
    mock, together = serve(bench), threading.Barrier(4, timeout=60)
    mock.fault = lambda prompt: together.wait() and None
    rows = bench.regenerate(PROMPTS, "--server", mock.url, "--server-requests", 4, "--server-retries", 0)
    assert [context for context, _ in turns_of(rows)] == [bench.served([message("user", *p.values())]) for p in PROMPTS]


def test_passing_faults_are_retried(bench, serve):
    mock = serve(bench)
    aborted = {"choices": [{"text": "x", "token_ids": [1], "finish_reason": "abort"}]}
    faults = [(500, {}), (429, {}), (200, b"<html>"), (200, {"choices": []}), (200, aborted)]
    mock.fault = lambda prompt: faults.pop() if faults else None
    rows = bench.regenerate(PROMPTS[:1], "--server", mock.url, "--server-retries", 5)
    assert [reply for _, reply in turns_of(rows)] == [mock.write(mock.requests[0][0])]
    assert len(mock.requests) == 6


def test_a_request_that_hangs_times_out(bench, serve):
    mock, released = serve(bench), threading.Event()
    mock.fault = lambda prompt: released.wait(60) and None
    with pytest.raises(UserError, match="no answer within --server-timeout"):
        bench.regenerate(PROMPTS[:1], "--server", mock.url, "--server-timeout", 0.5, "--server-retries", 0)
    released.set()


def test_replies_fit_the_servers_context_and_a_refused_prompt_is_not_retried(bench, serve):
    mock = serve(bench)
    mock.context = 200
    assert len(bench.regenerate([{"prompt": "x"}, {"prompt": "x" * 200}], "--server", mock.url)) == 1
    assert "maximum context length" in bench.skips[0]["reason"]
    assert len(mock.requests) == 2


def test_a_server_that_goes_down_stops_the_command_and_its_replies_are_kept(bench, serve):
    mock, prompts = serve(bench), [{"prompt": f"{index}"} for index in range(60)]
    mock.fault = lambda prompt: (503, {}) if len(mock.requests) > 10 else None
    flags = ["--server", mock.url, "--server-requests", 1, "--server-retries", 0]
    with pytest.raises(UserError, match="stopped answering"):
        bench.regenerate(prompts, *flags)
    out = bench.out
    with pytest.raises(UserError, match="unfinished"):
        bench.prepare(out)
    mock.fault, mock.requests = lambda prompt: None, []
    assert len(bench.regenerate(prompts, *flags, out=out)) == 60
    assert len(mock.requests) == 50


def test_the_key_is_sent_and_never_shown(bench, serve, monkeypatch, capsys):
    mock = serve(bench)
    mock.api_key = KEY
    mock.fault = lambda prompt: (400, {"error": f"bad request with {KEY}"}) if len(mock.requests) == 1 else None
    for key, url in [(KEY + "x", mock.url), (f"{KEY}\nx", mock.url), ("", mock.url.replace("//", f"//me:{KEY}@"))]:
        monkeypatch.setenv("BLOCKDRAFT_API_KEY", key)
        with pytest.raises(UserError, match="BLOCKDRAFT_API_KEY") as error:
            bench.regenerate(PROMPTS, "--server", url)
        assert KEY not in str(error.value)
    monkeypatch.setenv("BLOCKDRAFT_API_KEY", KEY)
    assert len(bench.regenerate(PROMPTS, "--server", mock.url, "--server-requests", 1)) == 11
    assert "bad request with ***" in bench.skips[0]["reason"]
    assert KEY not in capsys.readouterr().err
    assert not any(KEY.encode() in file.read_bytes() for file in bench.out.iterdir())


def test_the_wrong_address_or_model_is_named(bench, serve, capsys):
    mock = serve(bench)
    mistakes = {
        "takes a URL": [mock.url.removeprefix("http://")],
        "no list of models": [mock.url + "/elsewhere"],
        f"--server-model: {mock.model}": [mock.url, "--server-model", "huge"],
    }
    for reason, flags in mistakes.items():
        with pytest.raises(UserError, match=reason):
            bench.regenerate(PROMPTS, "--server", *flags)
    mock.decode = lambda tokens: "What another vocabulary makes of them"
    bench.regenerate(PROMPTS, "--server", mock.url)
    assert "serves the same model" in capsys.readouterr().err
    mock.write = lambda prompt: [VOCABULARY]
    with pytest.raises(UserError, match="must serve the same model"):
        bench.regenerate(PROMPTS, "--server", mock.url)


def test_a_server_without_token_ids_is_warned_of(bench, serve, capsys):
    mock = serve(bench, "other")
    rows = bench.regenerate(PROMPTS[:1], "--server", mock.url)
    assert bench.replies(rows) == [f"the{len(mock.requests[0][0])}<|im_end|>"]
    assert "tokenised again" in capsys.readouterr().err


def test_a_killed_run_resumes_on_reordered_data_with_no_row_lost_or_doubled(tmp_path, bench, serve):
    mock, out = serve(bench), tmp_path / "out"
    prompts = [{"input_ids": [1, index]} for index in range(100)]
    mock.write = lambda prompt: [prompt[1]] * (9 if prompt[1] % 10 == 0 else 3)
    bench.target = tmp_path / "no-tokenizer"
    bench.target.mkdir()
    (bench.target / "config.json").write_text(json.dumps({"vocab_size": VOCABULARY}))
    flags = ["--server", mock.url, "--server-requests", "1", "--server-retries", "0", "--max-new-tokens", "5"]

    def fault(prompt):
        if len(mock.requests) == 41:
            process.kill()
        return (500, {}) if prompt[1] in (7, 77) else None

    mock.fault = fault
    command = ["regenerate", "--target", bench.target, "--data", write_lines(tmp_path / "a.jsonl", prompts)]
    process = subprocess.Popen([sys.executable, "-m", "blockdraft", *command, "--out", out, *flags])
    assert process.wait() == -9
    with (out / "replies.journal").open("a") as journal:
        journal.write('{"format":1,"key":12')

    random.Random(0).shuffle(prompts)
    assert len(bench.regenerate(prompts, *flags, out=out)) == 98
    assert (bench.result["failed"], len(bench.skips)) == (2, 2)
    mock.fault = lambda prompt: None
    rows = bench.regenerate(prompts, *flags, out=out)
    assert [row["input_ids"][:3] for row in rows] == [[*each["input_ids"], each["input_ids"][1]] for each in prompts]
    assert sorted(row["input_ids"][1] for row in rows if row["cut_off"]) == list(range(0, 100, 10))
    asked = collections.Counter(prompt[1] for prompt, _ in mock.requests)
    assert {index: count for index, count in asked.items() if count > 1} == {7: 3, 77: 2, 40: 2}


def test_training_asks_again_only_for_other_weights(bench, serve, tmp_path):
    mock, target = serve(bench), shutil.copytree(bench.target, tmp_path / "target")
    data = DataSettings(data=(str(write_lines(tmp_path / "prompts.jsonl", PROMPTS[:1])),))
    for weights, requests in ((b"base", 1), (b"base", 1), (b"tuned", 2)):
        (target / "model.safetensors").write_bytes(weights)
        training_rows(target, data, ReplySettings(server=mock.url), Compute(cache_dir=tmp_path), lambda *_: None)
        assert len(mock.requests) == requests
