"""The values that pass between the stages of preparing data."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

Message = dict[str, Any]
# Our own keys in an assistant's message, which no template is shown.
TRAINED = "trained"  # false if it is only context for later replies
CUT_OFF = "cut_off"  # true if the server stopped before the end of the turn


def is_message(value: Any) -> bool:
    keys = {name.lower() for name in value} if isinstance(value, dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "text", "parts", "tool_calls"})


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class BadRecord(Exception):
    """One record of a source cannot be used, and is skipped. The message is the reason."""


BadRow = BadRecord  # its earlier name


class NoReply(BadRecord):
    """The server or the target failed, and may not on another run."""


class LongPrompt(BadRecord):
    """No reply begins within --max-length. A shortened prompt would train the reply in a context that it never had."""

    def __init__(self, tokens: int, max_length: int) -> None:
        super().__init__(f"its prompt of {tokens:,} tokens fills --max-length {max_length}")
        self.tokens = tokens


class Merged(BadRecord):
    """It makes no rows of its own, because it is trained as part of another record."""


@dataclass
class Chat:
    """Messages in OpenAI's layout, with None where a reply is missing."""

    messages: list[Message | None]
    tools: list[Message] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)  # of the chat template
    notes: list[str] = field(default_factory=list)  # on what its record says and its rows will not
    is_logged: bool = False  # it is a server's request, which later ones may repeat


@dataclass
class Row:
    """`mask[i]` is 1 where the model generated `ids[i]`. A prompt that awaits its reply has an empty mask."""

    ids: list[int]
    mask: list[int]
    conversation: int
    cut_off: bool = False  # a reply in it ended at a length limit


Item = Chat | Row | BadRecord


class Reply(NamedTuple):
    tokens: list[int]  # with the stop token, if one came
    cut_off: bool = False


@dataclass
class Counts:
    """What came of one source. Token files that are used in place have no count of trained tokens."""

    name: str
    rows: int = 0
    tokens: int = 0
    trained_tokens: int | None = 0
    skipped: int = 0  # records of the source, the failed ones among them
    failed: int = 0  # the server gave no reply, so another run may mend them
    cut: int = 0  # at --max-length
    written: int = 0  # replies by the target
    cut_off: int = 0  # of those, at --max-new-tokens
    kept: int = 0  # replies of the data's own
    dropped: int = 0  # turns that begin past --max-length
    unanswered: int = 0  # turns that have no reply, where nothing writes one
    merged: int = 0  # records of a log that are trained as part of another
    repeated_tokens: int = 0  # in a chat's rows besides its longest, and not trained
    duplicates: int = 0  # conversations that --dedupe leaves out
    not_chosen: int = 0  # those that --sample and --mix leave out
    too_long: int = 0  # skipped records in which no reply begins within --max-length
    repeats: int = 0  # rows that are copies of those that the target wrote again

    def left_out(self) -> list[str]:
        counts = {"left out by --dedupe": self.duplicates, "left out by --sample or --mix": self.not_chosen}
        return [f"{count:,} {label}" for label, count in counts.items() if count]

    def __str__(self) -> str:
        optional = {
            "trained": self.trained_tokens,
            f"{'reply' if self.written == 1 else 'replies'} written by the target": self.written,
            "cut off at --max-new-tokens": self.cut_off,
            "of the data's own kept": self.written and self.kept,
            "rows that repeat the target's own": self.repeats,
            "cut at --max-length": self.cut,
            f"{'turn' if self.dropped == 1 else 'turns'} dropped there": self.dropped,
            f"{'turn' if self.unanswered == 1 else 'turns'} left out for lack of a reply": self.unanswered,
            "merged into other records": self.merged,
            "skipped": self.skipped,
            "of those for a prompt that fills --max-length": self.too_long,
        }
        parts = [f"{count:,} {label}" for label, count in optional.items() if count]
        return ", ".join(
            [f"{self.name}: {counted(self.rows, 'row')}", f"{self.tokens:,} tokens", *parts, *self.left_out()]
        )
