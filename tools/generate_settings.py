"""Writes the members of the engine's TrainSettings, and their table, from python/blockdraft/settings/.

It needs no built engine. With --check it writes nothing, and fails if a file is out of date.
"""

import json
import math
import sys
from collections.abc import Iterator
from dataclasses import Field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
if __name__ == "__main__":
    sys.path.insert(0, str(ROOT / "python"))  # the installed package may be older, or missing

from blockdraft.settings import Compute, TrainSettings  # noqa: E402
from blockdraft.settings.schema import About, Choices, Integers, Names, Range, settings_of  # noqa: E402

HEADER = ROOT / "src/train/config/settings.h"
TABLE = ROOT / "src/train/config/settings_table.h"
BEGIN, END = "  // clang-format off\n", "  // clang-format on\n"  # what stands between them is generated

CPP_TYPES = {bool: "bool", int: "int64_t", float: "double", str: "std::string", Path: "std::string"}
CPP_TYPES |= {kind | None: f"std::optional<{name}>" for kind, name in CPP_TYPES.items()}
CPP_TYPES |= {Integers | None: "List<int64_t>", Names | None: "List<std::string>"}


def literal(value: Any) -> str:
    if isinstance(value, tuple):
        return f"{{{', '.join(map(literal, value))}}}"
    return json.dumps(value)


def member(setting: Field[Any]) -> str:
    default = "" if setting.default is None else f" = {literal(setting.default)}"
    return f"  {CPP_TYPES[setting.type]} {setting.name}{default};\n"


def members() -> Iterator[str]:
    settings = [*settings_of(Compute), *settings_of(TrainSettings)]
    heading = None
    for setting, about in settings:
        if about.heading != heading:
            heading = about.heading
            yield f"\n  // {heading}\n"
        yield member(setting)
    yield "\n  // For a setting that is empty, in a run without `init`.\n"
    for setting, about in settings:
        if about.fallback is not None:
            yield f"  static constexpr int64_t kDefault{setting.name.title().replace('_', '')} = {about.fallback};\n"


def limits(declared: Range | Choices) -> dict[str, Any]:
    if isinstance(declared, Choices):
        return {"choices": declared.names, "unlisted": declared.unlisted}
    if declared.excludes_least:
        raise ValueError("The engine checks only ranges that include their ends.")
    return {"least": float(declared.least), "most": declared.most < math.inf and float(declared.most)}


def entry(name: str, about: About, *, described: bool) -> str:
    """What is empty, false or 0 is left to the defaults of SettingInfo."""
    facts = {"name": name, "fixed": about.fixed, **limits(about.limits)}
    text = ", ".join(f".{key} = {literal(value)}" for key, value in facts.items() if value)
    if described:
        text += f", .group = {literal(about.heading)},\n         .help = {literal(about.description)}"
    return f"  visit({{{text}}}, settings.{name});\n"


def entries() -> Iterator[str]:
    for group in (Compute, TrainSettings):
        for setting, about in settings_of(group):
            yield entry(setting.name, about, described=group is TrainSettings)


def filled(path: Path, lines: Iterator[str]) -> str:
    before, rest = path.read_text().split(BEGIN)
    return before + BEGIN + "".join(lines).lstrip("\n") + END + rest.split(END)[1]


def stale_files() -> dict[Path, str]:
    """Each with the text that it should have."""
    wanted = {HEADER: filled(HEADER, members()), TABLE: filled(TABLE, entries())}
    return {path: text for path, text in wanted.items() if path.read_text() != text}


if __name__ == "__main__":
    for path, text in stale_files().items():
        if "--check" in sys.argv:
            sys.exit(f"{path.relative_to(ROOT)} is out of date: run make format")
        path.write_text(text)
