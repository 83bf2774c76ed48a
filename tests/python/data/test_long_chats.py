"""Long chats cost what their rows do, and whatever does not fit is counted."""

import random

import pytest
from blockdraft.data.templates.template import ChatTemplate
from blockdraft.data.tokenizer import Tokenizer
from chats import chat, message, turns_of
from mock_server import MockServer

NUMBERED = (
    "{% for m in messages %}<|im_start|>{{ loop.index }} {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ messages | length + 1 }} {% endif %}"
)


def agent_chat(turns, seed=0, questions=0.2):
    """Tool calls with reasoning, and now and then an answer and a new question."""
    draw, messages = random.Random(seed), [message("user", "Begin.")]
    for turn in range(turns):
        said = message("assistant", draw.choice(["Done.", "the end"]), reasoning_content=f"Step {turn}.")
        if draw.random() < questions:
            messages += [said, message("user", draw.choice(["More", "\nin a", "<|im_end|>"]))]
        else:
            call = {"type": "function", "function": {"name": "look", "arguments": {"at": turn}}}
            messages += [said | {"tool_calls": [call]}, message("tool", "Seen.")]
    return messages[:-1]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_6"])
def test_each_turn_of_a_long_chat_has_its_served_context(bench_with, template):
    bench, messages = bench_with(template), agent_chat(40, seed=len(template))
    turns = list(turns_of(bench.prepare([{"messages": messages}])))
    for (context, reply), end in zip(turns, range(1, len(messages), 2), strict=True):
        assert context == bench.served(messages[:end])
        whole = bench.tokenizer.apply_chat_template(messages[: end + 1], tokenize=False)
        assert bench.tokenizer.decode(context + reply) + "\n" == whole


def test_a_template_that_counts_the_turns_gets_no_shortcut(bench, tmp_path):
    (template := tmp_path / "numbered.jinja").write_text(NUMBERED)
    messages = chat(*"ab" * 25)["messages"]
    rows = bench.prepare([{"messages": messages}], "--chat-template", template)
    expected = [bench.served(messages[:end], chat_template=NUMBERED) for end in range(1, 50, 2)]
    assert [context for context, _ in turns_of(rows)] == expected


@pytest.mark.parametrize(("template", "questions"), [("smollm2", 1), ("qwen3", 0)])
def test_the_work_grows_with_the_tokens_made(bench_with, monkeypatch, template, questions):
    bench, work = bench_with(template), []
    render, encode = ChatTemplate._render, Tokenizer.encode

    def counted_render(*arguments, **options):
        work.append(len(text := render(*arguments, **options)))
        return text

    monkeypatch.setattr(ChatTemplate, "_render", counted_render)
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text: work.append(len(text)) or encode(self, text))
    characters = []
    for turns in (50, 500):
        work.clear()
        assert len(bench.prepare([{"messages": agent_chat(turns, 0, questions)}], "--max-length", 10**6)) == 1
        characters.append(sum(work))
    assert characters[1] < 12 * characters[0]


def test_rows_of_mostly_repeated_history_are_warned_of(bench_with, capsys):
    data = [{"messages": agent_chat(60, questions=1)}]
    bench_with("qwen3_6").prepare(data, "--template-option", "preserve_thinking=true")
    assert "warning" not in capsys.readouterr().err
    (bench := bench_with("qwen3_6")).prepare(data)
    warning = f"Only {bench.result['trained_tokens']:,} of the {bench.result['tokens']:,} tokens"
    assert warning in (log := capsys.readouterr().err) and "repeated history" in log


def test_turns_past_the_limit_are_counted_and_later_ones_that_fit_are_kept(bench_with):
    bench, messages = bench_with("qwen3"), agent_chat(3, questions=0)
    messages[1]["reasoning_content"] = "x" * 1000
    messages += chat("And?", "Kept.", "y" * 1000, "Lost.", "And?", "Lost.", "And?")["messages"]
    first, second = bench.replies(bench.prepare([{"messages": messages}], "--max-length", 800))
    assert first.endswith("xxx") and second.endswith("Kept.<|im_end|>")
    assert [bench.result[name] for name in ("kept", "cut", "dropped", "unanswered")] == [2, 1, 4, 1]


def test_a_token_row_is_cut_after_the_last_reply_that_begins_in_time(bench):
    [row] = bench.prepare([{"input_ids": list(range(8)), "loss_mask": [0, 1, 1, 0, 0, 0, 1, 1]}], "--max-length", 5)
    assert (row["input_ids"], row["cut_off"], bench.result["dropped"]) == ([0, 1, 2], False, 1)


def test_losses_in_every_source_are_told_before_any_reply_is_written(bench, tmp_path, capsys):
    (later := tmp_path / "later.txt").write_text("Short\n" * 600 + "x" * 300)
    logs = []
    mock = MockServer("vllm", lambda prompt: logs.append(capsys.readouterr().err) or [5, 6], lambda ids: "")
    try:
        flags = ["--data", later, "--server", mock.url, "--server-requests", 1, "--max-length", 200]
        bench.regenerate([{"turns": ["a", "x" * 300, "b"]}], *flags)
    finally:
        mock.shutdown()
        mock.server_close()
    assert "will be cut at --max-length, and 2 turns dropped" in logs[0]
    assert f"1 record of {later} will be skipped" in logs[0]
