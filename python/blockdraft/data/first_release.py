"""The keys under which the first release cached rows and journalled replies. Stored data fixes every line here."""

from importlib import metadata

from blockdraft.data.keys import changed_settings, key_of, key_of_files
from blockdraft.data.sources import Source
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.settings import DataSettings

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
