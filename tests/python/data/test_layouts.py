import json

import pytest
from blockdraft.errors import UserError
from chats import VOCABULARY, chat, message

ASKED, SAID = "Name a colour.", "Blue."


def shared(*turns):
    return {"conversations": [{"from": role, "value": text} for role, text in turns]}


def test_every_layout_gives_the_same_row(bench):
    parts = [{"type": "text", "text": "Name a "}, "colour."]
    layouts = [
        chat(ASKED, SAID),
        {"conversations": chat(ASKED, SAID)["messages"], "id": 7, "label": None},
        {"Messages": [{"Role": " USER", "Content": ASKED}, message("Assistant", SAID, tool_calls=None)], "tools": ""},
        {"messages": json.dumps(chat(ASKED, SAID)["messages"])},
        {"messages": [message("user", parts), message("assistant", [{"type": "text", "value": SAID}])]},
        {"messages": None, "instruction": ASKED, "input": "", "output": SAID},
        {"prompt": ASKED, "completion": SAID},
        {"prompt": [message("user", ASKED)], "completion": [message("assistant", SAID)]},
        {"question": ASKED, "response": SAID},
        shared(("human", ASKED), ("gpt", SAID)),
        shared(("human", ASKED), ("gpt", SAID), ("human", "Never answered")),
        chat(ASKED, SAID)["messages"],
        {"conversation": [{"human": ASKED, "assistant": SAID}]},
        {"conversation": [{"input": ASKED, "output": SAID}]},
        {"input": ASKED, "output": SAID},
        chat(ASKED) | {"response": SAID},
        shared(("human", ASKED)) | {"output": {"from": "gpt", "value": SAID}},
        {"turns": [ASKED], "response": SAID},
        chat({"content_type": "text", "parts": ["Name a ", "colour."]}, SAID),
        {"prompt": json.dumps([message("user", ASKED)], indent=1), "response": json.dumps(message("assistant", SAID))},
    ]
    rows = bench.prepare(layouts)
    assert rows == [rows[0]] * len(layouts)
    assert bench.replies(rows[:1]) == ["Blue.<|im_end|>"]


def test_alpaca_has_an_input_a_system_prompt_and_a_history(bench):
    alpaca = {"system": "Be kind.", "history": [["a", "b"]], "instruction": "Sum", "input": "1 2", "output": 3}
    messages = [message("system", "Be kind."), *chat("a", "b", "Sum\n1 2", "3")["messages"]]
    assert bench.prepare([alpaca]) == bench.prepare([{"messages": messages}])


def test_flags_name_other_columns(bench):
    record = {"ask": ASKED, "text": "Not this", "answer": SAID}
    assert bench.prepare([record], "--column", "ask", "--reply-column", "answer") == bench.prepare([chat(ASKED, SAID)])
    with pytest.raises(UserError, match=r"only 'ask'.*--column"):
        bench.prepare([{"ask": ASKED}])
    with pytest.raises(UserError, match="no column asq"):
        bench.prepare([record], "--column", "asq")
    with pytest.raises(UserError, match="no column anser"):
        bench.prepare([record], "--column", "ask", "--reply-column", "anser")


def test_a_greeting_is_context_and_null_content_is_empty(bench):
    rows = bench.prepare([shared(("gpt", "Welcome!"), ("human", ASKED), ("gpt", None))])
    assert bench.replies(rows) == ["<|im_end|>"]
    assert "Welcome!" in bench.tokenizer.decode(rows[0]["input_ids"])


def test_an_unknown_role_is_reported_until_it_is_mapped(bench):
    call = json.dumps({"name": "look", "arguments": {}})
    odd = shared(("human", ASKED), ("function_call", call), ("observation", "SEEN"), ("my_model", SAID))
    bench.prepare([chat(ASKED, SAID), odd])
    [skip] = bench.skips
    assert skip["place"].endswith("line 2")
    assert "--role my_model=assistant" in skip["reason"]
    rows = bench.prepare([odd], "--role", "My_Model=assistant")
    assert bench.replies(rows) == [f"<tool_call>\n{call}\n</tool_call><|im_end|>", "Blue.<|im_end|>"]
    assert "SEEN" in bench.tokenizer.decode(rows[0]["input_ids"])


def test_token_rows_may_be_flat_nested_or_labelled(bench):
    rows = bench.prepare(
        [
            {"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1], "text": "ignored"},
            {"input_ids": [[5, 6, 7]], "loss_mask": [[False, True, True]]},
            {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]},
        ]
    )
    assert [(row["input_ids"], row["loss_mask"]) for row in rows] == [([5, 6, 7], [0, 1, 1])] * 3
    assert bench.prepare([{"input_ids": [5, 6], "loss_mask": [1, 1]}])[0]["loss_mask"] == [1, 1]


@pytest.mark.parametrize("token", [-1, VOCABULARY, 2**70])
def test_a_token_outside_the_vocabulary_stops_the_command(bench, token):
    with pytest.raises(UserError, match=f"line 1: token id {token} is outside"):
        bench.prepare([{"input_ids": [5, token], "loss_mask": [0, 1]}])


def test_each_bad_row_is_reported_with_its_line_and_reason(bench, capsys):
    bad = {
        "not an object": 5,
        "`messages` is empty": {"messages": []},
        "`conversation` is empty": {"conversation": "[]", "response": "x"},
        "not a list of objects": {"messages": [1]},
        "no `role`": {"messages": [{"content": "x"}]},
        "only 'body'": {"messages": [{"role": "user", "body": "x"}]},
        "no user message": {"messages": [message("assistant", "x")]},
        "only text": {"messages": [message("user", [{"type": "image_url"}]), message("assistant", "x")]},
        "half of a character": chat("\ud83d", "x"),
        "no reply": {"prompt": "x"},
        "limit of 1000 messages": chat(*"x" * 1002),
        "has 2 entries": {"input_ids": [1, 2], "loss_mask": [1]},
        "no trainable token": {"input_ids": [1, 2], "loss_mask": [0, 0]},
        "other than 0 and 1": {"input_ids": [1, 2], "loss_mask": [0, 2]},
        "not a list of integers": {"input_ids": [1.5, 2], "loss_mask": [0, 1]},
    }
    assert len(bench.prepare([*bad.values(), chat(ASKED, SAID)])) == 1
    for line, (reason, skip) in enumerate(zip(bad, bench.skips, strict=True), 1):
        assert reason in skip["reason"]
        assert skip["place"].endswith(f"data.jsonl, line {line}")
    assert "Skipped 15 rows in all" in capsys.readouterr().err


def test_rows_that_are_bad_for_one_reason_are_warned_of_once(bench, capsys):
    bench.prepare([chat(ASKED, SAID), *[{"question": ASKED, "answer": SAID}] * 5])
    assert capsys.readouterr().err.count("--reply-column") == 1
    assert len(bench.skips) == 5


def test_sources_mix_with_counts_for_each(bench, tmp_path):
    other = tmp_path / "other.csv"
    other.write_text("prompt,response\na,b\nc,d\n,\n,x\n")
    bench.prepare([chat(ASKED, SAID)], "--data", other)
    assert [(each["rows"], each["skipped"]) for each in bench.result["sources"]] == [(1, 0), (2, 1)]
    assert bench.result["rows"] == 3
