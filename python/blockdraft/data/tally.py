"""Counts what comes of each record of a source, and tells the user of whatever is not trained as the data has it."""

import json
from collections import Counter
from typing import TextIO

from blockdraft.console import warn
from blockdraft.data.rows import BadRecord, Counts, LongPrompt, Merged, NoReply, counted
from blockdraft.data.sources import Source, file_of
from blockdraft.data.turns import Transcript
from blockdraft.errors import UserError

REASONS_SHOWN = 10
# The target computes every token of a row, so below this share nearly all of a run's time goes to untrained ones.
LOW_TRAINED_SHARE = 0.05
TOKENS_WORTH_A_WARNING = 10_000


class Tally:
    """The first record with each reason or note gets a warning, unless it is `quiet`. `log` lists all skipped ones."""

    def __init__(self, source: Source, counts: Counts | None = None, log: TextIO | None = None, *, quiet: bool = False):
        self.counts = counts or source.new_counts()
        self.first_skip = ""
        self._source, self._log, self._quiet = source, log, quiet
        self._reasons: set[str] = set()
        self._notes: Counter[str] = Counter()
        self._used_files: set[str] = set()
        self._used = 0
        self._longest_prompt = 0  # of the skipped records

    def add(self, place: str, outcome: Transcript | BadRecord) -> None:
        if isinstance(outcome, BadRecord):
            return self.skip(place, outcome)
        counts = self.counts
        counts.cut += outcome.cut
        counts.dropped += outcome.dropped
        counts.unanswered += outcome.unanswered
        counts.written += len(outcome.written)
        counts.kept += outcome.kept
        counts.cut_off += sum(reply.cut_off for reply in outcome.written)
        rows = outcome.rows * outcome.times
        counts.rows += len(rows)
        counts.repeats += len(rows) - len(outcome.rows)
        counts.tokens += sum(len(row.ids) for row in rows)
        counts.repeated_tokens += outcome.repeated_tokens * outcome.times
        counts.trained_tokens = (counts.trained_tokens or 0) + sum(sum(row.mask) for row in rows)
        return self.keep(place, outcome.notes)

    def keep(self, place: str, notes: list[str]) -> None:
        self._used += 1
        self._used_files.add(file_of(place))
        for note in dict.fromkeys(notes):
            self._notes[note] += 1
            if self._notes[note] == 1 and not self._quiet:
                warn(f"{place}: {note}")

    def skip(self, place: str, reason: BadRecord) -> None:
        if isinstance(reason, Merged):
            self.counts.merged += 1
            self._used_files.add(file_of(place))
            return
        self.counts.skipped += 1
        self.counts.failed += isinstance(reason, NoReply)
        self.first_skip = self.first_skip or f"{place}: {reason}."
        kind = str(reason)
        if isinstance(reason, LongPrompt):
            self.counts.too_long += 1
            self._longest_prompt, kind = max(self._longest_prompt, reason.tokens), "a long prompt"
        if len(self._reasons) < REASONS_SHOWN and kind not in self._reasons and not self._quiet:
            self._reasons.add(kind)
            warn(f"skipped {place}: {reason}")
        if self._log:
            self._log.write(json.dumps({"place": place, "reason": str(reason)}) + "\n")

    @property
    def long_prompts(self) -> str:
        """A sentence to add to one about the skipped records, if any had such a prompt."""
        if not self.counts.too_long:
            return ""
        return (
            f" In {self.counts.too_long:,} of them no reply begins within --max-length, and a prompt is never "
            f"shortened. To train them all, raise it above {self._longest_prompt:,} by the length of a reply."
        )

    def finish(self) -> None:
        """Fails if the source gave nothing, and was meant to give something."""
        if self._source.is_left_out:
            return
        name, skipped = self._source.name, self.counts.skipped
        if not self._used and not skipped:
            raise UserError(f"{name} holds no rows.")
        if not self._used:
            raise UserError(f"No row of {name} can be used ({skipped:,} skipped). {self.first_skip}{self.long_prompts}")
        if self._quiet:
            return
        self._source.warn_of_unused_files(self._used_files)
        for note, count in self._notes.items():
            if count > 1:
                warn(f"In {counted(count, 'record')} of {name}, {note}")
        if self.counts.too_long:
            warn(f"Skipped {counted(skipped, 'record')} of {name}.{self.long_prompts}")
        _warn_if_little_is_trained(self.counts)


def _warn_if_little_is_trained(counts: Counts) -> None:
    trained = counts.trained_tokens or 0
    if counts.tokens < TOKENS_WORTH_A_WARNING or trained >= LOW_TRAINED_SHARE * counts.tokens:
        return
    cause = (
        f" {counts.repeated_tokens:,} are repeated history: the chat template changes earlier turns, so later ones "
        "need rows of their own. Shorter chats cost less, and so does --template-option preserve_thinking=true if the "
        "template has it and the target is served with it."
    )
    warn(
        f"Only {trained:,} of the {counts.tokens:,} tokens of {counts.name} are trained, and the target computes them "
        f"all.{cause if 2 * counts.repeated_tokens > counts.tokens else ''}"
    )
