"""A key that changes what a record means is obeyed, or named in a warning."""

import json

import pytest
from blockdraft.errors import UserError
from chats import Workbench, chat, message, real_template, save_tokenizer, turns_of

IDS, MASK = [11, 12, 13, 14], [0, 0, 1, 1]
CALLS = [{"name": "gauge", "arguments": {"river": river}} for river in ("Exe", "Wye")]


def pairs(rows):
    return [(row["input_ids"], row["loss_mask"]) for row in rows]


def test_every_trainers_mask_gives_the_same_row(bench):
    records = [
        {"input_ids": IDS, "completion_mask": MASK},
        {"input_ids": IDS, "assistant_masks": MASK, "attention_mask": [1] * 4},
        {"input_ids": IDS, "completion_mask": [0, 1, 1, 1], "assistant_masks": [1, 0, 1, 1]},
        {"input_ids": IDS, "labels": [-100, -100, 13, 14], "completion_mask": [1] * 4},
        {"input_ids": IDS, "labels": [-100, 13, 14, -100]},
        {"input_ids": IDS, "labels": IDS, "loss_scale": [0, 0, 0.5, 2]},
        {"input_ids": [0, *IDS, 0], "attention_mask": [0, 1, 1, 1, 1, 0], "response_mask": [1, 1, 0]},
        {"input_ids": [*IDS, 0], "attention_mask": [1, 1, 1, 1, 0], "labels": [-100, -100, 13, 14, 0]},
        {"prompt_ids": IDS[:2], "completion_ids": IDS[2:]},
        {"prompt_ids": IDS[:1], "response_ids": IDS[1:], "response_mask": MASK[1:]},
    ]
    assert pairs(bench.prepare(records)) == [(IDS, MASK)] * len(records)


@pytest.mark.parametrize(
    "bounds",
    [{"seq_lengths": [4, 2]}, {"position_ids": [0, 1, 2, 3, 0, 1]}, {"attention_mask": [1, 1, 1, 1, 2, 2]}],
    ids=str,
)
def test_packed_sequences_are_parted(bench, bounds):
    rows = bench.prepare([{"input_ids": [*IDS, 21, 22], "labels": [-100, -100, 13, 14, -100, 22]} | bounds])
    assert pairs(rows) == [(IDS, MASK), ([21, 22], [0, 1])]
    assert rows[0]["conversation"] != rows[1]["conversation"]


def test_a_mask_of_unknown_meaning_is_not_taken_for_a_prompt(bench):
    with pytest.raises(UserError, match="`action_mask` is unknown; call it `loss_mask`"):
        bench.prepare([{"input_ids": IDS, "action_mask": MASK}])


def test_segments_are_tokenised_without_a_template(bench):
    segments = [{"label": False, "text": "Q: Rain?\n"}, {"label": True, "text": "A: No.<|endoftext|>"}]
    [(context, reply)] = turns_of(bench.prepare([{"segments": segments}]))
    assert [context, reply] == [bench.tokenizer.encode(each["text"]) for each in segments]


def test_a_reply_that_is_marked_as_untrained_is_context(bench, capsys):
    def marked(content="Yes.", **mark):
        messages = chat("Rain?", "Yes.", "Sure?", "No.")["messages"]
        return {"messages": [messages[0], message("assistant", content, **mark), *messages[2:]]}

    marks = [{"loss": False}, {"train": False}, {"training": "False"}, {"weight": 0}, {"loss_weight": 0.0}]
    records = [*(marked(**mark) for mark in marks), marked([{"type": "text", "text": "Yes.", "train": False}])]
    rows = bench.prepare([*records, marked(loss_scale=0)])
    assert list(turns_of(rows)) == [list(turns_of(bench.prepare([marked()])))[1]] * 7
    assert (
        bench.replies(bench.prepare([marked(weight=1), marked(loss=None)])) == ["Yes.<|im_end|>", "No.<|im_end|>"] * 2
    )
    assert "warning" not in capsys.readouterr().err
    with pytest.raises(UserError, match="no reply that is marked as trained"):
        bench.prepare([{"messages": marked(loss=False)["messages"][:2]}])


