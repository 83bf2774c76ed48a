"""The shape of `engine.ReplyBatch`, over `engine.generate_replies`."""

from typing import Any

from blockdraft.engine import engine

SEQUENCES = 256


class ReplyBatch:
    def __init__(self, target: engine.Target, settings: dict[str, Any]) -> None:
        self._target, self._settings = target, settings
        self._added: list[tuple[int, list[int], int]] = []
        self.tokens_written = 0

    @property
    def wanted(self) -> int:
        return SEQUENCES - self.pending

    @property
    def pending(self) -> int:
        return len(self._added)

    def add(self, id: int, prompt: list[int], draw: int) -> None:
        self._added.append((id, prompt, draw))

    def step(self) -> list[tuple[int, list[int], bool]]:
        ids, prompts, draws = zip(*self._added, strict=True)
        ended: list[tuple[int, list[int], bool]] = []
        engine.generate_replies(
            self._target,
            prompts,
            draws,
            self._settings,
            lambda index, tokens, cut_off: ended.append((ids[index], list(tokens), cut_off)),
        )
        self._added = []
        self.tokens_written += sum(len(tokens) for _, tokens, _ in ended)
        return ended
