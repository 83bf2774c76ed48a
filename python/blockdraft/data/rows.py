"""The values that pass between the stages of preparing data."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

Message = dict[str, Any]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class BadRecord(Exception):
    """One record of a source cannot be used, and is skipped. The message is the reason."""


BadRow = BadRecord  # its earlier name


class NoReply(BadRecord):
    """The server failed, and may not on another run."""


@dataclass
class Chat:
    """Messages in OpenAI's layout, with None where a reply is missing."""

    messages: list[Message | None]
    tools: list[Message] = field(default_factory=list)


@dataclass
class Row:
    """`mask[i]` is 1 where the model generated `ids[i]`. A prompt that awaits its reply has an empty mask."""

    ids: list[int]
    mask: list[int]
    conversation: int
    cut_off: bool = False  # a reply in it ended at a length limit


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

    def __str__(self) -> str:
        optional = {
            "trained": self.trained_tokens,
            f"{'reply' if self.written == 1 else 'replies'} written by the target": self.written,
            "cut off at --max-new-tokens": self.cut_off,
            "of the data's own kept": self.written and self.kept,
            "cut at --max-length": self.cut,
            "skipped": self.skipped,
        }
        parts = [f"{count:,} {label}" for label, count in optional.items() if count]
        return ", ".join([f"{self.name}: {counted(self.rows, 'row')}", f"{self.tokens:,} tokens", *parts])
