"""Asks a vLLM, SGLang or llama.cpp server for replies. Token ids go both ways, so its template plays no part."""

import asyncio
import difflib
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import httpx

from blockdraft.console import say, warn
from blockdraft.data.dialects import DIALECTS, Completion, Request, Vllm
from blockdraft.data.keys import number_of
from blockdraft.data.rows import NoReply, OnReply, Reply
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.errors import UserError
from blockdraft.settings.replies import API_KEY_VARIABLE, ReplySettings

FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 60.0
# This many prompts in a row that use up their retries, beyond those in flight together, mean that the server is down.
FAILURES_IN_A_ROW = 16

_BUSY = (408, 409, 425, 429)

T = TypeVar("T")
Model = dict[str, Any]


class _Failure(Exception):
    """Of one request. With a status that blames the request itself, a retry would fail alike."""

    def __init__(self, reason: str, status: int | None = None, pause: float = 0.0) -> None:
        super().__init__(reason)
        self.status, self.pause = status, pause
        self.is_final = status is not None and status < 500 and status not in _BUSY


def _models_by_name(body: Any) -> dict[str, Model]:
    return {str(each["id"]): each for each in body["data"]}


class Server:
    def __init__(self, settings: ReplySettings, tokenizer: Tokenizer, seed: int) -> None:
        self._settings, self._tokenizer, self._seed = settings, tokenizer, seed
        self._url = (settings.server or "").rstrip("/").removesuffix("/v1")
        self._api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise UserError(f"{API_KEY_VARIABLE} holds characters that no key has. Set it to the key alone.")
        self._stop_tokens = tokenizer.stop_tokens
        self._model: Model | None = None
        self._failures_in_a_row = 0
        self._has_replied = False

    def generate(self, prompts: list[list[int]], draws: list[int], on_reply: OnReply) -> None:
        try:
            asyncio.run(self._generate(enumerate(zip(prompts, draws, strict=True)), on_reply))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _generate(self, queue: Iterator[tuple[int, tuple[list[int], int]]], on_reply: OnReply) -> None:
        async def work() -> None:
            for index, (prompt, draw) in queue:
                on_reply(index, await self._reply(client, model, prompt, draw))

        headers = {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        async with httpx.AsyncClient(base_url=self._url, headers=headers, timeout=None, limits=limits) as client:
            model = self._model = await self._find_model(client) if self._model is None else self._model
            async with asyncio.TaskGroup() as workers:
                for _ in range(self._settings.server_requests):
                    workers.create_task(work())

    async def _find_model(self, client: httpx.AsyncClient) -> Model:
        """Its entry in the server's list of models, which also tells which of the three the server is."""
        try:
            models = await self._ask(client, "/v1/models", None, _models_by_name)
        except _Failure as failure:
            raise UserError(
                f"{self._url}/v1/models gives no list of models: {failure}. Check --server, and that the server is up."
            ) from None
        name = self._settings.server_model or next(iter(models), "")
        if name not in models:
            listed = self._redacted(", ".join(models)) or "none"
            raise UserError(f"{self._url} does not serve {name or 'a model'}. Name one with --server-model: {listed}.")
        say(f"Asking {self._redacted(name)} at {self._url} for replies")
        return models[name]

    async def _reply(self, client: httpx.AsyncClient, model: Model, prompt: list[int], draw: int) -> Reply | NoReply:
        dialect = DIALECTS.get(str(model.get("owned_by")), Vllm)
        max_tokens = self._settings.max_new_tokens
        if isinstance(context := model.get("max_model_len"), int):  # more would be refused, not cut off
            max_tokens = max(1, min(max_tokens, context - len(prompt) - 1))
        seed = number_of(self._seed, draw) % 2**31
        request = Request(model["id"], prompt, max_tokens, self._stop_tokens, seed, self._settings)
        try:
            completion = await self._ask(client, dialect.path, dialect.body(request), dialect.completion)
        except _Failure as failure:
            if failure.status in (404, 405):
                raise UserError(f"{self._url}{dialect.path} gives {failure}. Check --server.") from None
            self._failures_in_a_row += not failure.is_final
            if self._failures_in_a_row >= self._settings.server_requests + FAILURES_IN_A_ROW:
                raise UserError(
                    f"{self._url} has stopped answering: {failure}. The replies so far are kept; "
                    "run the same command again when it is back."
                ) from None
            return NoReply(f"the server gave no reply: {failure}")
        self._failures_in_a_row = 0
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

    async def _ask(self, client: httpx.AsyncClient, path: str, body: Any, parse: Callable[[Any], T]) -> T:
        for attempt in range(self._settings.server_retries):
            try:
                return await self._ask_once(client, path, body, parse)
            except _Failure as failure:
                if failure.is_final:
                    raise
                pause = max(failure.pause, FIRST_PAUSE_SECONDS * 2 ** min(attempt, 16))
            await asyncio.sleep(min(pause, LONGEST_PAUSE_SECONDS))
        return await self._ask_once(client, path, body, parse)

    async def _ask_once(self, client: httpx.AsyncClient, path: str, body: Any, parse: Callable[[Any], T]) -> T:
        try:
            async with asyncio.timeout(self._settings.server_timeout):
                response = await client.request("POST" if body else "GET", path, json=body)
        except TimeoutError:
            raise _Failure(f"no answer within --server-timeout {self._settings.server_timeout:g}") from None
        except httpx.RequestError as error:
            raise _Failure(self._redacted(f"{type(error).__name__} {error}")) from None
        if response.status_code in (401, 403):
            raise UserError(f"{self._url} refuses access. Put its key in {API_KEY_VARIABLE}.")
        if not response.is_success:
            pause = response.headers.get("Retry-After", "")
            reason = self._redacted(f"HTTP {response.status_code} {response.text}")
            raise _Failure(reason, response.status_code, float(pause) if pause.isdecimal() else 0.0)
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return parse(response.json())
        raise _Failure(self._redacted(f"an unusable answer, {response.text}"))

    def _redacted(self, text: str) -> str:
        """One short printable line without the key, which servers may quote."""
        text = text.replace(self._api_key, "***") if self._api_key else text
        return "".join(filter(str.isprintable, " ".join(text[:300].split())))
