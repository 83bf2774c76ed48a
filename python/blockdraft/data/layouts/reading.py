"""The chats and token rows of a source."""

from collections.abc import Iterator

from blockdraft.data.layouts.batches import joined
from blockdraft.data.layouts.columns import Layouts
from blockdraft.data.layouts.merging import merged
from blockdraft.data.rows import Item
from blockdraft.data.sources import Source
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.settings import DataSettings


def read_items(source: Source, data: DataSettings, tokenizer: Tokenizer) -> Iterator[tuple[str, Item]]:
    """Each with its place. A record that cannot be used gives the reason why."""
    layouts = Layouts(data, tokenizer)
    records = joined(lambda: source.records(None), data.max_rows)
    return source.chosen_items(merged((place, item) for place, record in records for item in layouts.parse(record)))
