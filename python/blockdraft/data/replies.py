"""Has the target write the replies that the journal lacks, in the engine or on a server."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from blockdraft.data.journal import Journal
from blockdraft.data.keys import key_of, key_of_files, number_of
from blockdraft.data.rows import BadRecord, OnReply, Reply
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.settings import Compute, ReplySettings

if TYPE_CHECKING:
    from blockdraft._engine import Target
    from blockdraft.data.server import Server

Progress = Callable[[str, int, int | None], None]


class ReplyWriter:
    """A reply is identified by its prompt's tokens and all that decides it, never by its place in the data."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: ReplySettings,
        compute: Compute,
        progress: Progress,
        *,
        has_weights: bool = True,
    ) -> None:
        """Without `has_weights`, only its name tells one model on a server from another."""
        self._has_weights = has_weights
        self._tokenizer, self._settings, self._compute, self._progress = tokenizer, settings, compute, progress
        self._journals: dict[Path, Journal] = {}
        self._repeats: Counter[int] = Counter()
        self._done = 0

    @cached_property
    def key(self) -> str:
        settings, folder = self._settings, self._tokenizer.folder
        sampling = (settings.temperature, settings.top_k, settings.top_p, self._compute.seed)
        weights = self._has_weights and key_of_files(sorted(folder.glob("*.safetensors")), dated=False)
        author = (weights, ("server", settings.server_model) if settings.server else self._compute.precision)
        return key_of(author, self._tokenizer.key, settings.max_new_tokens, settings.temperature > 0 and sampling)

    @property
    def flag_about_own_replies(self) -> str | None:
        """The flag, if any was given, that shows that the user expects the data to have replies."""
        if self._settings.regenerate_share is not None:
            return "--regenerate-share"
        return "--keep-replies" if self._settings.keep_replies else None

    def answer(self, prompts: list[list[int]], journal_path: Path) -> list[Reply | BadRecord]:
        draws = [self._draw(prompt) for prompt in prompts]
        keys = [number_of(self.key, draw) for draw in draws]
        journal = self._journals.setdefault(journal_path, Journal())
        failures: dict[int, BadRecord] = {}
        with FileLock(journal_path.with_name(f".{journal_path.name}.lock")), journal_path.open("a+b") as file:
            journal.catch_up(file)
            wanted = list({key: index for index, key in enumerate(keys) if key not in journal}.values())
            total = self._done + len(wanted)

            def on_reply(index: int, reply: Reply | BadRecord) -> None:
                if isinstance(reply, BadRecord):
                    failures[keys[wanted[index]]] = reply
                else:
                    journal.add(file, keys[wanted[index]], reply)
                self._done += 1
                self._progress("Writing replies", self._done, total)

            if wanted:
                self._progress("Writing replies", self._done, total)  # the first may be minutes away
                generate = self._server.generate if self._settings.server else self._generate
                generate([prompts[index] for index in wanted], [draws[index] for index in wanted], on_reply)
            return [failures.get(key) or journal.get(file, key) for key in keys]

    def close(self) -> None:
        """Frees the target."""
        vars(self).pop("_target", None)

    def _draw(self, prompt: list[int]) -> int:
        """Seeds the reply. When sampling, each repeat of a prompt gets a reply of its own."""
        number = number_of(prompt)
        if self._settings.temperature == 0:
            return number
        self._repeats[number] += 1
        return number_of(number, self._repeats[number])

    @cached_property
    def _server(self) -> "Server":
        from blockdraft.data.server import Server

        return Server(self._settings, self._tokenizer, self._compute.seed)

    @cached_property
    def _target(self) -> "Target":
        from blockdraft.engine import engine

        return engine.Target(self._tokenizer.folder, self._compute.backend(), progress=self._progress)

    def _generate(self, prompts: list[list[int]], draws: list[int], on_reply: OnReply) -> None:
        from blockdraft.engine import engine

        settings = self._settings.for_engine(self._tokenizer.stop_tokens, self._compute.seed)
        engine.generate_replies(
            self._target,
            prompts,
            draws,
            settings,
            lambda index, tokens, cut_off: on_reply(index, Reply(list(tokens), cut_off)),
        )
