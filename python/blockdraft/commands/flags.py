"""Turns a function of settings into a command, with one flag for each of their fields."""

import dataclasses
import inspect
import json
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

import typer

from blockdraft.errors import UserError
from blockdraft.settings import take_group

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
TargetFlag = Annotated[str, typer.Option(help="The frozen model: a Hub id or a folder.")]
DrafterFlag = Annotated[str, typer.Option(help="The drafter: a Hub id or a folder.")]


# So that a script can pass these to every command, those that have no use for one ignore it.
_EVERYWHERE = frozenset({"device", "precision", "kernels", "seed", "cache_dir", "max_new_tokens"})


def print_result(result: Mapping[str, Any], text: str, as_json: bool) -> None:
    print(json.dumps(result) if as_json else text)


def integers(flag: str, text: str) -> list[int]:
    try:
        values = [int(part) for part in text.split(",")] if text else []
        if all(abs(value) < 2**31 for value in values):
            return values
    except ValueError:
        pass
    raise UserError(f"{flag} takes whole numbers below 2^31 with commas between them, as in 1,2,3, not {text!r}.")


def _flags(group: Any) -> Iterator[inspect.Parameter]:
    panel = (group.__doc__ or "").partition("\n")[0].rstrip(".")
    for field in dataclasses.fields(group):
        kind: Any = field.type
        default = inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default
        if typing.get_origin(kind) is tuple:
            kind = list[typing.get_args(kind)[0]]  # type: ignore[misc]
        about = field.metadata
        option = typer.Option(help=about["help"], rich_help_panel=about.get("group", panel), show_default=default != ())
        yield inspect.Parameter(
            field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
        )


def with_flags(function: Callable[..., None]) -> Callable[..., None]:
    """Replaces each parameter that is a dataclass of settings by its fields."""
    parameters = inspect.signature(function).parameters.values()
    groups = {each.name: each.annotation for each in parameters if dataclasses.is_dataclass(each.annotation)}

    def command(**values: Any) -> None:
        built = {name: take_group(group, values) for name, group in groups.items()}
        function(**built, **{name: value for name, value in values.items() if name not in idle})

    flags = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters if each.name not in groups]
    flags += [flag for group in groups.values() for flag in _flags(group)]
    idle = _EVERYWHERE - {flag.name for flag in flags}
    hidden: Any = Annotated[str | None, typer.Option(hidden=True)]
    flags += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hidden) for name in idle]
    command.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    command.__annotations__ = {flag.name: flag.annotation for flag in flags}
    command.__doc__ = function.__doc__
    return command
