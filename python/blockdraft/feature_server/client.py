"""Shares the engine's requests among the feature servers. src/features/server/client.h describes what it calls."""

import asyncio
import itertools
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

from blockdraft.console import warn
from blockdraft.data.writing.connection import Failure
from blockdraft.data.writing.dialects import Request
from blockdraft.errors import UserError
from blockdraft.feature_server.requests import FeatureServer, States
from blockdraft.settings import FeatureServers, ServerSettings

SECONDS_TO_CLOSE = 15.0

T = TypeVar("T")


class Client:
    """Any thread may call it. The requests run on a thread of its own, and nothing is sent before `connect`."""

    def __init__(self, features: FeatureServers, settings: ServerSettings, stall_timeout: float) -> None:
        urls = features.feature_server
        self._settings, self._final_state = settings, features.server_final_state
        self._seconds_for_states = stall_timeout / 3  # which leaves another server the time to answer
        self._all = [FeatureServer(url, settings) for url in urls]
        self._working = list(self._all)
        self._failure = ""  # of the last server that was given up
        self._in_flight: Counter[FeatureServer] = Counter()
        self._room = asyncio.Semaphore(settings.server_requests * len(urls))
        self._numbers = itertools.count()
        self._requests: dict[int, Future[Any]] = {}
        self._is_closing = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def connect(self) -> None:
        for server in self._all:
            asyncio.run_coroutine_threadsafe(server.connect(), self._loop).result()

    def close(self) -> None:
        """Waits for the requests that have been sent, as only their answers name the files to delete."""
        self._is_closing = True
        try:
            asyncio.run_coroutine_threadsafe(self._finish(), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._requests.clear()  # an error's traceback would keep the engine's run alive, which keeps this

    def servers(self) -> int:
        return len(self._all)

    def longest_row(self) -> int:
        return min(server.context for server in self._all) - 1

    def gives_final_state(self) -> bool:
        return self._final_state

    def request(self, row: list[int], probed: int | None = None) -> int:
        async def ask(server: FeatureServer) -> States:
            try:
                async with asyncio.timeout(self._seconds_for_states):
                    return await server.states(row, is_probe=probed is not None)
            except TimeoutError:
                raise Failure(f"no states within {self._seconds_for_states:g} s, a third of --stall-timeout") from None

        return self._start(self._share(ask, self._working if probed is None else [self._all[probed]]))

    def wait(self, number: int) -> States:
        states: States = self._requests[number].result()
        return states

    def discard(self, number: int) -> None:
        states: States = self._requests.pop(number).result()
        for server in self._all:
            server.delete(states.file)

    def request_reply(
        self, prompt: list[int], key: int, limit: int, stops: list[int], temperature: float, top_k: int, top_p: float
    ) -> int:
        sampling = replace(self._settings, temperature=temperature, top_k=top_k, top_p=top_p)
        request = Request("", prompt, limit, stops, key % 2**31, sampling)
        return self._start(self._share(lambda server: server.reply(request), self._working))

    def wait_for_reply(self, number: int) -> tuple[list[int], bool]:
        reply: tuple[list[int], bool] = self._requests.pop(number).result()
        return reply

    def _start(self, work: Coroutine[Any, Any, Any]) -> int:
        number = next(self._numbers)
        self._requests[number] = asyncio.run_coroutine_threadsafe(work, self._loop)
        return number

    async def _share(self, ask: Callable[[FeatureServer], Awaitable[T]], among: list[FeatureServer]) -> T:
        """Asks the least busy server. One that has used up its retries is given up, and the others take its work."""
        async with self._room:
            while not self._is_closing and (working := [each for each in among if each in self._working]):
                server = min(working, key=lambda each: self._in_flight[each])
                self._in_flight[server] += 1
                try:
                    return await ask(server)
                except Failure as failure:
                    self._give_up(server, failure)
                finally:
                    self._in_flight[server] -= 1
        raise UserError(f"{self._failure} Run the same command again when it is back.")

    def _give_up(self, server: FeatureServer, failure: Failure) -> None:
        if server in self._working:
            self._working.remove(server)
            self._failure = f"The feature server {server.url} has failed: {failure}."
            if self._working:
                warn(f"{self._failure} The run goes on without it.")

    async def _finish(self) -> None:
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(tasks, timeout=SECONDS_TO_CLOSE if self._working else 0)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        for server in self._all:
            await server.close()