def test_what_goes_with_a_prompt_is_part_of_it(bench):
    passage = "The ferry left at nine, in fog."
    records = [
        {"question": "When?", "context": passage},
        {"prompt": "When?", "input": passage},
        {"query": "When?", "context": [passage]},
        {"prompt": f"When?\n{passage}", "context": passage},
    ]
    rows = bench.prepare([each | {"response": "Nine."} for each in records])
    assert rows == bench.prepare([chat(f"When?\n{passage}", "Nine.")]) * len(records)


def test_prose_may_begin_as_json_does(bench):
    prompts = ['[{"a": 1}] as YAML, please', '[{"a": 1}]', '{"role": "cook"}']
    rows = bench.prepare([{"prompt": each, "response": each} for each in prompts])
    assert rows == bench.prepare([chat(each, each) for each in prompts])


def test_a_preferred_reply_ends_the_chat_once(bench):
    whole = chat("Rain?", "Yes.", "Sure?", "No.")["messages"]
    records = [
        {"messages": whole[:3], "chosen": whole[3]},
        {"prompt": whole[:3], "chosen": whole[3:]},
        {"prompt": "Rain?", "chosen": whole},
        {"messages": whole, "chosen": "No."},
        {"messages": whole},
        {"turns": ["Rain?", "Sure?"], "chosen": ["Yes.", "No."]},
        {"prompt": "Sure?", "history": json.dumps([["Rain?", "Yes."]]), "chosen": "No."},
    ]
    assert bench.prepare(records, "--reply-column", "chosen") == bench.prepare([{"messages": whole}]) * len(records)


def test_the_entries_of_one_turn_are_joined(bench_with):
    bench = bench_with("qwen3")
    asked, results = message("user", "Levels?"), [message("tool", "3"), message("tool", "4")]
    calls = [message("tool_call", json.dumps(call)) for call in CALLS]
    uses = [{"type": "tool_use", "name": call["name"], "input": call["arguments"]} for call in CALLS]
    blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Looking."}, *uses]
    answers = message("user", [{"type": "tool_result", "content": [{"type": "text", "text": each}]} for each in "34"])
    layouts = [
        [message("assistant", "Looking.", reasoning_content="Hm.", tool_calls=CALLS), *results],
        [message("assistant", "<think>\nHm.\n</think>\n"), message("assistant", "Looking."), *calls, *results],
        [message("assistant", "Look", reasoning="Hm.", loss=True), message("assistant", "ing."), *calls, *results],
        [message("assistant", blocks), answers],
    ]
    rows = bench.prepare([{"messages": [asked, *each, message("assistant", "Low.")]} for each in layouts])
    assert rows == [rows[0]] * len(layouts)
    assert [reply.count("<tool_call>") for reply in bench.replies(rows[:1])] == [2, 0]


def test_a_record_sets_its_own_template_variables(bench_with):
    bench, said = bench_with("qwen3_6"), chat("Rain?", "No.")
    off = [said | {"enable_thinking": False}, said | {"chat_template_kwargs": {"enable_thinking": False}}]
    rows = bench.prepare([*off, said], "--thinking")
    assert rows == bench.prepare([said] * 2, "--no-thinking") + bench.prepare([said], "--thinking")


@pytest.mark.parametrize(
    ("record", "note"),
    [
        (chat("a", "b") | {"response": "Other"}, "`response` is not read"),
        (chat("a", "b", "c") | {"chosen": "Other"}, "`chosen` is not read; --reply-column"),
        (chat("a", "b") | {"context": "Other"}, "`context` is not read"),
        ({"question": "a", "choices": ["x", "y"], "response": "b"}, "`choices` is not read"),
        ({"prompt": "a", "completion": "b", "label": False}, "`label` is false"),
        (chat("a") | {"output": message("assistant", "b", weight=0.5)}, "counts as 1"),
        (chat("a") | {"output": message("assistant", "b", train_detail=[{}])}, "`train_detail` is not read"),
        (chat("a", [{"text": "b", "train": False}, {"text": "c"}]), "trained only in part"),
        ({"messages": [message("user", "a", train=True)], "output": "b"}, "only the assistant's turns"),
        (chat("a", [{"type": "redacted_thinking"}, "b"]), "reasoning is encrypted"),
        (chat("a") | {"output": message("assistant", "b", thinking="Hm.")}, "leaves out a reply's reasoning"),
        (chat("a", "b") | {"documents": [{"text": "A report"}]}, "leaves out the documents"),
    ],
)
def test_what_is_not_obeyed_is_named_once_and_counted(bench, capsys, record, note):
    assert len(bench.prepare([record] * 3)) == 3
    first, total = (line for line in capsys.readouterr().err.splitlines() if note in line)
    assert "line 1: " in first and "In 3 records" in total


