"""The keys under which the first release cached rows and journalled replies. Stored data fixes them."""

from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from blockdraft.data.keys import changed_settings, key_of, key_of_files, number_of
from blockdraft.data.rows import Reply
from blockdraft.data.sources import Source
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.data.writing.journal import Journal
from blockdraft.settings import Compute, DataSettings, ReplySettings

_USUAL_LIMITS = sorted(
    {factor * 2**power for factor in (1, 3) for power in range(19)}
    | {factor * 10**power for factor in (*range(1, 10), 12, 15, 16, 25, 32) for power in range(5)}
)
# A server also cuts replies off at the end of its context, each at another length.
_CUT_LENGTHS_TRIED = 16
_DATA_SETTINGS = {
    "thinking": None,
    "chat_template": None,
    "template_option": (),
    "data": (),
    "column": None,
    "reply_column": None,
    "role": (),
    "max_length": 32768,
    "max_rows": None,
}


def rows_key(source: Source, data: DataSettings, tokenizer: Tokenizer, share: float, replies_key: str) -> str | None:
    """Of the folder in the cache of `train`. None for settings that the release did not have."""
    if share not in (0, 1) or not changed_settings(data).keys() <= _DATA_SETTINGS.keys():
        return None
    values = _DATA_SETTINGS | changed_settings(data)
    settings = f"DataSettings({', '.join(f'{name}={value!r}' for name, value in values.items())})"
    versions, files = (1, metadata.version("transformers")), [key_of_files(source.files)]
    return key_of(versions, files, settings, tokenizer.key, "all" if share else "missing", replies_key)


@dataclass
class ReplyKeys:
    """They hash --max-new-tokens, so the replies written under another limit are found only by guessing it."""

    weights: str | bool
    tokenizer: str
    settings: ReplySettings
    compute: Compute

    def under(self, limit: int) -> str:
        settings = self.settings
        sampling = (settings.temperature, settings.top_k, settings.top_p, self.compute.seed)
        author = (self.weights, ("server", settings.server_model) if settings.servers else self.compute.precision)
        return key_of(author, self.tokenizer, limit, settings.temperature > 0 and sampling)

    def journals_in(self, cache: Path) -> dict[int, Path]:
        """By their limits. In the cache of `train`, a journal was named by its key."""
        files = {path.stem: path for path in cache.glob(f"{'[0-9a-f]' * 32}.journal")}
        limits = [self.settings.max_new_tokens, *_USUAL_LIMITS, *range(1, 2**15)] if files else []
        return {limit: path for limit in limits if (path := files.get(self.under(limit)))}

    def likely_limits(self, journal: Journal) -> list[int]:
        """Of the replies in the journal of `regenerate`. One that was cut off shows its limit."""
        shown = [length for length, _ in journal.cut_lengths_in_format_1.most_common(_CUT_LENGTHS_TRIED)]
        return [self.settings.max_new_tokens, *shown, *_USUAL_LIMITS] if journal.has_format_1 else []


class OldReplies:
    def __init__(self, keys: ReplyKeys, journals: dict[int, Journal]) -> None:
        """`journals` has the place to look for each limit, the likeliest first."""
        self._limit = keys.settings.max_new_tokens
        self._places = [(limit, keys.under(limit), journal) for limit, journal in journals.items()]

    def find(self, draw: int) -> Reply | None:
        for limit, key, journal in self._places:
            entry = journal.get(number_of(key, draw))
            if entry and (reply := entry._replace(limit=limit).within(self._limit)):
                return reply
        return None
