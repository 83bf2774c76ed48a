"""The prompts that `eval` and `train` measure."""

import json
import shutil

import blockdraft
import pytest
from blockdraft.data import training
from blockdraft.data.first_release.eval_prompts import first_release_prompts
from blockdraft.data.prompts import held_out_prompts, read_prompts, with_follow_ups
from blockdraft.data.rows import Reply
from blockdraft.data.templates.clock import Clock
from blockdraft.errors import UserError
from blockdraft.settings import DataSettings
from chats import VOCABULARY, chat, message, real_template, save_tokenizer, stop_early, write_lines
from tiny_models import save_tiny_model


def data_of(folder, records, **settings):
    return DataSettings(data=(str(write_lines(folder / "prompts.jsonl", records)),), **settings)


def served(bench, *chats):
    return [bench.served(chat(*texts)["messages"]) for texts in chats]


def test_every_turn_of_any_layout_is_a_prompt(bench, tmp_path):
    records = [
        {"question": "a", "answer": "b"},
        chat(*"abcd"),
        chat(*"abe"),
        {"request": chat(*"abf")},
        {"prompt": ""},
        {"input_ids": [1, 2, 3, 4, 5], "loss_mask": [0, 0, 1, 0, 1]},
        {"input_ids": [4, 5]},
    ]
    expected = [*served(bench, "a", "a", "abc", "a", "abe", "abf"), [1, 2], [1, 2, 3, 4], [4, 5]]
    for settings in ({}, {"reply_column": "answer"}):  # which is for the training data
        prompts = read_prompts(bench.target, data_of(tmp_path, records, **settings))
        assert [prompt.tokens for prompt in prompts] == expected


def test_a_request_may_end_with_a_system_message(bench, tmp_path):
    messages = [message("user", "a"), message("system", "Be brief.")]
    [prompt] = read_prompts(bench.target, data_of(tmp_path, [{"request": {"messages": messages}, "result": "ok"}]))
    assert prompt.tokens == bench.served(messages)


def test_the_limit_takes_whole_chats_of_each_source(bench, tmp_path):
    (tmp_path / "b.txt").write_text("a\nb\n")
    chats, lines = str(write_lines(tmp_path / "a.jsonl", [chat(*"abcdef")] * 2)), str(tmp_path / "b.txt")
    prompts = read_prompts(bench.target, DataSettings(data=(chats, lines)), 2)
    assert [each.source for each in prompts] == [chats] * 3 + [lines] * 2


def test_a_turn_with_no_reply_before_it_follows_the_targets(bench, tmp_path):
    prompts = read_prompts(bench.target, data_of(tmp_path, [{"turns": [*"abc"]}, {"turns": ["d"]}]))
    reply = Reply(bench.tokenizer.encode("x<|im_end|>"))
    prompts = with_follow_ups(prompts, lambda asked: [reply] * len(asked))
    assert [prompt.tokens for prompt in prompts] == served(bench, "a", "d", "axb", "axbxc")


def test_turns_that_are_left_out_are_counted(bench, tmp_path, capsys):
    data = data_of(tmp_path, [chat("a", "b" * 300, "c", "d", "e"), {"turns": [*"fg"]}], max_length=200)
    assert held_out_prompts(bench.target, data, 10, Clock()) == served(bench, "a", "f")
    assert "Leaving out 2 turns" in (log := capsys.readouterr().err) and "evaluates 1 chat" in log


def test_train_spreads_its_prompts_over_the_chats(bench, tmp_path):
    data = data_of(tmp_path, [chat(*"abcdef"), chat(*"ghij")])
    assert held_out_prompts(bench.target, data, 3, Clock()) == served(bench, "a", "g", "abc")


def test_the_first_releases_prompts_are_made_as_it_made_them(bench, tmp_path):
    """These are what that release gives."""
    records = [
        chat(*"abcd"),
        chat(*"abc") | {"response": "d"},
        {"question": "e", "context": "Ignored", "images": ["x.png"]},
        {"instruction": "f", "input": "g", "context": "Ignored"},
        {"request": chat("Unknown")},
        {"conversation": [{"human": "Unknown", "assistant": "x"}]},
        {"prompt": '[{"Refused'},
        {"input_ids": [1, 2, 3], "completion_mask": [0, 0, 1]},
        {"messages": [message("user", "h"), message("assistant", "i", loss=False), *chat(*"jk")["messages"]]},
    ]
    expected = [*served(bench, "a", "abc", "e", ["f\ng"]), [1, 2, 3], *served(bench, "h")]
    assert first_release_prompts(bench.target, data_of(tmp_path, records), 128, Clock()) == expected


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    save_tiny_model("qwen3", folder, vocab_size=VOCABULARY)
    save_tokenizer(folder, real_template("qwen3"))
    return folder


@pytest.fixture
def job(target, tmp_path):
    """Its data is a batch, which is given as two sources."""
    requests = [{"custom_id": name, "body": chat(name)} for name in "abcd"]
    replies = [{"custom_id": name, "response": {"content": "Low.", "stop_reason": "end_turn"}} for name in "abcd"]
    data = [write_lines(tmp_path / "in.jsonl", requests), write_lines(tmp_path / "out.jsonl", replies)]
    files = {"data": data, "eval_data": write_lines(tmp_path / "eval.jsonl", [chat(*"wxyz")]), "out": tmp_path / "run"}
    sizes = {"layers": 1, "block_size": 4, "batch_tokens": 96, "anchors": 4, "accumulate": 1, "steps": 8}
    settings = {"device": "cpu", "optimizer": "adamw", "max_new_tokens": 6, "cache_dir": tmp_path / "cache"}
    return {"target": target} | files | sizes | settings


def test_a_run_resumes_on_its_prompts_whatever_the_readers_would_make(job, monkeypatch):
    stop_early(job)
    with monkeypatch.context() as patch:
        patch.setattr(training, "held_out_prompts", lambda *_: [[1, 2]])
        summary = blockdraft.train(**job)
    assert summary["resumed_from"] > 0
    assert (summary["data"]["rows"], summary["data"]["held_out_prompts"]) == (4, 2)
    drafter = {"target": job["target"], "drafter": summary["drafter"], "device": "cpu", "max_new_tokens": 6}
    turns = write_lines(job["eval_data"], [chat(*"abcd"), {"turns": [*"abc"]}])
    assert blockdraft.evaluate(data=turns, **drafter)["prompts"] == 5
    with pytest.raises(UserError, match="--eval-data has other content"):
        blockdraft.train(**job)


def test_a_run_of_the_first_release_resumes_on_its_first_turns(job, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(training, "held_out_prompts", first_release_prompts)
        stop_early(job | {"scale_features": False})
    shutil.rmtree(job["out"] / "rows")
    record = json.loads((file := job["out"] / "run.json").read_text())
    del record["feature_exponents"]
    file.write_text(json.dumps(record))
    for _ in range(2):
        summary = blockdraft.train(**job)
        assert (summary["resumed_from"] > 0, summary["data"]["held_out_prompts"]) == (True, 1)
        job["eval_data"] = job["eval_data"].rename(job["eval_data"].with_stem("moved"))
