"""Asks a vLLM, SGLang or llama.cpp server for replies. Token ids go both ways, so its template plays no part."""

import asyncio
import difflib
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any

from blockdraft.console import say, warn
from blockdraft.data.keys import number_of
from blockdraft.data.rows import NoReply, Reply
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.data.writing.connection import Connection, Failure, Model, ServerDown
from blockdraft.data.writing.dialects import DIALECTS, Completion, Request, Vllm
from blockdraft.data.writing.reply_queue import Answers
from blockdraft.data.writing.state_files import StateFile
from blockdraft.errors import UserError
from blockdraft.settings import ServerSettings

# This many prompts in a row that use up their retries, beyond those in flight together, mean that the server is down.
FAILURES_IN_A_ROW = 16
SECONDS_IN_A_STEP = 0.02


def first_model(settings: ServerSettings) -> str:
    """The first name that the quickest of the servers lists. Each is held to it before it writes a reply."""

    async def ask(url: str) -> str | UserError:
        async with aclosing(Connection(url, settings)) as connection:
            try:
                models = await connection.models()
            except UserError as error:
                return error
            return next(iter(models)) if models else UserError(f"{connection.url} lists no model. Load the target.")

    async def ask_all() -> str:
        tasks = [asyncio.create_task(ask(url)) for url in settings.servers]
        for task in asyncio.as_completed(tasks):
            if isinstance(answer := await task, str):
                return answer
        raise UserError(tasks[0].result())

    return asyncio.run(ask_all())


class Server:
    """Like the engine's batch, it is given prompts while it has room, and each step returns what has ended."""

    def __init__(self, url: str, model: str, settings: ServerSettings, tokenizer: Tokenizer, seed: int) -> None:
        self._settings, self._tokenizer, self._seed = settings, tokenizer, seed
        self._connection, self._runner = Connection(url, settings), asyncio.Runner()
        self._url, self._stop_tokens = self._connection.url, tokenizer.stop_tokens
        self._model = self._runner.get_loop().create_task(self._find_model(model))
        self._keys: dict[asyncio.Task[Reply | NoReply], int] = {}
        self._failures_in_a_row = 0
        self._has_replied = False
        self.on_answer: Callable[[Any], None] = lambda body: None  # is shown the JSON of each reply

    @property
    def pending(self) -> int:
        return len(self._keys)

    @property
    def wanted(self) -> int:
        return self._settings.server_requests - self.pending

    def model(self) -> Model:
        """Its entry in the server's list."""
        return self._runner.get_loop().run_until_complete(self._model)

    def add(self, key: int, prompt: list[int], draw: int) -> None:
        self._keys[self._runner.get_loop().create_task(self._reply(prompt, draw))] = key

    def step(self) -> Answers:
        """An error is raised only once the replies that came with it have been returned."""
        ended, _ = self._runner.run(
            asyncio.wait(self._keys, timeout=SECONDS_IN_A_STEP, return_when=asyncio.FIRST_COMPLETED)
        )
        answered = [task for task in ended if not task.exception()]
        return {self._keys.pop(task): task.result() for task in answered or ended}

    def close(self) -> None:
        async def cancel() -> None:
            for task in (tasks := [self._model, *self._keys]):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._connection.aclose()

        with self._runner:
            self._runner.run(cancel())

    async def _find_model(self, name: str) -> Model:
        models, redacted = await self._connection.models(), self._connection.redacted
        if name not in models:
            listed = redacted(", ".join(models)) or "none"
            problem = f"{self._url} does not serve {redacted(name)}"
            if self._settings.server_model:
                raise UserError(f"{problem}. Name one with --server-model: {listed}.")
            raise UserError(f"{problem}. Every --server must serve the target under the same name. It lists: {listed}.")
        if not self._settings.server_model and name != next(iter(models)):
            raise UserError("The servers list different models first. Name the target's with --server-model.")
        say(f"Asking {redacted(name)} at {self._url} for replies")
        return models[name]

    async def _reply(self, prompt: list[int], draw: int) -> Reply | NoReply:
        model = await self._model
        dialect = DIALECTS.get(str(model.get("owned_by")), Vllm)
        max_tokens = self._settings.max_new_tokens
        if isinstance(context := model.get("max_model_len"), int):  # more would be refused, not cut off
            max_tokens = max(1, min(max_tokens, context - len(prompt) - 1))
        seed = number_of(self._seed, draw) % 2**31
        request = Request(model["id"], prompt, max_tokens, self._stop_tokens, seed, self._settings)

        def parse(body: Any) -> tuple[Completion, StateFile | None]:
            completion = dialect.completion(body)
            self.on_answer(body)
            return completion, StateFile.named_in(body)

        try:
            completion, states = await self._connection.ask(dialect.path, dialect.body(request), parse)
        except Failure as failure:
            if failure.status in (404, 405):
                raise UserError(f"{self._url}{dialect.path} gives {failure}. Check --server.") from None
            self._failures_in_a_row += not failure.is_final
            if self._failures_in_a_row >= self._settings.server_requests + FAILURES_IN_A_ROW:
                raise ServerDown(
                    f"{self._url} has stopped answering: {failure}",
                    "The replies so far are kept; run the same command again when it is back.",
                ) from None
            return NoReply(f"the server gave no reply: {failure}")
        self._failures_in_a_row = 0
        if states:  # it is a feature server, whose files may be on another machine
            with suppress(OSError):
                await states.wait(self._settings.server_timeout)
                states.delete()
        return self._checked(completion)

    def _checked(self, completion: Completion) -> Reply:
        is_first, self._has_replied = not self._has_replied, True
        tokens = completion.tokens
        if tokens is None:
            if is_first:
                warn("The server returns no token ids, so its text is tokenised again. A newer version returns them.")
            tokens = self._tokenizer.encode(completion.text + self._tokenizer.template.end_of_turn * completion.ended)
        if not all(0 <= token < self._tokenizer.vocabulary_size for token in tokens):
            raise UserError(f"{self._url} wrote token ids that --target does not have. It must serve the same model.")
        if is_first and self._tokenizer.exists and completion.text.strip():
            ours = self._tokenizer.decode(tokens, special=False)
            if difflib.SequenceMatcher(None, ours[:150], completion.text[:150]).ratio() < 0.5:
                warn("The server's token ids spell another text for --target. Check that it serves the same model.")
        # llama.cpp takes no list of stop tokens, and may write on past one.
        end = next((index + 1 for index, token in enumerate(tokens) if token in self._stop_tokens), None)
        return Reply(tokens[:end], cut_off=end is None and not completion.ended)
