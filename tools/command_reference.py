"""Writes docs/commands.md from the command line's own declarations. A test fails when the page is out of date."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from blockdraft.cli import build_app
from typer.main import get_command

PAGE = Path(__file__).parents[1] / "docs/commands.md"
INTRODUCTION = """\
# Commands

This page is what `blockdraft COMMAND --help` prints. `make format` writes it again from the code.

Results go to standard output, and progress and warnings to standard error. A mistake in the flags or the files exits
with status 2 and a message that names the remedy. A flag followed by `...` may be given several times.
Every command accepts `--device`, `--precision`, `--kernels`, `--seed`, `--cache-dir` and `--max-new-tokens`, and
ignores those that it has no use for. `blockdraft --version` prints the version.
"""


def cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|").replace("<", "&lt;")


def table(parameters: list[Any]) -> Iterator[str]:
    yield "| Flag | Default | Meaning |"
    yield "|---|---|---|"
    for each in parameters:
        names = " / ".join(each.opts + each.secondary_opts)
        usage = names.upper() if each.param_type_name == "argument" else names + " ..." * each.multiple
        default = (
            "required"
            if each.required
            else ""
            if each.default in (None, "", (), []) or each.default is False
            else f"`{each.default}`"
        )
        yield f"| `{usage}` | {default} | {cell(each.help or '')} |"
    yield ""


def link(title: str) -> str:
    anchor = "".join(letter for letter in title.lower() if letter.isalnum() or letter in " -_").replace(" ", "-")
    return f"[{title}](#{anchor})"


def lines() -> Iterator[str]:
    commands = get_command(build_app()).commands
    yield INTRODUCTION
    yield "| Command | Does |"
    yield "|---|---|"
    for name, command in commands.items():
        yield f"| {link(name)} | {cell(inspect.cleandoc(command.help).splitlines()[0])} |"
    yield ""

    groups: dict[str, list[str]] = {}  # each is printed once, however many commands take it
    for name, command in commands.items():
        panels = defaultdict(list)
        for parameter in command.params:
            if not getattr(parameter, "hidden", False):
                panels[parameter.rich_help_panel].append(parameter)
        own = panels.pop(None, [])
        yield f"## {name}\n\n{inspect.cleandoc(command.help)}\n"
        yield from table(own) if own else ()
        if panels:
            yield "It takes these groups of flags:\n"
            yield from (f"- {link(title)}" for title in panels)
            yield ""
        for title, parameters in panels.items():  # a command that leads with some flags has the rest of their groups
            groups[title] = max(groups.get(title, []), list(table(parameters)), key=len)

    yield "## Groups of flags\n"
    for title, rows in groups.items():
        yield f"### {title}\n"
        yield from rows


def reference() -> str:
    return "\n".join(lines())


if __name__ == "__main__":
    PAGE.write_text(reference())
