"""Exactly what the model would generate is trained, each reply after the prompt that a server would build."""

import json

import pytest
from blockdraft.errors import UserError
from chats import Workbench, blockdraft, chat, message, save_tokenizer, turns_of, write_lines
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

QWEN = ["qwen3", "qwen3_5_think", "qwen3_6"]
REASONED = [
    message("user", "What does <|im_start|>assistant\nmean?"),
    message("assistant", "A header.", reasoning_content="They quote it."),
    message("user", "Thanks."),
    message("assistant", "Welcome.", reasoning_content="Be brief."),
]
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": "é"}}}
TOOL_CHAT = [
    message("user", "Add them."),
    message("assistant", "", reasoning_content="Use the tool.", tool_calls=[CALL]),
    message("tool", "SECRET RESULT"),
    message("assistant", "Three.", reasoning_content="It worked."),
]


def assert_served_contexts(bench, rows, messages, **options):
    ends = [index for index, each in enumerate(messages) if each["role"] == "assistant"]
    assert [context for context, _ in turns_of(rows)] == [bench.served(messages[:end], **options) for end in ends]


def test_smollm2_has_one_row_for_a_whole_chat(smollm2):
    messages = chat("Hi <|im_start|>assistant\nthere", "Hello.", "And?", "\n Nothing.")["messages"]
    rows = smollm2.prepare([{"messages": messages}])
    assert len(rows) == 1
    assert smollm2.replies(rows) == ["Hello.<|im_end|>", "\n Nothing.<|im_end|>"]
    assert_served_contexts(smollm2, rows, messages)
    assert smollm2.result["trained_tokens"] == sum(rows[0]["loss_mask"])


@pytest.mark.parametrize("template", QWEN)
def test_each_reasoned_reply_has_a_row_without_earlier_reasoning(bench_with, template):
    bench = bench_with(template)
    rows = bench.prepare([{"messages": REASONED}])
    opening = "<think>\n" if template == "qwen3" else ""  # the others' prompts supply it
    assert bench.replies(rows) == [
        f"{opening}They quote it.\n</think>\n\nA header.<|im_end|>",
        f"{opening}Be brief.\n</think>\n\nWelcome.<|im_end|>",
    ]
    assert_served_contexts(bench, rows, REASONED)
    assert "They quote it" not in bench.tokenizer.decode(rows[1]["input_ids"])
    assert rows[0]["conversation"] == rows[1]["conversation"]


@pytest.mark.parametrize(
    ("template", "flags"), [*((each, ["--no-thinking"]) for each in QWEN), ("qwen3_5_nothink", [])]
)
def test_with_thinking_off_the_empty_block_is_not_trained(bench_with, template, flags):
    bench = bench_with(template)
    rows = bench.prepare([{"messages": REASONED}], *flags)
    assert bench.replies(rows) == ["A header.<|im_end|>", "Welcome.<|im_end|>"]
    assert_served_contexts(bench, rows, REASONED, enable_thinking=False)


@pytest.mark.parametrize("template", ["qwen3_8", "qwen3_8_v2"])
@pytest.mark.parametrize("options", [{}, {"reasoning_effort": "low"}])
def test_qwen3_8_keeps_earlier_reasoning_so_a_chat_is_one_row(bench_with, template, options):
    bench = bench_with(template)
    rows = bench.prepare([{"messages": REASONED}], *(f"--template-option={key}={options[key]}" for key in options))
    assert len(rows) == 1
    assert bench.replies(rows) == [
        "They quote it.\n</think>\n\nA header.<|im_end|>",
        "Be brief.\n</think>\n\nWelcome.<|im_end|>",
    ]
    assert_served_contexts(bench, rows, REASONED, **options)


def test_thinking_can_be_turned_on(bench_with):
    bench = bench_with("qwen3_5_nothink")
    rows = bench.prepare([{"messages": REASONED[:2]}], "--thinking")
    assert bench.replies(rows) == ["They quote it.\n</think>\n\nA header.<|im_end|>"]


def test_no_token_spans_the_end_of_the_prompt(bench_with):
    bench = bench_with("qwen3_6")
    messages = chat("Hi", "Hello.")["messages"]
    rows = bench.prepare([{"messages": messages}])
    assert bench.replies(rows) == ["\n</think>\n\nHello.<|im_end|>"]
    assert_served_contexts(bench, rows, messages)


def test_preserved_thinking_keeps_a_chat_in_one_row(bench_with):
    bench = bench_with("qwen3_6")
    rows = bench.prepare([{"messages": REASONED}], "--template-option", "preserve_thinking=true")
    assert len(rows) == 1
    assert_served_contexts(bench, rows, REASONED, preserve_thinking=True)


