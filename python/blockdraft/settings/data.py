"""Which data to read, and how chats become tokens."""

import json
import math
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from blockdraft.errors import UserError
from blockdraft.settings.schema import Group, Range, setting

ROLES = ("system", "user", "assistant", "tool", "function_call")


def _pairs(flag: str, entries: tuple[str, ...]) -> dict[str, str]:
    for entry in entries:
        if "=" not in entry:
            raise UserError(f"--{flag} takes NAME=VALUE, not {entry!r}.")
    return {name.strip(): value.strip() for name, _, value in (entry.partition("=") for entry in entries)}


def _weights(mix: str) -> list[Fraction]:
    try:
        weights = [float(part) for part in str(mix).split(",")]
    except ValueError:
        weights = []
    if not any(weights) or not all(0 <= weight < math.inf for weight in weights):
        raise UserError(f"--mix takes a weight for each --data, as in 3,1: none below 0 and not all 0, unlike {mix!r}.")
    return [Fraction(str(weight)) for weight in weights]


@dataclass(frozen=True, kw_only=True)
class TemplateSettings(Group):
    """Chat template."""

    thinking: bool | None = setting("Whether the target is served with thinking on. Default: as its template.", None)
    chat_template: Path | None = setting("A Jinja file to use in place of the target's chat template.", None)
    template_option: tuple[str, ...] = setting("A template variable, as in preserve_thinking=true. Repeats.", ())

    def __post_init__(self) -> None:
        super().__post_init__()
        _pairs("template-option", self.template_option)

    @property
    def template_variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {} if self.thinking is None else {"enable_thinking": self.thinking}
        for name, value in _pairs("template-option", self.template_option).items():
            try:
                variables[name] = json.loads(value.lower() if value in ("True", "False") else value)
            except (ValueError, RecursionError):
                variables[name] = value
        return variables


@dataclass(frozen=True, kw_only=True)
class DataSettings(TemplateSettings):
    """Data."""

    data: tuple[str, ...] = setting("A file, folder, quoted glob or Hub data set (ID:SUBSET:SPLIT). Repeats.", ())
    column: str | None = setting("The column that holds the chat or the prompt, if it has an unusual name.", None)
    reply_column: str | None = setting("The column that holds the reply to a prompt, if it has an unusual name.", None)
    role: tuple[str, ...] = setting("Maps a role of the data, as in my_model=assistant. Repeats.", ())
    max_length: int = setting("Rows with more tokens are cut.", 32768, Range(2))
    max_rows: int | None = setting("Reads only this many records of each source.", None, Range(1))
    mix: str | None = setting(
        "The proportions of the sources' conversations, as 3,1 for two --data. Nothing is repeated to meet them.", None
    )
    sample: int | None = setting("Takes this many conversations in all, drawn at random by --seed.", None, Range(1))
    dedupe: bool = setting("Takes only the first conversation with each prompt, over all sources.", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, role in self.role_map.items():
            if role not in ROLES:
                raise UserError(f"--role maps {name} to {role!r}, which is none of {', '.join(ROLES)}.")
        if isinstance(mix := vars(self)["mix"], list | tuple):  # from Python
            object.__setattr__(self, "mix", ",".join(map(str, mix)))
        if self.mix is not None:
            _weights(self.mix)

    @property
    def weights(self) -> list[Fraction]:
        return _weights(self.mix) if self.mix else []

    @property
    def selects(self) -> bool:
        return bool(self.mix or self.sample or self.dedupe)

    @property
    def role_map(self) -> dict[str, str]:
        return {name.lower(): role.lower() for name, role in _pairs("role", self.role).items()}


@dataclass(frozen=True, kw_only=True)
class EvalData(Group):
    """Evaluation and saving."""

    eval_data: tuple[str, ...] = setting("Prompts to evaluate on, in place of --held-out. Repeats.", ())
