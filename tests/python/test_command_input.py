"""What any command makes of its flags and --config, and what it lets through to the terminal."""

import os
import sys
from dataclasses import asdict

import pytest
import typer
import yaml
from blockdraft import cli, decoding
from blockdraft.commands.config_file import MAX_BYTES, ConfigFlag
from blockdraft.commands.flags import with_flags
from blockdraft.console import printable
from blockdraft.errors import UserError
from blockdraft.settings import Compute, DataSettings, ReplySettings, TrainSettings, flag_of
from tiny_models import save_tiny_model

CLEAR = "\x1b[2J"


@pytest.fixture
def settings_from(tmp_path):
    def run(
        data: DataSettings, replies: ReplySettings, own: TrainSettings, compute: Compute, config: ConfigFlag = None
    ):
        taken.update(asdict(data) | asdict(replies) | asdict(own) | asdict(compute))

    def read(text):
        (tmp_path / "config.yaml").write_text(text)
        app(["--config", str(tmp_path / "config.yaml")], standalone_mode=False)
        return dict(taken)

    app, taken = typer.Typer(), {}
    app.command()(with_flags(run))
    return read


@pytest.fixture
def main(monkeypatch, capsys):
    """The status, and all that was printed."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["blockdraft", *map(str, words)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        *(
            ("server_model", each, each)
            for each in ("3.10", "010", "1e3", "no", "1:30", "2024-13-45", "2024-01-02", "=")
        ),
        ("column", "'null'", "null"),
        ("column", "~", None),
        ("seed", "010", 10),
        ("seed", "0x1F", 31),
        ("seed", "0b1_01", 5),
        ("stall_timeout", "15:00", 900),
        ("taps", "[0x1, 0xA]", "1,10"),
        ("server_model", "0x1F", "0x1F"),
        ("max_rows", "1_000", 1000),
        ("lr", "1e-4", 1e-4),
        ("thinking", "off", False),
        ("data", "[&a 1.50, on, *a]", ("1.50", "on", "1.50")),
        ("taps", "[01, 010]", "01,010"),
        ("full_layers", "[]", "none"),
    ],
)
def test_a_yaml_value_is_read_as_its_settings_type(settings_from, name, text, value):
    assert settings_from(f"{name}: {text}")[name] == value


def test_what_pyyaml_writes_is_read_back(settings_from):
    values = settings_from("") | {"column": "1.10", "data": ("yes", "é: #"), "lr": 1e-7, "thinking": True}
    assert settings_from(yaml.safe_dump(values)) == values


def nested_aliases(opening, closing):
    levels = (f"  - &a{n + 1} {opening}{', '.join([f'*a{n}'] * 10)}{closing}" for n in range(40))
    return "\n".join(["taps:", "  - &a0 {x: 1}", *levels])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (nested_aliases("[", "]"), "taps takes one value or a plain list"),
        (nested_aliases("{<<: [", "]}"), "taps takes one value or a plain list"),
        ("taps: &a [*a]", "taps takes one value or a plain list"),
        ("column: {a: b}", "line 1: column takes one value"),
        (f"data: [&a {'x' * 10_000}{', *a' * 200}]", "more than 1,048,576 bytes"),
        ("#" * (MAX_BYTES + 1), "more than 1,048,576 bytes"),
        ("taps: " + "[" * 600, "not valid YAML"),
        ("[a]: b", "name: value"),
        ('column: "\\0"', "--column must be UTF-8 text"),
    ],
    ids=lambda each: each[:20],
)
def test_a_config_that_would_grow_or_nest_is_refused_briefly(settings_from, text, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        settings_from(text)
    assert len(str(refusal.value)) < 400


def test_every_whole_number_has_a_limit():
    group, tried = typer.main.get_command(cli.build_app()), set()
    for name, command in group.commands.items():
        required = [word for each in command.params if each.required for word in (each.opts[0], "absent")]
        for flag in command.params:
            if flag.type_descriptor.annotation in (int, list[int]) and flag.name not in tried and name != "bench":
                tried.add(flag.name)
                with pytest.raises(UserError, match=f"{flag_of(flag.name)} must be"):
                    group.main([name, *required, flag.opts[0], str(10**20)], standalone_mode=False)
    assert tried > {"max_rows", "show", "tree_budget", "top_k", "steps"}


@pytest.mark.parametrize("name", ["server_requests", "server_retries", "server_timeout", "max_new_tokens"])
def test_a_server_is_not_asked_for_the_impossible(name):
    with pytest.raises(UserError, match=f"{flag_of(name)} must be from"):
        ReplySettings(**{name: 10**12})


@pytest.mark.parametrize("flag", ["--out", "--data", "--target", "--cache-dir", "--column"])
@pytest.mark.parametrize("command", ["prepare", "train"])
def test_a_name_that_is_not_utf8_is_refused(main, tmp_path, command, flag):
    status, printed = main(command, "--target", tmp_path, "--out", tmp_path, flag, os.fsdecode(b"caf\xe9"))
    assert status == 2 and f"{flag} must be UTF-8 text" in printed


def test_escape_codes_in_data_and_names_are_shown_as_text(main, tmp_path, capsys):
    save_tiny_model("llama", tmp_path / "target")
    capsys.readouterr()
    (data := tmp_path / f"{CLEAR}.jsonl").write_text(
        '{"input_ids": [5, 6], "loss_mask": [0, 1]}\n{"messages": [{"role": "\\u001b]0;x\\u0007\\u009b"}]}'
    )
    for name, expected in ((data, 0), (f"{data}.absent", 2)):
        status, printed = main("prepare", "--target", tmp_path / "target", "--data", name, "--out", tmp_path / "rows")
        assert status == expected and r"\x1b[2J.jsonl" in printed
        assert printed.replace("\n", "").isprintable()


def test_escape_codes_that_a_model_writes_are_shown_as_text(main, monkeypatch):
    def generate(*arguments, on_text, **keywords):
        on_text(f"a{CLEAR}\rb")
        return decoding.Generation([1], "", False, [], 0)

    monkeypatch.setattr(decoding, "generate", generate)
    assert main("generate", "--target", "any", "--prompt", "Hi") == (0, "a\\x1b[2J\\rb\n")


def test_ordinary_text_is_printed_as_it_is():
    text = "é\t👩\u200d💻\u00a0می\u200cروم\r\n"
    assert printable(text) == text
