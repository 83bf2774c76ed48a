"""How the target decodes, and where its replies are written."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from blockdraft.errors import UserError
from blockdraft.settings.schema import Group, Range, setting

API_KEY_VARIABLE = "BLOCKDRAFT_API_KEY"


@dataclass(frozen=True, kw_only=True)
class SamplingSettings(Group):
    """Decoding."""

    max_new_tokens: int = setting("A reply is cut off after this many tokens.", 1024, Range(1, 2**24))
    temperature: float = setting("0 is greedy.", 0.0)
    top_k: int = setting("Samples among this many tokens. 0: no limit.", 0)
    top_p: float = setting(
        "Samples among the likeliest tokens that hold this much probability.", 1.0, Range(0, 1, excludes_least=True)
    )

    def for_engine(self, stop_tokens: list[int], seed: int) -> dict[str, Any]:
        """The settings of `engine.generate_replies`."""
        sampling = {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p, "seed": seed}
        return {"max_new_tokens": self.max_new_tokens, "stop_tokens": stop_tokens, **sampling}


@dataclass(frozen=True, kw_only=True)
class ServerSettings(SamplingSettings):
    """Decoding and servers."""

    server: tuple[str, ...] = setting(
        f"The URL of a vLLM, SGLang or llama.cpp server that runs the target, with any key in {API_KEY_VARIABLE}. "
        "Repeats, except in eval.",
        (),
    )
    server_model: str | None = setting("The target's name on the server. Default: the first that it lists.", None)
    server_requests: int = setting("Requests in flight at once on each server.", 64, Range(1, 2**16))
    server_timeout: float = setting("Seconds to wait for one reply.", 600.0, Range(0.001, 10**9))
    server_retries: int = setting("Further tries after a failed request.", 4, Range(0, 10**6))

    def __post_init__(self) -> None:
        super().__post_init__()
        for url in self.servers:
            _require_plain_url("--server", url)

    @property
    def servers(self) -> tuple[str, ...]:
        """From Python, `server` may also be one URL, or None."""
        given: str | tuple[str, ...] | None = self.server
        return (given,) if isinstance(given, str) else tuple(given or ())


@dataclass(frozen=True, kw_only=True)
class ReplySettings(ServerSettings):
    """Replies that the target writes."""

    keep_replies: bool | None = setting(
        "Keep the data's own replies and write only the missing ones. Default: train does, regenerate does not.", None
    )
    regenerate_share: float | None = setting(
        "The share of the conversations whose own replies the target writes again. Missing replies are always written.",
        None,
        Range(0, 1),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep_replies is not None and self.regenerate_share not in (None, 0 if self.keep_replies else 1):
            flag, amount = ("--keep-replies", "none") if self.keep_replies else ("--no-keep-replies", "all")
            raise UserError(
                f"{flag} has {amount} of the data's replies written again, which contradicts "
                f"--regenerate-share {self.regenerate_share}. Leave out one of the two."
            )

    @property
    def flag_about_own_replies(self) -> str | None:
        """The flag, if any was given, that shows that the user expects the data to have replies."""
        if self.regenerate_share is not None:
            return "--regenerate-share"
        return "--keep-replies" if self.keep_replies else None

    def share_to_regenerate(self, default: float) -> float:
        if self.keep_replies is not None:
            return 0.0 if self.keep_replies else 1.0
        return default if self.regenerate_share is None else self.regenerate_share


@dataclass(frozen=True, kw_only=True)
class FeatureServers(Group):
    """Workers."""

    feature_server: tuple[str, ...] = setting(
        "The URL of a vLLM that runs the target and gives its hidden states, launched as `plan` prints. "
        "Without --server it writes the missing replies too. Repeats.",
        (),
    )
    server_final_state: bool = setting(
        "Take the input of the final norm too, for the target's logits. Turn it off if vLLM cannot give that state.",
        True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.server_final_state and not self.feature_server:
            raise UserError("--no-server-final-state needs --feature-server.")
        for url in self.feature_server:
            _require_plain_url("--feature-server", url)


def _require_plain_url(flag: str, url: str) -> None:
    """Settings are printed and stored, so a URL may hold no secret. For that reason no message quotes it."""
    try:
        parts = urlsplit(url)
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        is_url = False
    if not is_url:
        raise UserError(f"{flag} takes a URL, such as http://localhost:8000.")
    if "@" in url or parts.query or parts.fragment:
        raise UserError(f"{flag} takes no password and no query. Put the key in {API_KEY_VARIABLE}.")
