"""Flags about the data's own replies say so when it has none."""

import pytest
from chats import chat
from mock_server import MockServer

QUESTIONS = [{"question": f"What is {index} + 1?", "answer": f"{index + 1}"} for index in range(3)]


@pytest.fixture
def warnings_of(bench, capsys):
    mock = MockServer("vllm", lambda prompt: [5, 6], lambda ids: "", bench.target.name)

    def run(data, *flags):
        bench.regenerate(data, "--server", mock.url, *flags, out=bench.folder / "out")
        return capsys.readouterr().err

    yield run
    mock.shutdown()
    mock.server_close()


@pytest.mark.parametrize("flags", [("--regenerate-share", 0.5), ("--regenerate-share", 1), ("--keep-replies",)])
@pytest.mark.parametrize("data", [QUESTIONS, [{"input_ids": [1, 2]}]])
def test_data_of_only_prompts_is_warned_of_each_time(warnings_of, data, flags):
    for _ in range(2):
        log = warnings_of(data, *flags)
        assert f"{flags[0]} has no effect" in log
        assert "--reply-column" in log


def test_there_is_no_warning_with_a_reply_or_without_the_flag(warnings_of):
    assert "warning" not in warnings_of(QUESTIONS)
    assert "warning" not in warnings_of(QUESTIONS, "--regenerate-share", 0.5, "--reply-column", "answer")
    assert "warning" not in warnings_of([*QUESTIONS, chat("a", "b")], "--regenerate-share", 1)
