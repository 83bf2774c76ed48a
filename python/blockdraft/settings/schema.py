"""How a setting is declared and checked."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar, get_origin

from blockdraft.errors import UserError

# A list, or its entries between commas, or "none". The engine parses the text.
Integers = str | Sequence[int]
Names = str | Sequence[str]

LARGEST_INTEGER = 2**63 - 1


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def require_representable(name: str, value: object) -> None:
    """The engine, Arrow and the tokenizers take only 64-bit integers and UTF-8 text."""
    if isinstance(value, list | tuple):
        for each in value:
            require_representable(name, each)
    elif isinstance(value, int) and abs(value) > LARGEST_INTEGER:
        raise UserError(f"{flag_of(name)} must be a smaller number: none may exceed {LARGEST_INTEGER}.")
    elif isinstance(value, str | Path) and re.search("[\0\ud800-\udfff]", str(value)):
        raise UserError(f"{flag_of(name)} must be UTF-8 text, and {str(value)!a} is not. Retype or rename it.")


@dataclass(frozen=True)
class Range:
    """The values that a number may have. In the engine, one with no upper limit may be at most 2^24."""

    least: float = 0
    most: float = math.inf
    excludes_least: bool = False

    def check(self, name: str, value: object) -> None:
        if not isinstance(value, int | float):
            return
        if isinstance(value, float) and not math.isfinite(value):
            raise UserError(f"{flag_of(name)} must be a finite number, not {value}.")
        if not self.least <= value <= self.most or (self.excludes_least and value == self.least):
            raise UserError(f"{flag_of(name)} must be {self}, not {value}.")

    def __str__(self) -> str:
        if self.excludes_least:
            return f"above {self.least} and at most {self.most}"
        return f"at least {self.least}" if self.most == math.inf else f"from {self.least} to {self.most}"


@dataclass(frozen=True)
class Choices:
    """The values that a string may have."""

    names: tuple[str, ...]
    unlisted: tuple[str, ...] = ()  # accepted too, but shown nowhere

    def check(self, name: str, value: object) -> None:
        if isinstance(value, str) and value not in self.names + self.unlisted:
            raise UserError(f"{flag_of(name)} must be one of {', '.join(self.names)}, not {json.dumps(value)}.")


def one_of(*names: str, unlisted: tuple[str, ...] = ()) -> Choices:
    return Choices(names, unlisted)


@dataclass(frozen=True)
class About:
    """What is declared of a setting besides its name, type and default."""

    help: str
    limits: Range | Choices
    heading: str
    """Under which --help lists it. If none is given, the first line of the group's docstring."""
    fixed: bool
    """For a setting of the engine: a run cannot resume with another value."""
    hidden: bool
    """It is accepted, and left out of --help."""
    fallback: int | None
    """For a default of None: what the engine takes if the drafter of --init does not decide."""
    for_new_runs: str
    """What --help gives as the default, where a new run takes another than the declared one, which is the engine's."""

    @property
    def description(self) -> str:
        choices = f"{' | '.join(self.limits.names)}. " if isinstance(self.limits, Choices) else ""
        fallback = "" if self.fallback is None else f" Default: {self.fallback}."
        return choices + self.help + fallback


def setting(
    help: str,
    default: Any = MISSING,
    limits: Range | Choices | None = None,
    *,
    heading: str = "",
    fixed: bool = False,
    hidden: bool = False,
    fallback: int | None = None,
    for_new_runs: str = "",
) -> Any:
    """Declares a field of a group. Without `limits`, a number must be at least 0.

    Its type is bool, int, float, str, Path, Integers or Names, or one of those or None, or a tuple of strings for a
    flag that repeats.
    """
    about = About(help, limits or Range(), heading, fixed, hidden, fallback, for_new_runs)
    return field(default=default, metadata={"about": about})


@dataclass(frozen=True, kw_only=True)
class Group:
    """Settings that commands take together. Building one refuses values outside their limits."""

    def __post_init__(self) -> None:
        for each, about in settings_of(type(self)):
            about.limits.check(each.name, getattr(self, each.name))
            require_representable(each.name, getattr(self, each.name))


SomeGroup = TypeVar("SomeGroup", bound=Group)


def settings_of(group: type[Group]) -> Iterator[tuple[Field[Any], About]]:
    heading = (group.__doc__ or "").partition("\n")[0].rstrip(".")
    for each in fields(group):
        about: About = each.metadata["about"]
        yield each, replace(about, heading=about.heading or heading)


def take_group(group: type[SomeGroup], values: dict[str, Any]) -> SomeGroup:
    """Builds `group` from those of `values` that are its fields, and removes them. None stands for the default."""
    own = {each.name: values.pop(each.name) for each in fields(group) if each.name in values}
    for each in fields(group):
        value = own.get(each.name)
        if value is not None and get_origin(each.type) is tuple:
            own[each.name] = tuple(map(str, value if isinstance(value, list | tuple) else [value]))
        elif value is not None and each.type == Path | None:
            own[each.name] = Path(value).expanduser()
    return group(**{name: value for name, value in own.items() if value is not None})


def refuse_unknown(values: dict[str, Any]) -> None:
    """For what is left once every group has been taken."""
    if values:
        raise UserError(f"There is no setting {', '.join(values)}.")


def require_at_least(minimum: float, **values: float | None) -> None:
    """For an argument that belongs to no group."""
    for name, value in values.items():
        Range(minimum).check(name, value)
        require_representable(name, value)
