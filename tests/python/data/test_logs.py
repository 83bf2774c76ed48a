"""Serving logs. Responses are checked against the types of OpenAI's own client."""

import json
import random

import pytest
from blockdraft.data.layouts import merging
from blockdraft.errors import UserError
from chats import chat, message, turns_of, write_lines
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

SCHEMA = {"type": "object", "properties": {"river": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "gauge", "parameters": SCHEMA}}
ARGUMENTS = '{"river": "Exe"}'
CALL = {"id": "c1", "type": "function", "function": {"name": "gauge", "arguments": ARGUMENTS}}
TASK = [
    message("system", "Be brief."),
    message("user", "Level?"),
    message("assistant", "Looking.", tool_calls=[CALL]),
    message("tool", "3", tool_call_id="c1"),
    message("assistant", "Low."),
]


def chat_completion(*replies, finish="stop"):
    choices = [{"index": index, "message": each, "finish_reason": finish} for index, each in enumerate(replies)]
    return ChatCompletion(id="r", model="m", created=0, object="chat.completion", choices=choices).model_dump()


def exchange(messages, **request):
    """The request for the last of the messages, and its response."""
    return {"request": {"model": "m", "messages": messages[:-1]} | request, "response": chat_completion(messages[-1])}


def response_of(name, *output):
    fields = {"created_at": 0, "model": "m", "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    return Response(id=name, object="response", output=list(output), **fields).model_dump()


def output_text(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": content}


def batch_input(name, question):
    return {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": {"model": "m"} | chat(question)}


def batch_output(name, answer):
    response = {"status_code": 200, "request_id": "q", "body": chat_completion(message("assistant", answer))}
    return {"id": "b", "custom_id": name, "response": response, "error": None}


def test_every_form_of_a_logged_exchange_gives_the_same_row(bench):
    messages = chat("Level?", "Low.")["messages"]
    request, response = exchange(messages).values()
    records = [
        {"request": request, "response": response},
        {"request_body": json.dumps(request), "response_body": json.dumps(response)},
        {
            "request": {"url": "/v1/chat/completions", "body": request},
            "response": {"status_code": 200, "body": response},
        },
        {"input": request, "output": "Low."},
        request | {"response": response},
        request | {"choices": response["choices"]},
        [request, response],
        {"question": "Level?", "response": response},
        {"prompt": "Level?", "model": "m", "max_tokens": 9, "response": "Low."},
        {"request": {"model": "m", "input": "Level?"}, "response": response_of("r", output_text("Low."))},
    ]
    expected = bench.prepare([{"messages": messages}])
    assert bench.prepare(records) == expected * len(records)
    assert bench.prepare(records[:1], "--column", "request.messages") == expected
    flags = ["--column", "sent", "--reply-column", "got.choices.0.message.content"]
    assert bench.prepare([{"sent": request, "got": response}], *flags) == expected


def test_an_agents_task_is_one_row_in_every_api(bench):
    call = {"type": "function_call", "call_id": "c1", "name": "gauge", "arguments": ARGUMENTS}
    result = {"type": "function_call_output", "call_id": "c1", "output": "3"}
    shared = {"model": "m", "instructions": "Be brief.", "tools": [{"type": "function"} | TOOL["function"]]}
    first, last = response_of("r1", output_text("Looking."), call), response_of("r2", output_text("Low."))
    opening = {"request": shared | {"input": "Level?"}, "response": first}

    def anthropic(messages, content, stop):
        system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
        request = {"system": system, "messages": messages, "tools": [{"name": "gauge", "input_schema": SCHEMA}]}
        return {"request": request, "response": message("assistant", content, type="message", stop_reason=stop)}

    use = {"type": "tool_use", "id": "c1", "name": "gauge", "input": {"river": "Exe"}}
    blocks = [{"type": "text", "text": "Looking."}, use]
    used = [TASK[1], message("assistant", blocks), message("user", [{"type": "tool_result", "content": "3"}])]
    logs = [
        [exchange(TASK[:3], tools=[TOOL]), exchange(TASK, tools=[TOOL])],
        [opening, {"request": shared | {"input": [TASK[1], *first["output"], result]}, "response": last}],
        [opening, {"request": shared | {"input": [result], "previous_response_id": "r1"}, "response": last}],
        [anthropic(used[:1], blocks, "tool_use"), anthropic(used, "Low.", "end_turn")],
    ]
    expected = bench.prepare([{"messages": TASK, "tools": [TOOL]}])
    for log in logs:
        assert bench.prepare(log) == expected
        assert (bench.result["rows"], bench.result["merged"]) == (1, 1)


def test_examples_in_a_request_are_not_trained(bench):
    rows = bench.prepare([exchange(chat("1+1?", "2", "2+2?", "4")["messages"])])
    assert bench.replies(rows) == ["4<|im_end|>"]


def test_a_request_without_a_response_finds_its_reply_in_the_next(bench):
    messages = chat("a", "b", "c", "d", "e")["messages"]
    rows = bench.prepare([{"model": "m", "stream": True, "messages": messages[:end]} for end in (1, 3, 5)])
    assert rows == bench.prepare([{"messages": messages}])


def test_reasoning_that_the_client_did_not_send_back_is_still_trained(bench_with):
    bench, messages = bench_with("qwen3"), chat("a", "b", "c", "d")["messages"]
    reasoned = [messages[0], messages[1] | {"reasoning_content": "Hm."}]
    rows = bench.prepare([exchange(reasoned), exchange(messages)])
    assert rows == bench.prepare([{"messages": reasoned + messages[2:]}])


@pytest.mark.parametrize(("seed", "held"), [(0, 1000), (1, 1000), (2, 3)])
def test_each_reply_is_trained_once_after_its_own_request(bench, monkeypatch, seed, held):
    """Chats interleave, branch and are logged out of order."""
    monkeypatch.setattr(merging, "HELD_ITEMS", held)
    draw, chats = random.Random(seed), [[]]
    for number in range(40):
        asked = message("user", draw.choice("ab"))
        chats.append([*draw.choice([[], *chats[-4:]]), asked, message("assistant", f"Reply {number}")])
    chats = sorted(chats[1:], key=lambda each: chats.index(each) + draw.gauss(0, 1))
    rows = bench.prepare([exchange(each) for each in chats])
    expected = [(bench.served(each[:-1]), bench.tokenizer.encode(each[-1]["content"] + "<|im_end|>")) for each in chats]
    assert sorted(turns_of(rows)) == sorted(expected)
    assert len(rows) + bench.result["merged"] == len(chats) > len(rows)


def test_each_choice_is_a_reply_and_one_that_was_cut_off_does_not_end(bench_with):
    bench, request = bench_with("qwen3_6"), chat("Level?")
    replies = [message("assistant", "Lo", reasoning_content="Hm."), message("assistant", None, reasoning_content="H")]
    rows = bench.prepare([{"request": request, "response": chat_completion(*replies, finish="length")}])
    assert bench.replies(rows) == ["Hm.\n</think>\n\nLo", "H"]
    assert [row["cut_off"] for row in rows] == [True, True]


@pytest.mark.parametrize("key", ["stop_reason", "matched_stop"])
@pytest.mark.parametrize(("matched", "cut_off"), [("\n", True), (151645, False), (None, False)])
def test_a_reply_that_ended_at_a_clients_stop_string_does_not_end(bench, key, matched, cut_off):
    end, reply = {"index": 0, "finish_reason": "stop", key: matched}, message("assistant", "Low.")
    whole = {"choices": [end | {"message": reply}]}
    chunks = [{"choices": [{"index": 0, "delta": reply, key: None}]}, {"choices": [end | {"delta": {}}]}]
    for response in (whole, chunks):
        assert [row["cut_off"] for row in bench.prepare([{"request": chat("Level?"), "response": response}])] == [
            cut_off
        ]


def test_a_reply_goes_on_from_the_words_that_the_request_began_it_with(bench):
    record = {"request": chat("Level?", "It is"), "response": {"content": " low.", "stop_reason": "end_turn"}}
    assert bench.prepare([record]) == bench.prepare([chat("Level?", "It is low.")])


def test_completions_are_not_put_into_the_chat_template(bench):
    def completed(prompt, *texts, **request):
        choices = [{"index": index, "text": each, "finish_reason": "stop"} for index, each in enumerate(texts)]
        response = Completion(id="r", model="m", created=0, object="text_completion", choices=choices)
        return {"request": {"model": "m", "prompt": prompt} | request, "response": response.model_dump()}

    prompt, reply = map(bench.tokenizer.encode, ("The level is", " low."))
    records = [completed(prompt, " low."), completed("The level is", "The level is low.", echo=True)]
    rows = bench.prepare([*records, completed(["The level is", "It is"], " low.", " high.")])
    assert list(turns_of(rows))[:3] == [(prompt, reply)] * 3
    assert bench.tokenizer.decode(rows[3]["input_ids"]) == "It is high."
    with pytest.raises(UserError, match="token id -1 is outside"):
        bench.prepare([completed([-1], " low.")])


def test_a_response_that_cannot_be_trained_says_why(bench):
    chunk = {"object": "chat.completion.chunk", "choices": [{"delta": {"content": "Lo"}}]}
    bad = [
        ("one chunk of a stream", {"request": chat("a"), "response": chunk}),
        ("stream that is damaged", {"request": chat("a"), "response": f'data: {{"cho\n\ndata: {json.dumps(chunk)}'}),
        ("of an unknown API", {"request": chat("a"), "response": 'data: {"candidates": []}'}),
        ("not valid JSON", {"request": chat("a"), "response": json.dumps(chat_completion(TASK[-1]))[:-150]}),
        ("not valid JSON", {"request": chat("a"), "response": str(f"data: {json.dumps(chunk)}".encode())}),
        ("--reply-column response.message", {"request": chat("a"), "response": {"message": TASK[-1], "done": True}}),
        ("no reply", {"request": chat("c"), "response": "Bad Gateway", "status": "502"}),
        ("no reply", {"request": chat("d"), "response": {"object": "error", "message": "Too long"}}),
        ("no reply", {"request": chat("b"), "response": {"error": {"message": "Overloaded"}}}),
        ("`previous_response_id` names none", {"request": {"input": "a", "previous_response_id": "r0"}}),
        ("give the batch's input file", batch_output("x", "Low.")),
    ]
    bench.prepare([chat("a", "b"), *(record for _, record in bad)])
    assert [reason in skip["reason"] for (reason, _), skip in zip(bad, bench.skips, strict=True)] == [True] * len(bad)


def test_a_response_may_be_in_any_column_and_a_reply_may_look_like_one(bench):
    quiz = '{"question": "Level?", "choices": [{"text": "Low"}, {"te'
    records = [{"request": chat("a"), "got": chat_completion(TASK[-1])}, {"request": chat("b"), "response": quiz}]
    assert bench.replies(bench.prepare(records)) == ["Low.<|im_end|>", f"{quiz}<|im_end|>"]


@pytest.fixture
def batch(tmp_path):
    (folder := tmp_path / "batch").mkdir()
    failure = {"custom_id": "0", "response": None, "error": {"code": "expired"}}
    write_lines(folder / "requests.jsonl", [batch_input(str(index), f"Q{index}") for index in range(4)])
    write_lines(folder / "output.jsonl", [failure, *(batch_output(name, f"A{name}") for name in "203")])
    return folder


def test_a_batchs_outputs_are_joined_to_its_inputs(bench, batch, capsys):
    expected = bench.prepare([chat(f"Q{name}", f"A{name}") for name in "023"])
    assert bench.prepare(batch / "output.jsonl", "--data", batch / "requests.jsonl") == expected
    assert bench.prepare(batch) == expected
    assert (bench.result["merged"], bench.result["skipped"]) == (4, 1)
    assert "No row comes from" not in capsys.readouterr().err
    assert bench.prepare(batch, "--max-rows", 1) == expected[:1]


def test_anthropics_batches_are_joined_too(bench):
    said = message("assistant", [{"type": "text", "text": "Low."}], type="message", stop_reason="end_turn")
    output = {"custom_id": "a", "result": {"type": "succeeded", "message": said}}
    assert bench.prepare([output, {"custom_id": "a", "params": chat("Level?")}]) == bench.prepare(
        [chat("Level?", "Low.")]
    )


def test_batches_with_the_same_ids_must_be_kept_apart(bench, batch, tmp_path):
    (other := tmp_path / "other").mkdir()
    write_lines(other / "in.jsonl", [batch_input("2", "Other")])
    with pytest.raises(UserError, match="'2' occurs twice"):
        bench.prepare(batch / "output.jsonl", "--data", batch / "requests.jsonl", "--data", other)
    write_lines(other / "out.jsonl", [batch_output("2", "Own")])
    assert bench.prepare(batch, "--data", other)[-1:] == bench.prepare([chat("Other", "Own")])
