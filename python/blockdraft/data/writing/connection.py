"""Requests to one server, with its key, a time limit and retries."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import httpx

from blockdraft.errors import UserError
from blockdraft.settings.replies import API_KEY_VARIABLE, ServerSettings

FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 60.0
SECONDS_FOR_A_LIST = 30.0

_BUSY = (408, 409, 425, 429)

T = TypeVar("T")
Model = dict[str, Any]


class Failure(Exception):
    """Of one request. With a status that blames the request itself, a retry would fail alike."""

    def __init__(self, reason: str, status: int | None = None, pause: float = 0.0) -> None:
        super().__init__(reason)
        self.status, self.pause = status, pause
        self.is_final = status is not None and status < 500 and status not in _BUSY


class ServerDown(UserError):
    """Other servers can take its place, and the `remedy` is then not needed."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}")
        self.cause = cause


def _models_by_name(body: Any) -> dict[str, Model]:
    return {str(each["id"]): each for each in body["data"]}


class Connection:
    def __init__(self, url: str, settings: ServerSettings) -> None:
        self.url, self._settings = url.rstrip("/").removesuffix("/v1"), settings
        self._api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise UserError(f"{API_KEY_VARIABLE} holds characters that no key has. Set it to the key alone.")
        headers = {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        self._client = httpx.AsyncClient(base_url=self.url, headers=headers, timeout=None, limits=limits)

    async def aclose(self) -> None:
        await self._client.aclose()

    async def models(self, flag: str = "--server") -> dict[str, Model]:
        """By name, in the server's order. An entry also tells which of the three the server is."""
        try:
            return await self.ask("/v1/models", None, _models_by_name)
        except Failure as failure:
            raise ServerDown(
                f"{self.url}/v1/models gives no list of models: {failure}", f"Check {flag}, and that the server is up."
            ) from None

    async def ask(self, path: str, body: Any, parse: Callable[[Any], T], *, as_text: bool = False) -> T:
        """`parse` is given the answer's JSON, or its text."""

        def read(response: httpx.Response) -> T:
            return parse(response.text if as_text else response.json())

        for attempt in range(self._settings.server_retries):
            try:
                return await self._ask_once(path, body, read)
            except Failure as failure:
                if failure.is_final:
                    raise
                pause = max(failure.pause, FIRST_PAUSE_SECONDS * 2 ** min(attempt, 16))
            await asyncio.sleep(min(pause, LONGEST_PAUSE_SECONDS))
        return await self._ask_once(path, body, read)

    async def _ask_once(self, path: str, body: Any, read: Callable[[httpx.Response], T]) -> T:
        seconds = self._settings.server_timeout if body else min(self._settings.server_timeout, SECONDS_FOR_A_LIST)
        try:
            async with asyncio.timeout(seconds):
                response = await self._client.request("POST" if body else "GET", path, json=body)
        except TimeoutError:
            limit = "--server-timeout " if seconds == self._settings.server_timeout else ""
            raise Failure(f"no answer within {limit}{seconds:g} s") from None
        except httpx.RequestError as error:
            raise Failure(self.redacted(f"{type(error).__name__} {error}")) from None
        if response.status_code in (401, 403):
            raise UserError(f"{self.url} refuses access. Put its key in {API_KEY_VARIABLE}.")
        if not response.is_success:
            pause = response.headers.get("Retry-After", "")
            reason = self.redacted(f"HTTP {response.status_code} {response.text}")
            raise Failure(reason, response.status_code, float(pause) if pause.isdecimal() else 0.0)
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return read(response)
        raise Failure(self.redacted(f"an unusable answer, {response.text}"))

    def redacted(self, text: str) -> str:
        """One short printable line without the key, which servers may quote."""
        text = text.replace(self._api_key, "***") if self._api_key else text
        return "".join(filter(str.isprintable, " ".join(text[:300].split())))
