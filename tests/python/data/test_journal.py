"""Which journalled replies are used again: under another limit, for another model, from the first release."""

import itertools
import random
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from blockdraft.data.rows import Reply
from blockdraft.data.training import training_rows
from blockdraft.data.writing import connection
from blockdraft.data.writing.journal import Entry, Journal
from blockdraft.errors import UserError
from blockdraft.settings import Compute, DataSettings, ReplySettings
from chats import write_lines
from mock_server import MockServer

PROMPTS = [{"input_ids": [1, length]} for length in range(1, 13)]

# Release 323cf19 wrote these for REPEATS with --temperature 1 --max-new-tokens 7, from a server with random answers.
OLD_JOURNALS = Path(__file__).with_name("first_release_journals")
REPEATS = [{"input_ids": [1 + index % 2, 0, 3, 0], "loss_mask": [0, 1, 0, 1]} for index in range(10)]
OLD_REPLIES = [
    (7, [250] * 7),
    (7, [291] * 3),
    (8, [213] * 7),
    (8, [87] * 2),
    (7, [87] * 7),
    (7, [209] * 7),
    (8, [17] * 7),
    (8, [42] * 2),
    (7, [31] * 3),
    (7, [25] * 3),
]


@pytest.fixture
def mock(monkeypatch):
    """A reply is as long as its prompt's last token."""
    monkeypatch.setattr(connection, "FIRST_PAUSE_SECONDS", 0.001)
    with MockServer("vllm", lambda prompt: [5] * prompt[-1], lambda ids: "") as server:
        yield server


def test_another_limit_asks_only_for_the_replies_that_would_go_on(tiny, mock):
    draw, highest = random.Random(0), 0
    for limit in [4, *draw.sample(range(1, 14), 8)]:
        mock.requests = []
        rows = tiny.regenerate(PROMPTS, "--server", mock.url, "--max-new-tokens", limit, out=tiny.folder / "out")
        assert [(sum(row["loss_mask"]), row["cut_off"]) for row in rows] == [
            (min(length, limit), length > limit) for length in range(1, 13)
        ]
        asked = sorted(prompt[-1] for prompt, _ in mock.requests)
        assert asked == (list(range(highest + 1, 13)) if limit > highest else [])
        highest = max(highest, limit)


def old_rows(limit):
    """Where a reply would go on, the mock writes it again."""
    replies = [(first, [5] * 3 if len(second) == 7 < limit else second[:limit]) for first, second in OLD_REPLIES]
    return [[1 + index % 2, first, 3, *second] for index, (first, second) in enumerate(replies)]


@pytest.mark.parametrize(("limit", "asked"), [(7, 0), (2, 0), (50, 5)])
def test_sampled_repeats_keep_the_first_releases_replies(tiny, mock, limit, asked):
    out, flags = tiny.folder / "out", ["--server", mock.url, "--temperature", 1, "--max-new-tokens", limit]
    tiny.prepare(REPEATS, out=out)
    (out / "blockdraft.json").write_text('{"rows_format": 1, "command": "regenerate"}')
    shutil.copy(OLD_JOURNALS / "replies.journal", out)
    for data in (REPEATS[:7], REPEATS):
        rows = tiny.regenerate(data, *flags, out=out)
        assert [row["input_ids"] for row in rows] == old_rows(limit)[: len(data)]
    assert len(mock.requests) == asked

    mock.model = "another"
    tiny.regenerate(REPEATS, *flags, out=out)
    assert len(mock.requests) == asked + 20


@pytest.mark.parametrize(("limit", "asked"), [(7, 0), (50, 5)])
def test_train_finds_the_first_releases_journal_in_the_cache(tiny, mock, limit, asked):
    shutil.copytree(OLD_JOURNALS, tiny.folder / "cache/rows")
    data = DataSettings(data=(str(write_lines(tiny.folder / "data.jsonl", REPEATS)),))
    replies = ReplySettings(keep_replies=False, server=mock.url, temperature=1.0, max_new_tokens=limit)
    [chunk] = training_rows(
        tiny.target, data, replies, Compute(cache_dir=tiny.folder / "cache"), lambda *_: None
    ).chunks
    assert chunk["ids"].tolist() == list(itertools.chain(*old_rows(limit)))
    assert len(mock.requests) == asked


def test_replies_are_kept_by_the_model_that_the_server_names(tiny, mock):
    def asked(model, token):
        mock.model, mock.write, mock.requests = model, lambda prompt: [token], []
        rows = tiny.regenerate(PROMPTS, "--server", mock.url, out=tiny.folder / "out")
        return len(mock.requests), {row["input_ids"][-1] for row in rows}

    assert asked("base", 5) == (12, {5})
    assert asked("tuned", 6) == (12, {6})
    assert asked("base", 7) == (0, {5})


def test_a_server_is_needed_only_for_replies_that_are_missing(tiny, mock):
    rows = tiny.regenerate(PROMPTS[:6], "--server", mock.url)
    flags = ["--server", f"{mock.url}/gone"]
    assert tiny.regenerate(PROMPTS[:5], *flags, out=tiny.out) == rows[:5]
    with pytest.raises(UserError, match="no list of models"):
        tiny.regenerate(PROMPTS, *flags, out=tiny.out)
    assert len(tiny.regenerate(REPEATS, *flags, "--keep-replies")) == len(REPEATS)


@pytest.mark.parametrize(
    ("model", "is_unlike"),
    [
        ("Owner/Tiny", False),
        ("/models/tiny/", False),
        ("/hub/models--Owner--Tiny/snapshots/0123abc", False),
        ("tiny-f16.gguf", False),
        ("Owner/Tiny-FP8", False),
        ("Owner/Tiny-Base", True),
        ("huge", True),
    ],
)
def test_a_name_unlike_the_targets_is_warned_of(tiny, mock, capsys, model, is_unlike):
    mock.model = model
    tiny.regenerate(PROMPTS[:1], "--server", mock.url)
    assert ("Check that they are the same model" in capsys.readouterr().err) == is_unlike


@pytest.mark.parametrize(("limit", "warnings"), [(8, 1), (9, 0)])
def test_a_large_share_of_cut_off_replies_is_warned_of_each_time(tiny, mock, capsys, limit, warnings):
    for _ in range(2):
        tiny.regenerate(PROMPTS, "--server", mock.url, "--max-new-tokens", limit, out=tiny.folder / "out")
        assert capsys.readouterr().err.count(f"{12 - limit} of 12 replies") == warnings


def test_a_long_job_warns_of_cut_off_replies_early_and_once(tiny, mock, capsys, monkeypatch):
    monkeypatch.setattr("blockdraft.data.building.REPLIES_BEFORE_A_WARNING", 5)
    tiny.regenerate(PROMPTS, "--server", mock.url, "--max-new-tokens", 1)
    warnings = " ".join(capsys.readouterr().err.split())
    assert warnings.count("were cut off") == warnings.count("of the first 5 replies") == 1


def test_two_runs_may_append_to_one_journal(tmp_path):
    path, entries = tmp_path / "journal", [Entry(key, Reply([key] * key), 9) for key in range(1, 9)]
    with closing(Journal(path)) as first, closing(Journal(path)) as second:
        for entry, journal in zip(entries, itertools.cycle([first, second])):
            with path.open("a") as killed:
                killed.write('{"format":2,"ke')
            journal.add([entry])
        assert [second.get(entry.key) for entry in entries] == entries
    assert len(path.read_text().splitlines()) == len(entries)