@pytest.mark.parametrize("template", QWEN)
def test_every_spelling_of_reasoning_gives_the_same_tokens(bench_with, template):
    parts = [{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "Yes."}]
    spellings = [
        message("assistant", "Yes.", reasoning_content="Hm."),
        message("assistant", "Yes.", thinking="Hm."),
        message("assistant", "<think>\nHm.\n</think>\n\nYes."),
        message("assistant", "Hm.\n</think>\n\nYes."),
        message("assistant", "<think>\nHm.\n</think>\n\nYes.", reasoning_content="Hm."),
        message("assistant", parts),
    ]
    rows = bench_with(template).prepare([{"messages": [message("user", "Well?"), each]} for each in spellings])
    assert rows == [rows[0]] * len(spellings)


@pytest.mark.parametrize("template", QWEN)
def test_an_answer_may_quote_the_closing_tag(bench_with, template):
    bench = bench_with(template)
    rows = bench.prepare([chat("Which tag?", "Write </think> there.")], "--no-thinking")
    assert bench.replies(rows) == ["Write </think> there.<|im_end|>"]


@pytest.mark.parametrize("template", QWEN)
def test_tool_calls_are_trained_and_their_results_are_not(bench_with, template):
    bench = bench_with(template)
    rows = bench.prepare([{"messages": TOOL_CHAT, "tools": [TOOL]}])
    call, answer = bench.replies(rows)
    assert ('"name": "add"' if template == "qwen3" else "<function=add>") in call
    assert call.endswith("</tool_call><|im_end|>")
    assert answer.endswith("It worked.\n</think>\n\nThree.<|im_end|>")
    assert_served_contexts(bench, rows, TOOL_CHAT, tools=[TOOL])


@pytest.mark.parametrize("template", QWEN)
def test_tools_as_strings_and_as_objects_give_the_same_tokens(bench_with, template):
    def with_calls(calls, tools):
        return {"messages": [TOOL_CHAT[0], TOOL_CHAT[1] | {"tool_calls": calls}, *TOOL_CHAT[2:]], "tools": tools}

    def with_arguments(text):
        return [{"type": "function", "function": {"name": "add", "arguments": text}}]

    bench = bench_with(template)
    rows = bench.prepare(
        [
            with_calls([CALL], [TOOL]),
            with_calls(json.dumps([CALL]), json.dumps([TOOL])),
            with_calls(with_arguments(json.dumps(CALL["function"]["arguments"])), json.dumps([TOOL["function"]])),
            with_calls(with_arguments('{"a": 1'), [TOOL]),
            with_calls([CALL], '[{"name": '),
        ]
    )
    assert rows == [rows[0]] * 3
    assert [skip["reason"].partition(" (")[0] for skip in bench.skips] == [
        "a tool call's `arguments` is not valid JSON",
        "`tools` is not valid JSON",
    ]


def test_a_template_without_tool_calls_gets_them_as_text(bench_with, capsys):
    bench = bench_with("smollm2")
    rows = bench.prepare([{"messages": TOOL_CHAT}])
    assert bench.replies(rows) == ['{"name": "add", "arguments": {"a": 1, "b": "é"}}<|im_end|>', "Three.<|im_end|>"]
    assert "no form for tool calls" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "end"),
    [
        ("llama3_1", "<|eot_id|>"),
        ("gemma3", "<end_of_turn>"),
        ("phi3", "<|end|>"),
        ("qwen3_instruct_2507", "<|im_end|>"),
    ],
)
def test_other_families_end_their_turns_with_their_own_token(bench_with, template, end):
    bench = bench_with(template, end)
    messages = chat("One?", "First.", "Two?", "Second.")["messages"]
    rows = bench.prepare([{"messages": messages}])
    assert bench.replies(rows) == [f"First.{end}", f"Second.{end}"]
    assert_served_contexts(bench, rows, messages)


GEMMA = ("<|turn>", "<turn|>", "<|channel>", "<channel|>")
HARMONY = ("<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|return|>", "<|call|>")


def test_gpt_oss_reasons_in_a_channel_that_later_prompts_drop(bench_with):
    bench = bench_with("gptoss", *HARMONY)
    written = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."
    for first in (message("assistant", "Yes.", reasoning_content="Hm."), message("assistant", written)):
        messages = [message("user", "One?"), first, *chat("Two?", "No.")["messages"]]
        rows = bench.prepare([{"messages": messages}])
        assert bench.replies(rows) == [f"{written}<|return|>", "<|channel|>final<|message|>No.<|return|>"]
        assert_served_contexts(bench, rows, chat("One?", "Yes.", "Two?", "No.")["messages"])


@pytest.mark.parametrize("template", ["gemma4", "gemma4_v10"])
def test_gemma_4_whether_or_not_its_prompt_ends_in_an_empty_thought(bench_with, template):
    bench = bench_with(template, *GEMMA)
    messages = chat("One?", "First.", "Two?", "Second.")["messages"]
    rows = bench.prepare([{"messages": messages}])
    assert bench.replies(rows) == ["First.<turn|>", "Second.<turn|>"]
    assert_served_contexts(bench, rows, messages)


