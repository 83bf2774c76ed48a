"""The target's side of text: its tokenizer, chat template and stop tokens. Nothing is loaded until it is needed."""

import json
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

from blockdraft.console import warn
from blockdraft.data.keys import key_of, key_of_files
from blockdraft.data.rows import BadRecord, Reply
from blockdraft.data.templates.clock import Clock
from blockdraft.data.templates.template import ChatTemplate
from blockdraft.errors import UserError
from blockdraft.model_files import VOCABULARIES
from blockdraft.settings import TemplateSettings

_DESCRIPTIONS = ("config.json", "generation_config.json", "tokenizer*", "*token*.json", "vocab*", "merges*", "chat_*")
_PROSE = "It left on time, at 10:45.\nZoë's café said 你好 🙂!"


def _reading(backend: Any) -> tuple[list[int], str]:
    backend.no_truncation()
    backend.no_padding()
    ids = backend.encode(_PROSE, add_special_tokens=False).ids
    return ids, backend.decode(ids)


class Tokenizer:
    def __init__(self, target: Path, data: TemplateSettings | None = None, clock: Clock | None = None) -> None:
        self.folder, self.clock = target, clock or Clock()
        self._data = data or TemplateSettings()
        self._template: ChatTemplate | None = None
        self._loading = threading.Lock()

    @property
    def exists(self) -> bool:
        return any((self.folder / name).is_file() for name in VOCABULARIES)

    @cached_property
    def key(self) -> str:
        """Covers the vocabulary, the template's text and the stop tokens."""
        files = sorted({path for pattern in _DESCRIPTIONS for path in self.folder.glob(pattern) if path.is_file()})
        return key_of(key_of_files(files), self._own_template)

    @cached_property
    def vocabulary_size(self) -> int:
        sizes = self._declared("config.json", "vocab_size")
        if not sizes:
            raise UserError(f"{self.folder} has no config.json with a vocab_size, so it is not a model's folder.")
        return sizes[-1]

    @cached_property
    def stop_tokens(self) -> list[int]:
        """Those of both configs, the tokenizer's, and the one that ends a turn in the template. There may be none."""
        stops = [
            *self._declared("config.json", "eos_token_id"),
            *self._declared("generation_config.json", "eos_token_id"),
        ]
        if self.exists:
            stops.append(self._loaded.eos_token_id)
            if self._has_template and self.template.end_of_turn:
                stops += self.encode(self.template.end_of_turn)
        return sorted({token for token in stops if token is not None and 0 <= token < self.vocabulary_size})

    @property
    def added_tokens(self) -> list[int]:
        return list(self._loaded.added_tokens_decoder)

    def reserved_tokens(self, named: list[int]) -> list[int]:
        """Ids that no text gives: those past the tokenizer's, and then its special tokens with no role, last first."""
        roles = {self._loaded.convert_tokens_to_ids(text) for text in self._loaded.special_tokens_map.values()}
        template = str(self._own_template or self._loaded.chat_template)
        added = self._loaded.added_tokens_decoder.items()
        idle = {token for token, entry in added if entry.special and entry.content not in template}
        tokens = [*range(len(self._loaded), self.vocabulary_size), *sorted(idle - roles, reverse=True)]
        return [token for token in tokens if token < self.vocabulary_size and token not in named]

    @property
    def template(self) -> ChatTemplate:
        with self._loading:
            if not self._template:
                variables = {"strftime_now": self.clock.strftime} | self._data.template_variables
                self._template = ChatTemplate(self._loaded, self._own_template, variables)
            return self._template

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """Templates write their own special tokens. Only a raw prompt is given those that the tokenizer adds."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRecord(f"its text holds {text[error.start]!a}, which is half of a character") from None
        # Unlike transformers' own wrapper, this call may run on several threads at once.
        return list(self._loaded.backend_tokenizer.encode_batch_fast([text], add_special_tokens=special)[0].ids)

    def continuation(self, before: str, text: str) -> list[int]:
        """`text` as it is tokenised after `before`, unless a token would then span the two."""
        start, whole = self.encode(before), self.encode(before + text)
        return whole[len(start) :] if whole[: len(start)] == start else self.encode(text)

    def decode(self, tokens: list[int], *, special: bool = True) -> str:
        return str(self._loaded.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False))

    def words_of(self, reply: Reply) -> str:
        """What a server returns, which is without the stop token."""
        ended = bool(reply.tokens) and reply.tokens[-1] in self.stop_tokens
        return self.decode(reply.tokens[:-1] if ended else reply.tokens)

    def prompt(self, text: str, system: str | None = None) -> list[int]:
        """The tokens that a server would be given for one user message."""
        if system is not None and not self._has_template:
            raise UserError("--system needs a chat template, and the target has none. Name one with --chat-template.")
        opening = [] if system is None else [{"role": "system", "content": system}]
        try:
            return self.encode(self.template.prompt([*opening, {"role": "user", "content": text}], []))
        except BadRecord as error:
            raise UserError(f"The prompt cannot be used: {error}.") from None

    @property
    def _has_template(self) -> bool:
        return bool(self._own_template or self._loaded.chat_template)

    @cached_property
    def _own_template(self) -> str | None:
        path = self._data.chat_template
        try:
            return path.read_text(encoding="utf-8-sig") if path else None
        except UnicodeError:
            raise UserError(f"{path} is not UTF-8 text. Save the template as UTF-8.") from None

    @cached_property
    def _loaded(self) -> Any:
        if not self.exists:
            raise UserError(f"Text needs a tokenizer.json, and {self.folder} has none. Add it, or give token ids.")
        try:
            loaded = self._load()
            loaded.backend_tokenizer.no_truncation()
            loaded.backend_tokenizer.no_padding()
        except Exception as error:  # the tokenizers library raises plain Exceptions
            raise UserError(f"The tokenizer in {self.folder} cannot be loaded: {error}") from error
        return loaded

    def _load(self) -> Any:
        """As servers load it, unless its config names a class from which transformers builds another tokenizer."""
        import tokenizers
        from transformers import PreTrainedTokenizerFast

        loaded = self._load_as_configured()
        if not (file := self.folder / "tokenizer.json").is_file():
            return loaded
        if _reading(loaded.backend_tokenizer) == _reading(tokenizers.Tokenizer.from_file(str(file))):
            return loaded
        warn(
            f"transformers' {type(loaded).__name__} misreads {file}, so the file is used as it stands. To have servers "
            'do the same, set "tokenizer_class" to "PreTrainedTokenizerFast" in tokenizer_config.json.'
        )
        return PreTrainedTokenizerFast.from_pretrained(self.folder, local_files_only=True)

    def _load_as_configured(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False, local_files_only=True)

    def _declared(self, file: str, name: str) -> list[int]:
        """The integers under `name` in a config, and then in its text_config."""
        path = self.folder / file
        try:
            config = json.loads(path.read_bytes()) if path.is_file() else {}
            values = [section.get(name) for section in (config, config.get("text_config") or {})]
        except (ValueError, AttributeError, RecursionError) as error:
            raise UserError(f"{path} is not a JSON object: {error}") from None
        listed = (each for value in values for each in (value if isinstance(value, list) else [value]))
        return [each for each in listed if isinstance(each, int)]
