"""Finds each reply in the journal, or has the writers write it."""

from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from blockdraft.data.first_release import cache_keys
from blockdraft.data.keys import key_of, key_of_files, number_of
from blockdraft.data.rows import NoReply, Reply
from blockdraft.data.storage import store
from blockdraft.data.writing.journal import Entry, Journal
from blockdraft.data.writing.reply_queue import ReplyQueue, Request
from blockdraft.data.writing.served_model import ServedModel
from blockdraft.data.writing.writers import Writers
from blockdraft.model_files import ADAPTER_CHANGES


@dataclass
class Repeats:
    """How often each prompt has come up in one folder's data. When sampling, each repeat gets a reply of its own."""

    openings: Counter[int] = field(default_factory=Counter)
    in_first_release: Counter[int] = field(default_factory=Counter)


@dataclass(eq=False)
class Asker:
    """What decides a conversation's next reply, besides its prompt."""

    position: int
    repeats: Repeats
    draw: int | None = None  # that seeded its last reply
    is_by_first_release: bool = True  # all its replies so far
    tokens_written: int = 0  # for it, by this run


class Replies:
    """A reply is identified by its prompt's tokens and all that decides it, never by its place in the data."""

    def __init__(self, writers: Writers, folder: Path, *, is_cache: bool = False) -> None:
        """The journal is in `folder`. The cache serves many targets, so it has a journal for each."""
        self.writers, self._folder, self._is_cache = writers, folder, is_cache
        self._settings, self._tokenizer = writers.settings, writers.tokenizer
        self._queue: ReplyQueue | None = None
        self._askers: dict[int, list[Asker]] = {}  # by the key that they wait for
        self._unsent: list[Request] = []
        self._journals = ExitStack()

    @property
    def key(self) -> str:
        """Changes with anything that could change the replies."""
        return key_of(self._author_key, self._settings.max_new_tokens)

    @cached_property
    def first_release_keys(self) -> cache_keys.ReplyKeys:
        return cache_keys.ReplyKeys(self._weights, self._tokenizer.key, self._settings, self.writers.compute)

    @cached_property
    def journal_path(self) -> Path:
        return self._folder / (f"replies-{self._target_key}.journal" if self._is_cache else store.JOURNAL)

    @property
    def has_begun(self) -> bool:
        """Whether any reply had to be written."""
        return bool(self._queue or self._unsent)

    @property
    def waiting(self) -> int:
        """The prompts that no writer has taken yet."""
        return len(self._unsent) + (self._queue.waiting if self._queue else 0)

    def ask(self, asker: Asker, prompt: list[int]) -> Reply | None:
        """None if it has to be written, and `collect` will give it. First prompts must come in the data's order."""
        number = number_of(prompt)
        is_sampled = self._settings.temperature > 0
        if not is_sampled:
            asker.draw = number
        elif asker.draw is None:
            asker.draw = _next_repeat(number, asker.repeats.openings)
        else:  # Later prompts come in the order in which replies end, so counting them would depend on timing.
            asker.draw = number_of(number, asker.draw)
        if self._old_replies and (asker.is_by_first_release or not is_sampled):
            draw = _next_repeat(number, asker.repeats.in_first_release) if is_sampled else number
            if reply := self._old_replies.find(draw):
                return reply
            asker.is_by_first_release = False
        key = number_of(self._author_key, asker.draw)
        if key not in self._askers:
            if (entry := self._journal.get(key)) and (reply := entry.within(self._settings.max_new_tokens)):
                return reply
            self._unsent.append(Request(asker.position, key, prompt, asker.draw))
        self._askers.setdefault(key, []).append(asker)
        return None

    def send(self) -> None:
        """Hands the writers what has been asked for."""
        if self._unsent:
            self._queue = self._queue or self._start()
            self._queue.put(self._unsent)
            self._unsent = []

    def collect(self, seconds: float) -> list[tuple[Asker, Reply | NoReply]]:
        """What has been written since the last call. It waits this long for the first."""
        answered = []
        for key, answer in self._queue.collect(seconds).items() if self._queue else ():
            askers = self._askers.pop(key)
            askers[0].tokens_written += len(answer.tokens) if isinstance(answer, Reply) else 0
            answered += [(asker, answer) for asker in askers]
        return answered

    def close(self) -> None:
        with self._journals:
            self.writers.close()

    def _start(self) -> ReplyQueue:
        journal, limit = self._journal, self._settings.max_new_tokens
        if self._served:
            self._served.check(self._tokenizer.folder)
        return self.writers.start(
            lambda replies: journal.add([Entry(key, reply, limit) for key, reply in replies.items()]),
            self._served.name if self._served else "",
        )

    @cached_property
    def _weights(self) -> str | bool:
        """With a server, `regenerate` does not download them."""
        files = sorted(self._tokenizer.folder.glob("*.safetensors"))
        files += self._tokenizer.folder.glob(ADAPTER_CHANGES)
        return (self._is_cache or not self._settings.servers) and key_of_files(files, dated=False)

    @cached_property
    def _target_key(self) -> str:
        settings, compute = self._settings, self.writers.compute
        sampling = settings.temperature > 0 and (settings.temperature, settings.top_k, settings.top_p, compute.seed)
        return key_of(self._weights, "server" if settings.servers else compute.precision, self._tokenizer.key, sampling)

    @cached_property
    def _author_key(self) -> str:
        """It leaves out --max-new-tokens, so that replies outlast a change to it."""
        return key_of(self._target_key, self._served and self._served.name)

    @cached_property
    def _served(self) -> ServedModel | None:
        record = self.journal_path.with_name(f".{self.journal_path.name}.model")
        return ServedModel(self._settings, record) if self._settings.servers else None

    @cached_property
    def _journal(self) -> Journal:
        if self._served:
            self._served.remember()
        return self._open(self.journal_path)

    @cached_property
    def _old_replies(self) -> cache_keys.OldReplies | None:
        keys, own = self.first_release_keys, self._journal
        if self._served and not self._served.wrote_unnamed_replies:
            return None
        if self._is_cache:
            journals = {limit: self._open(path) for limit, path in keys.journals_in(self._folder).items()}
        else:
            journals = dict.fromkeys(keys.likely_limits(own), own)
        return cache_keys.OldReplies(keys, journals) if journals else None

    def _open(self, path: Path) -> Journal:
        return self._journals.enter_context(closing(Journal(path)))


def _next_repeat(number: int, repeats: Counter[int]) -> int:
    repeats[number] += 1
    return number_of(number, repeats[number])
