"""Chooses the mask token, and finds its faults.

Engines embed the mask with the target's own row, so a drafter cannot mend a row of zeros. Nor can it tell a mask token
in the text from a slot to fill.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from blockdraft.data.occurrences import Occurrences
    from blockdraft.data.tokenizer import Tokenizer
    from blockdraft.embedding import Embedding

# A row is usable from this share of the median row's norm.
LEAST_RELATIVE_NORM = 0.1


@dataclass(frozen=True)
class MaskFindings:
    """A run records them in its summary and its model card. None stands for what was not looked at."""

    token: int
    relative_norm: float | None = None
    occurrences: int | None = None
    scanned_tokens: int | None = None
    last_resort: bool = False  # no reserved token would do, so a piece of ordinary text is in order

    def faults(self) -> Iterator[str]:
        remedy = "Train without --mask-token-id, or with --init give it another token."
        if self.relative_norm is not None and self.relative_norm < LEAST_RELATIVE_NORM:
            yield (
                f"The mask token {self.token} has an embedding of zero or nearly so ({self.relative_norm:.2g} of a "
                f"typical row's norm), which lowers acceptance. {remedy}"
            )
        if self.occurrences:
            yield (
                f"The mask token {self.token} occurs in the data ({self.occurrences:,} of {self.scanned_tokens:,} "
                f"tokens), so the drafter cannot tell it from a slot to fill. {remedy}"
            )


class MaskCandidates:
    """Reserved tokens come first. Where all their rows are zero, as in Qwen2.5 and Llama 3, the rarest text serves."""

    def __init__(self, tokenizer: "Tokenizer", named: list[int], embedding: "Embedding", seen: "Occurrences") -> None:
        self._tokenizer, self._named, self._embedding, self._seen = tokenizer, named, embedding, seen

    def choose(self) -> int | None:
        """If the data holds every usable token, the one that it holds least often. None if no row is usable."""
        used = []
        for token in filter(self._is_usable, self._in_order()):
            if not self._seen.counts[token]:
                return token
            used.append(token)
        return min(used, key=lambda token: self._seen.counts[token], default=None)

    def findings(self, token: int) -> MaskFindings:
        spare = any(not self._seen.counts[each] and self._is_usable(each) for each in self._reserved())
        norm, occurrences = self._embedding.relative_norm(token), int(self._seen.counts[token])
        return MaskFindings(token, norm, occurrences, self._seen.scanned, self._tokenizer.exists and not spare)

    def _is_usable(self, token: int) -> bool:
        return self._embedding.relative_norm(token) >= LEAST_RELATIVE_NORM

    def _reserved(self) -> list[int]:
        return self._tokenizer.reserved_tokens(self._named) if self._tokenizer.exists else []

    def _in_order(self) -> Iterator[int]:
        """A vocabulary ends in its reserved rows, and before them in its rarest pieces."""
        reserved = self._reserved()
        yield from reserved
        passed = {*reserved, *self._named, *(self._tokenizer.added_tokens if self._tokenizer.exists else ())}
        yield from (token for token in reversed(range(len(self._seen.counts))) if token not in passed)
