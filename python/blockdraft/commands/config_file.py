"""--config: a YAML file whose keys are flags. Flags on the command line win."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from blockdraft.errors import UserError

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


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [str(key.value).replace("-", "_") for key, _ in node.value]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise yaml.YAMLError(f"{', '.join(repeated)} is given twice")
        return super().construct_mapping(node, deep)


def _as_typed(value: Any, repeats: bool) -> str | list[str]:
    """The value as it would be typed on the command line, so that it goes through the same checks."""
    entries = [str(entry) for entry in (value if isinstance(value, list) else [value])]
    return entries if repeats else ",".join(entries) or "none"


def _take_defaults(context: typer.Context, path: Path | None) -> Path | None:
    if path is None:
        return None
    try:
        values = yaml.load(path.read_bytes(), _Loader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold lines of the form `name: value`.")
    values = {str(name).replace("-", "_"): value for name, value in values.items()}
    repeats = {flag.name: flag.multiple for flag in context.command.params if flag.name != "config"}
    if unknown := [name for name in values if name not in repeats]:
        raise UserError(f"{path} has the unknown key {', '.join(unknown)}. The keys are the flags of `train --help`.")

    def default(name: str) -> str | list[str] | None:  # asked only once the command line has been read
        source = context.get_parameter_source(_RIVALS.get(name, name))
        if source and source.name == "COMMANDLINE":
            return [] if repeats[name] else None
        return _as_typed(values[name], repeats[name])

    context.default_map = {name: partial(default, name) for name, value in values.items() if value is not None}
    return path


ConfigFlag = Annotated[
    Path | None, typer.Option(help="A YAML file of these settings. Flags win.", is_eager=True, callback=_take_defaults)
]
