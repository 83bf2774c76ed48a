"""Shows how fast replies are written, and how long the rest should take."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from typing import Protocol

from blockdraft.data.writing.writers import Writers

SECONDS_BETWEEN_UPDATES = 0.25
SECONDS_AVERAGED = 60.0
RECORDS_COUNTED_AT_ONCE = 1024
CONVERSATIONS_FOR_AN_ESTIMATE = 32


class Progress(Protocol):
    def __call__(
        self, task: str, done: int, total: int | None, detail: str = "", seconds_left: float | None = None, /
    ) -> None: ...


class ReplyProgress:
    """The tokens still to write are estimated from conversations in the data's order. In the order in which they end,
    short ones would come first."""

    def __init__(self, progress: Progress, writers: Writers, records: Iterator[object]) -> None:
        self._progress, self._writers, self._uncounted = progress, writers, records
        self._counted = 0
        self.total: int | None = None
        self._before_sample = self._in_sample = self._tokens_in_sample = 0
        self._recent: deque[tuple[float, int]] = deque()
        self._next_update = 0.0

    def count_more(self) -> None:
        """The data's records are counted a few at a time, while there is nothing else to do."""
        if self.total is None:
            count = sum(1 for _ in itertools.islice(self._uncounted, RECORDS_COUNTED_AT_ONCE))
            self._counted += count
            self.total = self._counted if count < RECORDS_COUNTED_AT_ONCE else None

    def note(self, tokens_written: int) -> None:
        """Of each conversation, in order. Those that an earlier run had finished say nothing of the rest."""
        if tokens_written or self._in_sample:
            self._in_sample += 1
            self._tokens_in_sample += tokens_written
        else:
            self._before_sample += 1

    def show(self, finished: int) -> None:
        if (now := time.monotonic()) < self._next_update:
            return
        self._next_update, tokens = now + SECONDS_BETWEEN_UPDATES, self._writers.tokens
        if not tokens and (loading := next(filter(None, (each.loading for each in self._writers.all)), None)):
            self._progress(*loading)
            return
        speed = self._speed(now, tokens)
        detail, left = f"{speed:,.0f} tokens/s" if speed else "", self._tokens_left(tokens)
        if speed and left:
            self._progress("Writing replies", finished, self.total, detail, left / speed)
        else:  # given a total, the bar would guess the time itself
            self._progress("Writing replies", finished, None, detail)

    def _speed(self, now: float, tokens: int) -> float:
        self._recent.append((now, tokens))
        while self._recent[0][0] < now - SECONDS_AVERAGED:
            self._recent.popleft()
        then, tokens_then = self._recent[0]
        return (tokens - tokens_then) / (now - then) if then < now else 0.0

    def _tokens_left(self, tokens: int) -> float:
        """0 if it is not known."""
        if self.total is None or self._in_sample < CONVERSATIONS_FOR_AN_ESTIMATE:
            return 0
        return max(0, self._tokens_in_sample / self._in_sample * (self.total - self._before_sample) - tokens)
