"""The command line."""

import importlib
import importlib.util
import io
import sys

import typer

from blockdraft.commands.flags import with_flags
from blockdraft.console import say
from blockdraft.errors import UserError

COMMANDS = ("train", "plan", "prepare", "regenerate", "eval", "generate", "trace", "check", "export", "report", "bench")


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="Train, evaluate and export DFlash speculative-decoding drafters.")(lambda: None)
    for name in COMMANDS:
        if importlib.util.find_spec(f"blockdraft.commands.{name}"):
            app.command(name)(with_flags(importlib.import_module(f"blockdraft.commands.{name}").run))
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack characters of the data
    try:
        build_app()(prog_name="blockdraft")
    except (UserError, OSError) as error:
        say(f"error: {error}")
        sys.exit(2)