def test_columns_that_only_repeat_the_chat_are_no_loss(bench, capsys):
    bench.prepare([chat("Rain?", "No.") | {"prompt": "Rain?", "response": "No.", "text": "U: Rain? A: No.", "id": 3}])
    assert "warning" not in capsys.readouterr().err


def test_what_cannot_be_read_is_skipped_with_its_cause(bench):
    bad = {
        "object with no `text`, only 'city'": chat("Where?", {"city": "Ely"}),
        "it has `images`": chat("<image>What?", "A cat.") | {"images": ["cat.png"]},
        "type 'image'": chat([{"type": "tool_result", "content": [{"type": "image"}]}], "A cat."),
        "limit of 1000 messages": {"instruction": "a", "output": "b", "history": [["c", "d"]] * 1500},
        "`loss` is neither": {"messages": [message("user", "a"), message("assistant", "b", loss=[1])]},
    }
    bench.prepare([*bad.values(), chat("a", "b")])
    assert [reason in skip["reason"] for reason, skip in zip(bad, bench.skips, strict=True)] == [True] * len(bad)


def test_dotted_paths_lead_into_objects_lists_and_json_text(bench):
    tools = [{"name": "gauge"}]
    record = {"Data": json.dumps(chat("Rain?") | {"tools": tools}), "out": {"texts": ["Yes.", "No."]}}
    expected = bench.prepare([chat("Rain?", "No.") | {"tools": tools}])
    for reply in ("out.texts.1", "out.texts[-1]"):
        assert bench.prepare([record], "--column", "data.messages", "--reply-column", reply) == expected
    assert bench.prepare([{"a.b": "Rain?", "output": "No.", "tools": tools}], "--column", "a.b") == expected
    with pytest.raises(UserError, match=r"no column data\.chat"):
        bench.prepare([record], "--column", "data.chat")


def test_a_chat_with_tools_gets_the_template_for_tools(tmp_path, capsys):
    templates = {"default": real_template("smollm2"), "tool_use": real_template("qwen2_5")}
    bench = Workbench(tmp_path / "target", save_tokenizer(tmp_path / "target", templates), tmp_path)
    messages = [message("user", "Level?"), message("assistant", "", tool_calls=CALLS[:1])]
    [reply] = bench.replies(bench.prepare([{"messages": messages, "tools": [{"name": "gauge"}]}]))
    assert reply == f"<tool_call>\n{json.dumps(CALLS[0])}\n</tool_call><|im_end|>"
    assert "warning" not in capsys.readouterr().err


def test_padding_between_a_prompt_and_its_reply_is_removed_and_parts_nothing(tiny):
    record = {"input_ids": [0, 5, 6, 0, 0, 7, 8, 0], "labels": [-100] * 5 + [7, 8, -100]}
    record["attention_mask"] = [0, 1, 1, 0, 0, 1, 1, 0]
    rows = tiny.prepare([record, record | {"position_ids": [0, 0, 1, 0, 0, 2, 3, 0]}])
    assert [(row["input_ids"], row["loss_mask"]) for row in rows] == [([5, 6, 7, 8], [0, 0, 1, 1])] * 2


def test_a_column_in_two_spellings_and_a_false_label_in_csv(bench, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("prompt,response,Prompt,label\nA?,B.,,False\n,D.,C?,True\n")
    assert bench.replies(bench.prepare(tmp_path / "a.csv")) == ["B.<|im_end|>", "D.<|im_end|>"]
    assert "line 2: its `label` is false" in " ".join(capsys.readouterr().err.split())
