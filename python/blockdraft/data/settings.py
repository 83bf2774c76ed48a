"""Which data to read, and how the target writes replies."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from blockdraft.errors import UserError
from blockdraft.settings import require_at_least, setting

ROLES = ("system", "user", "assistant", "tool", "function_call")
API_KEY_VARIABLE = "BLOCKDRAFT_API_KEY"


def _pairs(flag: str, entries: tuple[str, ...]) -> dict[str, str]:
    for entry in entries:
        if "=" not in entry:
            raise UserError(f"--{flag} takes NAME=VALUE, not {entry!r}.")
    return {name.strip(): value.strip() for name, _, value in (entry.partition("=") for entry in entries)}


@dataclass(frozen=True, kw_only=True)
class TemplateSettings:
    """Chat template."""

    thinking: bool | None = setting("Whether the target is served with thinking on. Default: as its template.", None)
    chat_template: Path | None = setting("A Jinja file to use in place of the target's chat template.", None)
    template_option: tuple[str, ...] = setting("A template variable, as in preserve_thinking=true. Repeats.", ())

    def __post_init__(self) -> None:
        _pairs("template-option", self.template_option)

    @property
    def template_variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {} if self.thinking is None else {"enable_thinking": self.thinking}
        for name, value in _pairs("template-option", self.template_option).items():
            try:
                variables[name] = json.loads(value.lower() if value in ("True", "False") else value)
            except ValueError:
                variables[name] = value
        return variables


def _require_plain_url(url: str) -> None:
    """Settings are printed and stored, so a URL may hold no secret. For that reason no message quotes it."""
    try:
        parts = urlsplit(url)
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        is_url = False
    if not is_url:
        raise UserError("--server takes a URL, such as http://localhost:8000.")
    if "@" in url or parts.query or parts.fragment:
        raise UserError(f"--server takes no password and no query. Put the key in {API_KEY_VARIABLE}.")


@dataclass(frozen=True, kw_only=True)
class DataSettings(TemplateSettings):
    """Data."""

    data: tuple[str, ...] = setting("A file, folder, quoted glob or Hub data set (ID:SUBSET:SPLIT). Repeat to mix.", ())
    column: str | None = setting("The column that holds the chat or the prompt, if it has an unusual name.", None)
    reply_column: str | None = setting("The column that holds the reply to a prompt, if it has an unusual name.", None)
    role: tuple[str, ...] = setting("Maps a role of the data, as in my_model=assistant. Repeats.", ())
    max_length: int = setting("Rows with more tokens are cut.", 32768)
    max_rows: int | None = setting("Reads only this many rows of each source.", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(2, max_length=self.max_length)
        require_at_least(1, max_rows=self.max_rows)
        for name, role in self.role_map.items():
            if role not in ROLES:
                raise UserError(f"--role maps {name} to {role!r}, which is none of {', '.join(ROLES)}.")

    @property
    def role_map(self) -> dict[str, str]:
        return {name.lower(): role.lower() for name, role in _pairs("role", self.role).items()}


@dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    """Decoding."""

    max_new_tokens: int = setting("A reply is cut off after this many tokens.", 1024)
    temperature: float = setting("0 is greedy.", 0.0)
    top_k: int = setting("Samples among this many tokens. 0: no limit.", 0)
    top_p: float = setting("Samples among the likeliest tokens that hold this much probability.", 1.0)

    def __post_init__(self) -> None:
        require_at_least(1, max_new_tokens=self.max_new_tokens)
        require_at_least(0, temperature=self.temperature, top_k=self.top_k)
        if not math.isfinite(self.temperature):
            raise UserError("--temperature must be finite.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"--top-p must be above 0 and at most 1, not {self.top_p}.")

    def for_engine(self, stop_tokens: list[int], seed: int) -> dict[str, Any]:
        """The settings of `engine.generate_replies`."""
        sampling = {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p, "seed": seed}
        return {"max_new_tokens": self.max_new_tokens, "stop_tokens": stop_tokens, **sampling}


@dataclass(frozen=True, kw_only=True)
class ReplySettings(SamplingSettings):
    """Replies that the target writes."""

    keep_replies: bool | None = setting(
        "Keep the data's own replies and write only the missing ones. Default: train does, regenerate does not.", None
    )
    server: str | None = setting(
        f"The URL of a vLLM, SGLang or llama.cpp server that runs the target, with any key in {API_KEY_VARIABLE}.",
        None,
    )
    server_model: str | None = setting("The target's name on the server. Default: the first that it lists.", None)
    server_requests: int = setting("Requests in flight at once.", 64)
    server_timeout: float = setting("Seconds to wait for one reply.", 600.0)
    server_retries: int = setting("Further tries after a failed request.", 4)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, server_requests=self.server_requests)
        require_at_least(0, server_retries=self.server_retries)
        require_at_least(0.001, server_timeout=self.server_timeout)
        if not math.isfinite(self.server_timeout):
            raise UserError("--server-timeout must be finite.")
        if self.server is not None:
            _require_plain_url(self.server)
