"""Templates and tokenizers that do not behave as most do."""

import json
import shutil

import pytest
import tokenizers
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.errors import UserError
from chats import chat, message

REASONED = {"messages": [message("user", "Rain?"), message("assistant", "No.", reasoning_content="Blue sky.")]}


@pytest.fixture
def prepare_with(bench, tmp_path):
    def prepare(template, *records):
        (file := tmp_path / "own.jinja").write_text(template)
        return bench.replies(bench.prepare(list(records), "--chat-template", file))

    return prepare


def opening_reasoning(turn):
    return (
        "{% for m in messages %}<|im_start|>{% if m.role == 'assistant' %}"
        + turn
        + "{% endif %}{{ m.content }}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|><think>{{ '\\n\\n' }}{% endif %}"
    )


@pytest.mark.parametrize(
    "turn",
    ["<think>\n{{ m.reasoning_content }}\n</think>\n\n", "<think></think>\n\n", "</think>\n\n", ""],
    ids=["prints it", "prints an empty block", "prints the closing tag", "prints nothing"],
)
def test_reasoning_that_the_prompt_opens_is_trained_once(prepare_with, turn):
    assert prepare_with(opening_reasoning(turn), REASONED) == ["Blue sky.\n</think>\n\nNo.<|im_end|>"]


def test_reasoning_in_another_form_than_the_prompts_is_refused(prepare_with):
    with pytest.raises(UserError, match="does not print this reply after its own prompt"):
        prepare_with(opening_reasoning("[{{ m.reasoning_content }}]"), REASONED)


def test_text_that_a_template_leaves_out_is_reported(prepare_with, capsys):
    template = (
        "{% for m in messages if m.role in ('user', 'assistant') %}"
        "{{ m.tool_calls[0].function.name if m.tool_calls else m.content | upper | lower }}<|im_end|>{% endfor %}"
    )
    calls = [{"name": "gauge"}, {"name": "radar"}]
    messages = [message("user", "rain?"), message("assistant", "looking", tool_calls=calls), message("tool", "dry")]
    prepare_with(template, {"system": "be brief", "messages": messages, "tools": calls, "response": "no"})
    lost = [line.partition("leaves out ")[2] for line in capsys.readouterr().err.splitlines()]
    assert lost == ["the list of tools", "a system message", "a reply's text", "a tool call", "a tool message"]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ 1 // (messages | length - 1) }}", "ZeroDivisionError"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recurses without end"),
        ("{% for _ in range(10 ** 9) %}{% endfor %}", "Range too big"),
        ("{% include 'other' %}", "no loader"),
    ],
)
def test_a_template_that_fails_gives_its_cause(prepare_with, template, cause):
    with pytest.raises(UserError, match=cause):
        prepare_with(template, chat("a", "b"))


def test_a_class_that_misreads_the_tokenizers_file_gives_way_to_it(smollm2, tmp_path, capsys):
    text = "The ferry left on time."
    assert Tokenizer(smollm2.target).encode(text) == smollm2.tokenizer.encode(text)
    assert "warning" not in capsys.readouterr().err
    target = shutil.copytree(smollm2.target, tmp_path / "target", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((target / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}
    (target / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(target)
    assert tokenizer.encode(text) == tokenizers.Tokenizer.from_file(str(target / "tokenizer.json")).encode(text).ids
    assert tokenizer.decode(tokenizer.prompt(text)).endswith(f"{text}<|im_end|>\n<|im_start|>assistant\n")
    assert "misreads" in capsys.readouterr().err
