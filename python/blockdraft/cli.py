"""The command line.

--help must be quick, so a command's module imports torch, the engine and other large packages only inside its `run`.
"""

import importlib
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Annotated, Any

import typer

from blockdraft.commands.flags import with_flags
from blockdraft.console import say, tolerate_closed_output
from blockdraft.errors import UserError

COMMANDS = (
    "train",
    "plan",
    "prepare",
    "regenerate",
    "eval",
    "generate",
    "trace",
    "check",
    "export",
    "report",
    "bench",
    "doctor",
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print(f"blockdraft {metadata.version('blockdraft')}")
        raise typer.Exit


def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", is_eager=True, callback=_print_version)
    ] = False,
) -> None:
    """Train, evaluate and export DFlash speculative-decoding drafters."""


def build_app(commands: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_before_any_command)
    for name in commands:
        module = importlib.import_module(f"blockdraft.commands.{name}")
        register = app.command(name, cls=getattr(module, "Command", None))
        register(with_flags(module.run, getattr(module, "LEADING_FLAGS", ())))
    return app


def _print_help(name: str) -> None:
    """Without parsing the command line, for which typer imports pydantic: a third of the time that --help takes."""
    group: Any = typer.main.get_command(build_app([name]))
    command = group.commands[name]
    print(command.get_help(typer.Context(command, typer.Context(group, info_name="blockdraft"), name)))


@contextmanager
def _ending_on_ctrl_c() -> Iterator[None]:
    """typer catches a KeyboardInterrupt only while the command runs, and torch can turn one into another error."""
    pressed = False

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal pressed
        pressed = True
        raise KeyboardInterrupt

    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    try:
        if is_default:
            signal.signal(signal.SIGINT, interrupt)
        yield
    except (Exception, KeyboardInterrupt):
        if pressed:
            sys.exit(128 + signal.SIGINT)
        raise
    finally:
        if is_default:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def main() -> None:
    asked = set(sys.argv[1:2]) & set(COMMANDS)  # building the other commands' flags takes time
    try:
        with _ending_on_ctrl_c():
            tolerate_closed_output()
            if asked and sys.argv[2:] == ["--help"]:
                _print_help(sys.argv[1])
            else:
                build_app(asked or COMMANDS)(prog_name="blockdraft")
    except (UserError, OSError) as error:
        say(f"error: {error}")
        sys.exit(2)
