"""The writers always have prompts, memory is bounded, and timing changes no row."""

import random
import threading
import time
import zlib
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from blockdraft.data.rows import NoReply, Reply
from blockdraft.data.training import training_rows
from blockdraft.data.writing import connection, conversations, reply_progress
from blockdraft.data.writing.reply_queue import ReplyQueue, Request, Writer
from blockdraft.errors import UserError
from blockdraft.settings import Compute, DataSettings, ReplySettings
from chats import write_lines
from mock_server import MockServer

PATIENCE = 20


def turns(opening, count):
    return {"input_ids": [opening, 0] * count, "loss_mask": [0, 1] * count}


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr(connection, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(conversations, "BLOCK", 4)
    with ExitStack() as cleanup:
        yield lambda: cleanup.enter_context(MockServer("vllm", lambda prompt: [prompt[0]], lambda ids: ""))


def flags_of(servers, requests=2):
    urls = [word for server in servers for word in ("--server", server.url)]
    return [*urls, "--server-requests", requests, "--server-retries", 0]


def hold_back_the_first(mock, until):
    """The reply to [1] comes only after the server has had this many requests."""
    reached = threading.Event()

    def fault(prompt):
        if len(mock.requests) >= until:
            reached.set()
        return None if prompt != [1] or reached.wait(PATIENCE) else (400, {})

    mock.fault = fault


def test_one_slow_reply_holds_up_no_other_turn_or_source(tiny, serve, tmp_path):
    data = [turns(opening, 3) for opening in range(1, 21)]
    first, second = write_lines(tmp_path / "a.jsonl", data[:10]), write_lines(tmp_path / "b.jsonl", data[10:])
    expected = [[opening] * 6 for opening in range(1, 21)]
    hold_back_the_first(mock := serve(), until=1 + 19 * 3)
    assert [row["input_ids"] for row in tiny.regenerate(first, "--data", second, *flags_of([mock]))] == expected

    hold_back_the_first(mock := serve(), until=1 + 19 * 3)
    sources, replies = DataSettings(data=(str(first), str(second))), ReplySettings(server=mock.url, keep_replies=False)
    rows = training_rows(tiny.target, sources, replies, Compute(cache_dir=tmp_path), lambda *_: None)
    assert [row for chunk in rows.chunks for row in chunk["ids"].reshape(-1, 6).tolist()] == expected


@pytest.mark.parametrize(
    ("bound", "value"), [("BYTES_AHEAD", 8 * conversations.CONVERSATION_BYTES), ("PROMPTS_AHEAD", 4)]
)
def test_reading_ahead_is_bounded(tiny, serve, monkeypatch, bound, value):
    mock, read, ahead = serve(), [], []
    dialogue = conversations._Conversation.advance
    monkeypatch.setattr(conversations, bound, value)
    monkeypatch.setattr(
        conversations._Conversation,
        "advance",
        lambda self, reply, **options: (reply or read.append(self), dialogue(self, reply, **options)),
    )
    mock.fault = lambda prompt: ahead.append(len(read) - len(mock.requests))
    assert len(tiny.regenerate([turns(opening, 1) for opening in range(1, 61)], *flags_of([mock], 1))) == 60
    assert max(ahead) <= 12


def test_sampled_rows_depend_on_neither_timing_nor_the_number_of_writers(tiny, serve):
    """Replies are one of two tokens, so repeats of an opening often meet again at a later turn."""
    draw = random.Random(0)
    data = [turns(draw.choice([1, 2]), draw.randint(1, 4)) for _ in range(24)]

    def rows(count, requests):
        servers = [serve() for _ in range(count)]
        for server in servers:
            server.sample = lambda prompt, seed: [7 + zlib.crc32(str(seed).encode()) % 2]
            server.fault = lambda prompt: time.sleep(draw.uniform(0, 0.01))
        result = tiny.regenerate(data, *flags_of(servers, requests), "--temperature", 1)
        asked = sorted((prompt, sampling["seed"]) for server in servers for prompt, sampling in server.requests)
        assert len({seed for _, seed in asked}) == len(asked) == tiny.result["written"]
        assert tiny.result["workers"] == [{"server": each.url, "replies": len(each.requests)} for each in servers]
        assert all(server.requests for server in servers)
        return result, asked

    assert rows(1, 1) == rows(1, 8) == rows(3, 3)


@pytest.mark.parametrize("answers", [0, 5, None], ids=["fails at once", "fails later", "never there"])
def test_the_others_take_over_from_a_server_that_goes_down(tiny, serve, capsys, answers):
    steady, failing, is_down = serve(), serve(), threading.Event()
    steady.fault = lambda prompt: None if answers is None or is_down.wait(PATIENCE) else (400, {})

    def fail(prompt):
        if len(failing.requests) == answers + 17:
            is_down.set()
        return (503, {}) if len(failing.requests) > answers else None

    failing.fault = fail
    failing.url += "/gone" if answers is None else ""
    rows = tiny.regenerate([turns(opening, 2) for opening in range(1, 41)], *flags_of([failing, steady], 1))
    assert [row["input_ids"] for row in rows] == [[opening] * 4 for opening in range(1, 41)]
    assert [each["replies"] for each in tiny.result["workers"]] == [answers or 0, 80 - (answers or 0)]
    assert len((tiny.out / "replies.journal").read_text().splitlines()) == 80
    assert f"Going on without {failing.url}" in capsys.readouterr().err


def test_a_prompt_fails_only_once_every_server_has_failed_on_it(tiny, serve):
    servers = [serve(), serve(), serve()]
    for index, server in enumerate(servers):
        server.fault = lambda prompt, index=index: (400, {}) if prompt[0] == 5 or prompt[0] % 3 != index else None
    rows = tiny.regenerate([turns(opening, 1) for opening in range(1, 13)], *flags_of(servers))
    assert [row["input_ids"][0] for row in rows] == [opening for opening in range(1, 13) if opening != 5]
    assert [[prompt for prompt, _ in server.requests].count([5]) for server in servers] == [1, 1, 1]


def test_servers_must_agree_on_the_model(tiny, serve):
    servers, data = [serve(), serve()], [turns(1, 1), turns(2, 1)]
    servers[1].model = "other"
    with pytest.raises(UserError, match=r"does not serve .* under the same name"):
        tiny.regenerate(data, *flags_of(servers))
    with pytest.raises(UserError, match="either on --server or on --target-devices"):
        tiny.regenerate(data, *flags_of(servers), "--target-devices", "cpu")


def test_the_time_left_counts_the_tokens_that_are_left(monkeypatch):
    """An earlier run finished 1,000 of 3,000 conversations. The others take 100 tokens each, at 500 a second."""
    clock, shown, writers = SimpleNamespace(monotonic=lambda: 0), [], SimpleNamespace(tokens=0, all=[])
    monkeypatch.setattr(reply_progress, "time", clock)
    meter = reply_progress.ReplyProgress(lambda *arguments: shown.append(arguments), writers, iter(range(3000)))
    meter.show(1000)
    for tokens in [0] * 1000 + [50, 150] * 20:
        meter.note(tokens)
    for _ in range(3):
        meter.count_more()
    clock.monotonic, writers.tokens = lambda: 20, 10_000
    meter.show(1090)
    assert shown == [("Writing replies", 1000, None, ""), ("Writing replies", 1090, 3000, "500 tokens/s", 380)]


@pytest.mark.parametrize("seed", range(40))
def test_the_queue_answers_each_request_once_whatever_its_writers_do(seed):
    """Writers take, finish, fail and retire in a random order. Only the first is sure to live, and it never fails."""
    draw, kept, answers = random.Random(seed), [], {}
    writers, count = [Writer(str(index)) for index in range(draw.randint(1, 5))], draw.randint(1, 40)
    queue, unsent = ReplyQueue(writers, kept.extend), [Request(key, key, [key], 0) for key in range(count)]
    for _ in range(2000):
        writer, action = draw.choice(writers), draw.random()
        if action < 0.1:
            queue.put(unsent[:7])
            del unsent[:7]
        elif action < 0.5:
            room = draw.randint(0, 6)
            assert len(queue.take(writer, room)) <= room
        elif action < 0.98 and writer.held:
            key, fails = draw.choice(list(writer.held)), writer is not writers[0] and draw.random() < 0.3
            queue.finish(writer, {key: NoReply() if fails else Reply([key])})
        elif action >= 0.98 and writer is not writers[0]:
            queue.retire(writer, RuntimeError(), "")
            writers.remove(writer)
        answers |= queue.collect(0)
    assert answers == {key: Reply([key]) for key in range(count)}
    assert sorted(kept) == list(range(count))
