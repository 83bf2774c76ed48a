"""Turns tokens into text as they come."""

from collections.abc import Callable, Sequence

from blockdraft.data.tokenizer import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """A character may span tokens, and a token's text may depend on the one before. So the tokens of the last chunk of
    text are decoded again with the new ones, and text that ends inside a character is held back."""

    def __init__(self, tokenizer: Tokenizer, on_text: Callable[[str], None] | None) -> None:
        self._tokenizer, self._on_text = tokenizer, on_text
        self._chunks: list[str] = []
        self._shown: list[int] = []
        self._held: list[int] = []

    def add(self, tokens: Sequence[int]) -> None:
        self._held += [token for token in tokens if token not in self._tokenizer.stop_tokens]
        if not (chunk := self._held_text()).endswith(_UNFINISHED):
            self._show(chunk)

    def finish(self) -> str:
        """Shows what was held back, and returns the whole text."""
        self._show(self._held_text())
        return "".join(self._chunks)

    def _held_text(self) -> str:
        return self._tokenizer.decode(self._shown + self._held)[len(self._tokenizer.decode(self._shown)) :]

    def _show(self, chunk: str) -> None:
        if not chunk:
            return
        self._chunks.append(chunk)
        self._shown, self._held = self._held, []
        if self._on_text:
            self._on_text(chunk)
