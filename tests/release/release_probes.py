"""Describes the installed blockdraft from outside. record.py stores these descriptions, and the tests repeat them."""

import contextlib
import dataclasses
import inspect
import io
import json
import pkgutil
import shlex
import sys
import typing
from pathlib import Path
from typing import Any
from unittest import mock

import pyarrow as pa
import typer
import yaml
from blockdraft import cli

RECORDED = Path(__file__).parent / "recorded"

# Scripts compare the strings under these keys, so they are described by value.
_ENUMERATED = {"kernels", "role", "precision", "format", "arch"}
_JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


def run_command(line: str) -> Any:
    """Runs `blockdraft LINE --json` in this process, and returns what it prints."""
    arguments = ["blockdraft", *shlex.split(line), "--json"]
    with mock.patch.object(sys, "argv", arguments), contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            cli.main()
        except SystemExit as ending:
            assert not ending.code, f"`blockdraft {line}` exited with {ending.code}. {printed.getvalue()}"
    return json.loads(printed.getvalue())


def read(path: str | Path) -> Any:
    """A JSON, YAML or JSON Lines file."""
    text = Path(path).read_text()
    if Path(path).suffix == ".jsonl":
        return [json.loads(line) for line in text.splitlines()]
    return yaml.safe_load(text) if Path(path).suffix == ".yaml" else json.loads(text)


def recorded_entries(file: str) -> list[tuple[str, str]]:
    """Each release, with each key of its `file`."""
    return [(folder.name, key) for folder in sorted(RECORDED.iterdir()) for key in read(folder / file)]


def read_rows(folder: str | Path) -> list[dict[str, Any]]:
    files = sorted(Path(folder).glob("*.arrow"))
    return [row for file in files for row in pa.ipc.open_stream(file).read_all().to_pylist()]


def step_metrics(run: str | Path, key: str) -> list[float]:
    return [line[key] for line in read(Path(run) / "metrics.jsonl") if "loss" in line]


def describe_keys(value: Any, path: str = "", by_value: bool = False) -> set[str]:
    """Entries such as `.workers[].busy_seconds: number`. A null gives only its path, since it may gain a value."""
    if value is None:
        return {path}
    kind = json.dumps(value) if by_value and isinstance(value, str) else _JSON_TYPES[type(value)]
    entries = {path, f"{path}: {kind}"}
    if isinstance(value, dict):
        for key, item in value.items():
            entries |= describe_keys(item, f"{path}.{key}", by_value or key in _ENUMERATED)
    elif isinstance(value, list):
        for item in value:
            entries |= describe_keys(item, f"{path}[]", by_value)
    return entries


def describe_output(command: str, files: list[str]) -> dict[str, set[str]]:
    """The keys that the command prints, and those of the files that it writes."""
    printed = describe_keys(run_command(command))
    return {"printed": printed} | {file: describe_keys(read(file)) for file in files}


def describe_flags() -> dict[str, dict[str, str]]:
    """For each command, what each flag and argument takes, as in `int, repeats`."""
    group: Any = typer.main.get_command(cli.build_app())
    context = group.context_class(group)
    return {name: _flags_of(group.get_command(context, name)) for name in group.list_commands(context)}


def _flags_of(command: Any) -> dict[str, str]:
    flags = {}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        annotation = each.type_descriptor.annotation
        kind = (typing.get_args(annotation)[0] if each.multiple else annotation).__name__
        traits = [kind, *["repeats"] * each.multiple, *["required"] * each.required]
        names = [f"argument {arguments.index(each) + 1}"] if each in arguments else each.opts + each.secondary_opts
        flags |= dict.fromkeys(names, ", ".join(traits))
    return dict(sorted(flags.items()))


def describe_object(name: str) -> dict[str, list[str]]:
    """The parameters of a function, method or constructor, and the bases, fields and members of a class."""
    found = pkgutil.resolve_name(name)
    description = {}
    if not isinstance(found, type) or inspect.isfunction(found.__init__):
        description["parameters"] = _parameters_of(found)
    if isinstance(found, type):
        description["bases"] = [base.__name__ for base in found.__mro__[1:-1] if base.__module__ == "builtins"]
        description["members"] = [each for each in dir(found) if not each.startswith("_")]
    if dataclasses.is_dataclass(found):
        description["fields"] = [field.name for field in dataclasses.fields(found)]
    return {key: entries for key, entries in description.items() if entries}


def _parameters_of(function: Any) -> list[str]:
    """As in a signature, with `=` after one that has a default and `*` before the first keyword-only one."""
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        stars = "**" if each.kind is each.VAR_KEYWORD else ""
        words.append(stars + each.name + ("" if each.default is each.empty else "="))
    return words
