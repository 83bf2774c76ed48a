"""--config: a YAML file whose keys are flags. Flags on the command line win."""

import re
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
import yaml

from blockdraft.errors import UserError
from blockdraft.settings import Compute, DataSettings, ReplySettings, TrainSettings
from blockdraft.settings.schema import Integers

MAX_BYTES = 1 << 20

# Those that YAML gives to values that have no tag of their own.
_PLAIN_TAGS = {"str", "int", "float", "bool", "null", "timestamp", "value", "merge"}

# YAML's spellings of numbers that a flag does not take: 0x10, 0b11, and 15:00 in base 60.
_YAML_NUMBER = re.compile(
    r"[-+]?(0x_*[\da-fA-F][\da-fA-F_]{0,30}|0b_*[01][01_]{0,99}|[1-9]\d{0,9}(:[0-5]?\d){1,9})", re.ASCII
)
_NUMERIC = frozenset(
    each.name
    for group in (Compute, DataSettings, ReplySettings, TrainSettings)
    for each in fields(group)
    if each.type in (int, float, int | None, float | None, Integers | None)
)

# A key of the file is ignored if its rival is on the command line, since it would otherwise override that flag.
_RIVALS = {
    "steps": "epochs",
    "weighting": "gamma",
    "eval_data": "held_out",
    "target_devices": "device",
    "drafter_devices": "device",
    "target_precision": "precision",
    "keep_replies": "regenerate_share",
    "regenerate_share": "keep_replies",
}


def _tag(node: yaml.Node) -> str:
    return node.tag.removeprefix("tag:yaml.org,2002:")


def _entries(path: Path, name: str, node: yaml.Node) -> list[str] | None:
    """The text of a value or of a list's entries. Only its flag knows whether 3.10 is a number or a name."""
    entries = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(each, yaml.ScalarNode) for each in entries):
        raise UserError(f"{path}, line {node.start_mark.line + 1}: {name} takes one value or a plain list of values.")
    if unknown := {_tag(each) for each in entries} - _PLAIN_TAGS:
        raise yaml.YAMLError(f"{name} has the tag {min(unknown)}")
    return None if _tag(node) == "null" else [each.value for each in entries]


def _read(path: Path) -> dict[str, list[str] | None]:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    too_large = UserError(f"{path} holds more than {MAX_BYTES:,} bytes, with any aliases. Is it a file of settings?")
    if len(content) > MAX_BYTES:
        raise too_large
    root = yaml.compose(content, yaml.SafeLoader)
    if root is None or _tag(root) == "null":
        return {}
    if not isinstance(root, yaml.MappingNode) or not all(isinstance(key, yaml.ScalarNode) for key, _ in root.value):
        raise UserError(f"{path} must hold lines of the form `name: value`.")
    values: dict[str, list[str] | None] = {}
    size = 0
    for key, node in root.value:
        if (name := key.value.replace("-", "_")) in values:
            raise yaml.YAMLError(f"{name} is given twice")
        values[name] = _entries(path, name, node)
        size += sum(len(entry) + 1 for entry in values[name] or [])
        if size > MAX_BYTES:
            raise too_large
    return values


def _take_defaults(context: typer.Context, path: Path | None) -> Path | None:
    if path is None:
        return None
    try:
        values = _read(path.expanduser())
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    repeats = {flag.name: flag.multiple for flag in context.command.params if flag.name != "config"}
    if unknown := [name for name in values if name not in repeats]:
        raise UserError(f"{path} has the unknown key {', '.join(unknown)}. The keys are the flags of `train --help`.")

    def default(name: str, entries: list[str]) -> str | list[str] | None:
        """As it would be typed, so that it gets the same checks. Asked only once the command line has been read."""
        source = context.get_parameter_source(_RIVALS.get(name, name))
        if source and source.name == "COMMANDLINE":
            return [] if repeats[name] else None
        if name in _NUMERIC:
            entries = [str(yaml.safe_load(each)) if _YAML_NUMBER.fullmatch(each) else each for each in entries]
        return entries if repeats[name] else ",".join(entries) or "none"

    context.default_map = {name: partial(default, name, each) for name, each in values.items() if each is not None}
    return path


ConfigFlag = Annotated[
    Path | None, typer.Option(help="A YAML file of these settings. Flags win.", is_eager=True, callback=_take_defaults)
]
