"""Whatever a file holds, the outcome is rows, skipped rows or a message."""

import contextlib

import pytest
from blockdraft.data.files.containers import records
from blockdraft.data.layouts.columns import Layouts
from blockdraft.data.layouts.merging import merged
from blockdraft.data.rows import BadRecord, Reply
from blockdraft.data.settings import DataSettings
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.data.turns import dialogue
from blockdraft.errors import UserError
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

seeded = settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))

NAMES = """role from content value type text name function arguments parameters tool_calls thinking messages prompt
    turns output history system tools input_ids loss_mask labels primary_id conversation request response body
    choices message model stream input context loss weight human assistant parts segments label
    chat_template_kwargs documents
    attention_mask position_ids seq_lengths completion_mask prompt_ids response_ids stop_reason object id error"""
ROLES = ["user", "assistant", "tool", "function_call"]
WORDS = [
    *ROLES,
    "",
    " ",
    "text",
    "reasoning",
    "tool_call",
    "{}",
    '[{"',
    "</think>",
    "tool_use",
    "tool_result",
    "response",
]
KEYS = st.sampled_from(NAMES.split())
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, 1.5, float("nan"), *WORDS]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
FIELDS = st.dictionaries(KEYS, VALUES, max_size=3)
MESSAGES = st.builds(lambda role, rest: {"role": role, "content": "x"} | rest, st.sampled_from(ROLES), FIELDS)
CHATS = st.builds(
    lambda said, rest: {"messages": [{"role": "user"}, *said]} | rest, st.lists(MESSAGES, max_size=3), FIELDS
)


REQUESTS = st.builds(lambda request, rest: {"model": "m"} | request | rest, CHATS | FIELDS, FIELDS)
CHOICES = st.builds(lambda said, rest: {"choices": [{"message": said} | rest]}, MESSAGES | FIELDS, FIELDS)
LOGS = st.fixed_dictionaries({"request": REQUESTS, "response": CHOICES | FIELDS | VALUES})
TOKENS = st.builds(lambda rest: {"input_ids": [1, 2]} | rest, FIELDS)


def test_any_records_give_sound_rows_or_a_reason(target_with):
    tokenizer = Tokenizer(target_with("qwen3_6")[0])

    def check_rows(item, writes):
        try:
            turns = dialogue(item, "here", tokenizer, 400, writes)
            prompt = next(turns)
            while prompt:
                prompt = turns.send(Reply([7, 8]))
            pytest.fail("an empty prompt")
        except (BadRecord, UserError) as reason:
            assert str(reason)
        except StopIteration as end:
            assert all(len(row.ids) == len(row.mask) <= 400 and 1 in row.mask for row in end.value.rows)

    @seeded
    @given(CHATS | LOGS | TOKENS | FIELDS | VALUES, st.sampled_from(["none", "missing", "all"]))
    def check(record, writes):
        items = Layouts(DataSettings(), tokenizer).parse(record)
        assert items
        for _, item in merged(("here", each) for each in items):
            if not isinstance(item, BadRecord):
                check_rows(item, writes)

    check()


PIECES = [*(bytes([each]) for each in b'[]{}",:\n\r\t \\0a\0\xff'), b'{"prompt": "x"}', b"\xef\xbb\xbf", b"9" * 5000]


@pytest.mark.parametrize("suffix", [".json", ".csv", ".txt", ".jsonl.gz", ".arrow", ".parquet"])
@settings(seeded, max_examples=60)
@given(content=st.lists(st.sampled_from(PIECES), max_size=12).map(b"".join))
def test_any_bytes_give_records_or_a_message(tmp_path, suffix, content):
    path = tmp_path / f"data{suffix}"
    path.write_bytes(content)
    with contextlib.suppress(UserError):
        assert len(list(records(path))) <= len(content)
