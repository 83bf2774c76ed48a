"""The command line."""

import importlib
import io
import sys
from collections.abc import Iterable

import typer

from blockdraft.commands.flags import with_flags
from blockdraft.console import say
from blockdraft.errors import UserError

COMMANDS = ("train", "plan", "prepare", "regenerate", "eval", "generate", "trace", "check", "export", "report", "bench")


def build_app(commands: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="Train, evaluate and export DFlash speculative-decoding drafters.")(lambda: None)
    for name in commands:
        app.command(name)(with_flags(importlib.import_module(f"blockdraft.commands.{name}").run))
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack characters of the data
    asked = set(sys.argv[1:2]) & set(COMMANDS)  # some commands are quicker for not importing the others
    try:
        build_app(asked or COMMANDS)(prog_name="blockdraft")
    except (UserError, OSError) as error:
        say(f"error: {error}")
        sys.exit(2)
