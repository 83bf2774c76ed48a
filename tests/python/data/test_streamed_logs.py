"""A response that was logged as a stream gives the rows of the whole one. OpenAI's client says what that is."""

import itertools
import json
import random

import pytest
from chats import chat, message
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk
from test_logs import ARGUMENTS, TOOL, output_text, response_of

REQUEST = {"model": "m", "stream": True, "tools": [TOOL]} | chat("Level?")
WORDS = 'Low,\n\ndata: {"so"} \u2028é far.'


def pieces(draw, text):
    cuts = [0, *sorted(draw.choices(range(len(text)), k=3)), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(cuts)]


def chunk(*choices):
    return {"id": "r", "model": "m", "created": 0, "object": "chat.completion.chunk", "choices": list(choices)}


def events(chunks, end="\n"):
    lines = (f"event: {each['type']}{end}" if "type" in each else "" for each in chunks)
    data = (f"data: {json.dumps(each, ensure_ascii=False)}{end}{end}" for each in chunks)
    return f": ping{end}{end}" + "".join(map(str.__add__, lines, data)) + f"data: [DONE]{end}"


def spellings(chunks):
    return [
        chunks,
        json.dumps(chunks),
        list(map(json.dumps, chunks)),
        "\n".join(map(json.dumps, chunks)),
        events(chunks),
        events(chunks, "\r\n"),
        list(filter(None, events(chunks).split("\n"))),
        [f"data: {json.dumps(each)}\n\n" for each in chunks],
        {"status_code": 200, "body": events(chunks)},
        {"chunks": chunks},
    ]


def assert_same_rows(bench, chunks, whole, request=REQUEST):
    expected = bench.prepare([{"request": request, "response": whole}])
    logged = [{"request": request, "response": each} for each in spellings(chunks)]
    assert bench.prepare(logged) == expected * len(logged)
    return expected


@pytest.mark.parametrize("seed", range(5))
def test_chat_completions_with_interleaved_choices_and_calls(bench, seed):
    draw, streams = random.Random(seed), []
    for index in range(2):
        deltas = [{"role": "assistant"}, *({"content": each} for each in pieces(draw, WORDS))]
        for call in range(draw.randrange(3)):
            opening = {"index": call, "id": f"c{call}", "type": "function", "function": {"name": "gauge"}}
            rest = ({"index": call, "function": {"arguments": each}} for each in pieces(draw, ARGUMENTS))
            deltas += [{"tool_calls": [each]} for each in (opening, *rest)]
        end = {"index": index, "delta": {}, "finish_reason": draw.choice(["stop", "length"])}
        streams.append([*({"index": index, "delta": each} for each in deltas), end])
    chunks = [*(chunk(each) for pair in itertools.zip_longest(*streams) for each in pair if each), chunk()]
    state = ChatCompletionStreamState()
    for each in chunks:
        state.handle_chunk(ChatCompletionChunk(**each))
    assert len(assert_same_rows(bench, chunks, state.current_completion_snapshot.model_dump())) == 2


def test_completions(bench):
    def completion(text, finish=None):
        return {"object": "text_completion", "choices": [{"index": 0, "text": text, "finish_reason": finish}]}

    chunks = [completion(" lo"), completion("w."), completion("", "stop")]
    assert_same_rows(bench, chunks, completion(" low.", "stop"), {"model": "m", "prompt": "It is"})


def test_anthropic(bench_with):
    def block(index, start, kind, name, text):
        deltas = ({"type": kind, name: each} for each in pieces(draw, text))
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": each} for each in deltas)
        yield {"type": "content_block_stop", "index": index}

    draw, call = random.Random(0), {"type": "tool_use", "id": "c1", "name": "gauge", "input": {}}
    chunks = [
        {"type": "message_start", "message": {"role": "assistant", "content": [], "stop_reason": None}},
        {"type": "ping"},
        *block(0, {"type": "thinking", "thinking": ""}, "thinking_delta", "thinking", "Hm."),
        *block(1, {"type": "text", "text": ""}, "text_delta", "text", WORDS),
        *block(2, call, "input_json_delta", "partial_json", ARGUMENTS),
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}},
        {"type": "message_stop"},
    ]
    content = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": WORDS}, call | {"input": ARGUMENTS}]
    bench = bench_with("qwen3")
    [reply] = bench.replies(assert_same_rows(bench, chunks, {"content": content, "stop_reason": "tool_use"}))
    assert all(part in reply for part in ("Hm.", "far.", "Exe"))


def test_responses(bench):
    whole = response_of("r", output_text("Low."))
    chunks = [
        {"type": "response.created", "response": response_of("r")},
        {"type": "response.output_text.delta", "delta": "Low."},
        {"type": "response.completed", "response": whole},
    ]
    assert_same_rows(bench, chunks, whole, {"model": "m", "input": "Level?"})


def test_a_stream_that_breaks_off_has_no_end_of_turn_and_one_that_fails_is_a_prompt(bench):
    chunks = [chunk({"delta": {"content": each}}) for each in ("Lo", "w", "er")]
    broken = [chunks[:2], events(chunks)[: -len('er"}}]}\n\ndata: [DONE]\n')], [*chunks, {"error": {"code": 500}}]]
    rows = bench.prepare([{"request": chat("Level?"), "response": each} for each in broken])
    assert (bench.replies(rows), [row["cut_off"] for row in rows]) == (["Low"] * 2, [True] * 2)
    assert "no reply" in bench.skips[0]["reason"]


def test_two_responses_in_one_record_are_not_joined_into_one_reply(bench):
    tries = [chunk({"delta": {"content": each}, "finish_reason": "stop"}) | {"id": each} for each in ("Low.", "High.")]
    rows = bench.prepare([{"request": chat("Level?"), "response": each} for each in (tries, tries[1:])])
    assert bench.replies(rows) == ["High.<|im_end|>"]
    assert "several responses" in bench.skips[0]["reason"]


def test_streamed_requests_of_an_agent_are_merged(bench):
    def exchange(messages, reply):
        chunks = [chunk({"delta": {"content": reply}, "finish_reason": "stop"})]
        return {"model": "m", "messages": messages, "response": events(chunks)}

    first = [message("user", "A?")]
    rows = bench.prepare([exchange(first, "B."), exchange([*first, message("assistant", "B."), *first], "C.")])
    assert (len(rows), bench.replies(rows)) == (1, ["B.<|im_end|>", "C.<|im_end|>"])