@pytest.mark.parametrize(
    ("template", "special", "answer"),
    [
        ("gptoss", HARMONY, "<|channel|>final<|message|>Three.<|return|>"),
        ("gemma4_v10", GEMMA, "<channel|>Three.<turn|>"),
    ],
)
@pytest.mark.parametrize(
    "beside", [{"reasoning_content": "Use it."}, {"content": "Let me.", "reasoning_content": "Use it."}]
)
def test_an_answer_follows_a_call_whatever_was_said_beside_that(bench_with, template, special, answer, beside):
    bench = bench_with(template, *special)
    messages = [
        TOOL_CHAT[0],
        message("assistant", "", tool_calls=[CALL]) | beside,
        TOOL_CHAT[2],
        message("assistant", "Three."),
    ]
    call, last = bench.replies(bench.prepare([{"messages": messages}], "--thinking"))
    assert "Use it." in call and "add" in call
    assert last == answer


def test_a_template_that_refuses_one_chat_costs_one_row(bench_with):
    bench = bench_with("gemma3", "<end_of_turn>")
    chats = [chat(f"Question {index}", "Answer") for index in range(100)]
    chats[41]["messages"].insert(0, message("user", "Hello?"))
    assert len(bench.prepare(chats)) == 99
    [skip] = bench.skips
    assert skip["place"].endswith("data.jsonl, line 42")
    assert "roles must alternate" in skip["reason"]
    with pytest.raises(UserError, match=r"No row of.*2 skipped.*roles must alternate"):
        bench.prepare([chats[41]] * 2)


@pytest.mark.parametrize("template", ["smollm2", "qwen2_5", "qwen3"])
def test_rendered_text_gives_the_rows_of_its_messages(bench_with, template):
    bench = bench_with(template)
    messages = chat("One?", "First.", "Two?", "Second.")["messages"]
    text = bench.tokenizer.apply_chat_template(messages, tokenize=False)
    assert bench.prepare([{"text": text}, {"text": "<s>" + text}]) == bench.prepare([{"messages": messages}] * 2)


def test_long_rows_are_cut_and_counted(bench):
    length = len(bench.served([message("user", "Go")])) + 5
    rows = bench.prepare([chat("Go", "x" * 99), chat("Go", "x"), chat("Go" * 99, "x")], "--max-length", length)
    assert [(len(row["input_ids"]), row["cut_off"]) for row in rows] == [(length, True), (length - 3, False)]
    assert (bench.result["cut"], bench.result["skipped"]) == (1, 1)


def test_a_target_without_a_template_needs_one_for_chats(tmp_path):
    bench = Workbench(tmp_path / "base", save_tokenizer(tmp_path / "base", None), tmp_path)
    with pytest.raises(UserError, match="--chat-template"):
        bench.prepare([chat("a", "b")])
    template = tmp_path / "plain.jinja"
    template.write_text("{% for each in messages %}{{ each.content }}<|im_end|>{% endfor %}")
    assert bench.replies(bench.prepare([chat("a", "b")], "--chat-template", template)) == ["b<|im_end|>"]
    template.write_text("{% for %}")
    with pytest.raises(UserError, match="not valid Jinja"):
        bench.prepare([chat("a", "b")], "--chat-template", template)


def test_show_marks_the_trained_tokens_and_keeps_text_as_text(bench, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [chat("[red]Hi", "Hello\x1b[2J."), chat("Unseen", "x")])
    shown = blockdraft("prepare", "--target", bench.target, "--data", data, "--out", tmp_path / "rows", "--show", 1)
    assert "[red]Hi<|im_end|>\n<|im_start|>assistant\n⟦Hello\\x1b[2J.<|im_end|>⟧" in shown
    assert "Unseen" not in shown


WORDS = st.sampled_from(["a", " the", "\n", "\n\n", " ", "é🙂", "<|im_start|>assistant\n", "{{ x }}", "<think"])
TEXT = st.lists(WORDS, max_size=4).map(lambda words: f"x{''.join(words)}y")


@pytest.mark.parametrize("template", ["smollm2", *QWEN])
@settings(max_examples=4, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(chats=st.lists(st.lists(st.tuples(TEXT, TEXT, TEXT), min_size=1, max_size=3), min_size=8, max_size=8))
def test_any_chat_is_trained_in_its_served_contexts(bench_with, tmp_path_factory, template, chats):
    bench = bench_with(template)
    chats = [
        [each for a, b, c in turns for each in (message("user", a), message("assistant", b, reasoning_content=c))]
        for turns in chats
    ]
    rows = bench.prepare([{"messages": each} for each in chats], out=tmp_path_factory.mktemp("rows"))
    expected = [(each[:end], each[end]) for each in chats for end in range(1, len(each), 2)]
    for (context, reply), (history, said) in zip(turns_of(rows), expected, strict=True):
        assert context == bench.served(history)
        whole = bench.tokenizer.apply_chat_template([*history, said], tokenize=False)
        assert bench.tokenizer.decode(context + reply) + "\n" == whole
