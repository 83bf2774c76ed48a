"""Targets that have only a tokenizer, files of chats, and the commands run in this process."""

import contextlib
import importlib.util
import io
import itertools
import json
import signal
from pathlib import Path

import pyarrow as pa
import pytest
from blockdraft.cli import build_app
from blockdraft.training import Interrupted, train

APP = build_app()
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
VOCABULARY = 320


def real_template(name):
    """As the model's authors wrote it. The trl package carries copies."""
    trl = importlib.util.find_spec("trl") or pytest.skip("trl is not installed")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def save_tokenizer(folder, template, special=()):
    """Qwen's tokenizer with a few merges, among them that of two newlines. Its config lacks the end of turn, too."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Tokenizer

    merges = [("Ċ", "Ċ"), ("t", "h"), ("th", "e"), ("Ġ", "a"), ("i", "n")]
    pieces = sorted(ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    tokenizer = Qwen2Tokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=merges)
    tokenizer.add_special_tokens({"bos_token": "<s>", "additional_special_tokens": [*SPECIAL, *special]})
    tokenizer.add_tokens(TAGS)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    if not (folder / "config.json").exists():
        config = {"vocab_size": VOCABULARY, "eos_token_id": tokenizer.eos_token_id}
        (folder / "config.json").write_text(json.dumps(config))
    return tokenizer


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def chat(*texts):
    """The user and the assistant in turn."""
    return {"messages": [message(*each) for each in zip(itertools.cycle(["user", "assistant"]), texts)]}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def blockdraft(*arguments):
    """What the command prints. A mistake of the user's is raised."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        APP(list(map(str, arguments)), standalone_mode=False)
    return printed.getvalue()


def stop_early(job):
    """Interrupts a run after its first step."""

    def on_metrics(line):
        if line["step"] == 1 and "loss" in line:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(Interrupted):
        train(on_metrics=on_metrics, **job)


def read_rows(folder):
    return [row for file in sorted(folder.glob("*.arrow")) for row in pa.ipc.open_stream(file).read_all().to_pylist()]


def read_skips(folder):
    return [json.loads(line) for line in (folder / "skipped.jsonl").read_text().splitlines()]


def turns_of(rows):
    """The context and the tokens of each run of trained tokens."""
    for row in rows:
        start = 0
        for trained, run in itertools.groupby(row["loss_mask"]):
            end = start + len(list(run))
            if trained:
                yield row["input_ids"][:start], row["input_ids"][start:end]
            start = end


class Workbench:
    """Runs `prepare` and `regenerate` for one target, each time into a new folder unless `out` names one."""

    def __init__(self, target, tokenizer, folder):
        self.target, self.tokenizer, self.folder = target, tokenizer, folder
        self._numbers = itertools.count()

    def prepare(self, data, *flags, out=None):
        return self._run("prepare", data, flags, out)

    def regenerate(self, data, *flags, out=None):
        return self._run("regenerate", data, flags, out)

    def replies(self, rows):
        return [self.tokenizer.decode(reply) for _, reply in turns_of(rows)]

    def served(self, messages, **options):
        """The prompt that a server builds."""
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)

    def _run(self, command, data, flags, out):
        if isinstance(data, list):
            data = write_lines(self.folder / "data.jsonl", data)
        self.out = out or self.folder / f"rows-{next(self._numbers)}"
        arguments = ["--target", self.target, "--data", data, "--out", self.out, "--json", *flags]
        self.result = json.loads(blockdraft(command, *arguments))
        self.skips = read_skips(self.out)
        return read_rows(self.out)
