"""Turns a function of settings into a command, with one flag for each of their fields."""

import dataclasses
import inspect
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NoReturn

import typer

from blockdraft.console import printable, say, show_cursor
from blockdraft.errors import UserError
from blockdraft.hub import with_adapter
from blockdraft.settings.schema import Group, Integers, Names, require_representable, settings_of, take_group

CutFlag = Annotated[
    str | None,
    typer.Option(help="Cut the target over devices, as cuda:0+cuda:1. Default: only if no single GPU holds it."),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
TargetFlag = Annotated[str, typer.Option(help="The frozen model, or a PEFT adapter of one: a Hub id or a folder.")]
_AdapterFlag = Annotated[str | None, typer.Option(help="A PEFT LoRA adapter to merge into --target as it loads.")]
DrafterFlag = Annotated[str, typer.Option(help="The drafter: a Hub id, a folder, a run or a checkpoint.")]


# A command that has no use for one of these accepts and ignores it, so that a script can pass them to every command.
_EVERYWHERE = frozenset({"device", "precision", "kernels", "seed", "cache_dir", "max_new_tokens"})


def exit_at_once(message: str) -> NoReturn:
    """An ordinary exit would wait for the worker that is stuck."""
    show_cursor()
    say(f"error: {message}")
    os._exit(1)


def print_result(result: Mapping[str, Any], text: str, as_json: bool) -> None:
    print(json.dumps(result) if as_json else printable(text))


def given_flags(context: typer.Context) -> frozenset[str]:
    """The names of those that the command line or --config gives."""
    sources = {name: context.get_parameter_source(name) for name, value in context.params.items() if value is not None}
    return frozenset(name for name, source in sources.items() if source and source.name != "DEFAULT")


def integers(flag: str, text: str) -> list[int]:
    try:
        values = [int(part) for part in text.split(",")] if text else []
        if all(abs(value) < 2**31 for value in values):
            return values
    except ValueError:
        pass
    raise UserError(f"{flag} takes whole numbers below 2^31 with commas between them, as in 1,2,3, not {text!r}.")


def _flag_type(declared: Any) -> Any:
    if declared in (Integers | None, Names | None):
        return str | None
    return list[str] if declared == tuple[str, ...] else declared


def _flags(group: type[Group], leading: Sequence[str]) -> Iterator[inspect.Parameter]:
    for field, about in settings_of(group):
        default = inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default
        kind, text = _flag_type(field.type), about.description
        if about.for_new_runs:
            default, kind, text = None, kind | None, f"{text} Default: {about.for_new_runs}."
        option = typer.Option(
            help=text,
            rich_help_panel=None if field.name in leading else about.heading,
            show_default=default != (),
            hidden=about.hidden,
        )
        annotation = Annotated[kind, option]  # type: ignore[valid-type]
        yield inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def with_flags(function: Callable[..., None], leading: Sequence[str] = ()) -> Callable[..., None]:
    """Replaces each parameter that is a group of settings by its fields. --help lists those of `leading` first.

    --adapter goes with every --target, and the function gets the two as one name.
    """
    parameters = inspect.signature(function).parameters.values()
    groups: dict[str, Any] = {
        each.name: each.annotation for each in parameters if dataclasses.is_dataclass(each.annotation)
    }

    def command(**values: Any) -> None:
        for name, value in values.items():
            require_representable(name, value)
        if "adapter" in values:
            values["target"] = with_adapter(values["target"], values.pop("adapter"))
        built = {name: take_group(group, values) for name, group in groups.items()}
        function(**built, **{name: value for name, value in values.items() if name not in idle})

    flags = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters if each.name not in groups]
    if any(each.annotation == TargetFlag for each in parameters):
        flags.append(
            inspect.Parameter("adapter", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_AdapterFlag)
        )
    flags += [flag for group in groups.values() for flag in _flags(group, leading)]
    flags.sort(key=lambda flag: leading.index(flag.name) if flag.name in leading else len(leading))
    idle = _EVERYWHERE - {flag.name for flag in flags}
    hidden: Any = Annotated[str | None, typer.Option(hidden=True)]
    flags += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hidden) for name in idle]
    command.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    command.__annotations__ = {flag.name: flag.annotation for flag in flags}
    command.__doc__ = function.__doc__
    return command
