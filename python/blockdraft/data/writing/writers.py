"""The threads that answer the queue's prompts: one for each target or server, and one for all other processes."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blockdraft.data.rows import NoReply, Reply
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.data.writing.ranks import Ranks, follow, relay
from blockdraft.data.writing.reply_queue import Answers, ReplyQueue, Writer
from blockdraft.errors import UserError
from blockdraft.settings import Compute, ReplySettings

if TYPE_CHECKING:
    from blockdraft._engine import Backend, Target

NOT_FINITE = "it makes the target's states infinite or NaN"


class Writers:
    """Nothing is loaded or contacted before `start`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: ReplySettings,
        compute: Compute,
        devices: Sequence[str] = (),
        ranks: Ranks | None = None,
        drafter: Path | None = None,
        stage_layers: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        """Servers take the place of devices, and of the other processes. Every one of `ranks` must make this call.

        With the folder of a `drafter`, a device speculates whenever that is measured to pay. A target on devices
        joined by + is cut as `stage_layers` says for that name, or else by their free memory.
        """
        self._drafter, self._stage_layers = drafter, stage_layers or {}
        self.targets: list[Target] = []  # of the devices that are done, for a run to train with
        self.tokenizer, self.settings, self.compute = tokenizer, settings, compute
        self._own = [Writer(name) for name in settings.servers or devices or [compute.device or ""]]
        self._ranks = ranks if ranks and ranks.size > 1 and not settings.servers else None
        self._devices_by_rank = self._ranks.gather(",".join(each.name for each in self._own)) if self._ranks else []
        others = range(1, self._ranks.size) if self._ranks and self._ranks.rank == 0 else range(0)
        self._others = [Writer(f"rank {rank}") for rank in others]
        self.all = self._own + self._others
        self._queue: ReplyQueue | None = None
        self._threads: list[threading.Thread] = []

    @property
    def tokens(self) -> int:
        return sum(writer.tokens for writer in self.all)

    @property
    def seconds(self) -> float:
        return max(writer.seconds for writer in self.all)

    def describe(self) -> list[dict[str, Any]]:
        """For --json."""
        places: list[dict[str, Any]] = [
            {"server" if self.settings.servers else "device": writer.name} for writer in self._own
        ]
        places += [{"device": devices, "rank": rank} for rank, devices in enumerate(self._devices_by_rank) if rank]
        return [place | {"replies": each.replies} for place, each in zip(places, self.all, strict=True)]

    def start(self, keep: Callable[[dict[int, Reply]], None], model: str = "") -> ReplyQueue:
        """`model` is the target's name on the servers."""
        engine_settings = self.settings.for_engine(self.tokenizer.stop_tokens, self.compute.seed)
        backends = {} if self.settings.servers else self._backends()
        all_loaded = threading.Barrier(len(self._own))
        queue = self._queue = ReplyQueue(self.all, keep)
        for writer in self._own:
            if self.settings.servers:
                self._spawn(queue, partial(self._ask_server, queue, writer, model))
            else:
                self._spawn(
                    queue, partial(self._run_engine, queue, writer, backends[writer], engine_settings, all_loaded)
                )
        if self._ranks and self._others:
            self._spawn(queue, partial(relay, self._ranks, queue, self._others))
        return queue

    def follow(self) -> None:
        """Under torchrun, on any process but the first: answers the first's prompts until it closes its writers."""
        with closing(self):
            if self._ranks:
                follow(self._ranks, self._own, lambda: self.start(keep=lambda replies: None))

    def close(self) -> None:
        """Frees the caches, and lets the other processes go on."""
        if self._queue:
            self._queue.close()
        elif self._ranks and self._others:
            self._ranks.gather(None)
        for thread in self._threads:
            thread.join()

    def _backends(self) -> dict[Writer, list["Backend"]]:
        from blockdraft.devices import backends_of

        return {writer: backends_of(writer.name, self.compute) for writer in self._own}

    def _spawn(self, queue: ReplyQueue, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                queue.fail(error)

        self._threads.append(threading.Thread(target=run, daemon=True))
        self._threads[-1].start()

    def _run_engine(
        self,
        queue: ReplyQueue,
        writer: Writer,
        backends: list["Backend"],
        settings: dict[str, Any],
        all_loaded: threading.Barrier,
    ) -> None:
        from blockdraft.engine import engine

        def report(task: str, done: int, total: int) -> None:
            if queue.is_closed:
                raise CancelledError
            writer.loading = (task, done, total)

        try:
            try:
                layers = self._stage_layers.get(writer.name, ())
                target = engine.Target(self.tokenizer.folder, backends, layers, progress=report)
                drafter = engine.Drafter(self._drafter, target) if self._drafter else None
            finally:
                all_loaded.wait()  # loading frees memory on every GPU, which would break another writer's capture
            batch = engine.ReplyBatch(target, settings, drafter)
            writer.loading, loaded = None, time.monotonic()
            with ThreadPoolExecutor(1) as journalling:  # so that the device does not wait for the disk
                while not queue.is_closed:
                    for request in queue.take(writer, batch.wanted, wait=not batch.pending):
                        batch.add(request.key, request.prompt, request.draw)
                    if batch.pending and (ended := batch.step()):
                        answers: Answers = {
                            key: Reply(tokens, cut_off) if tokens else NoReply(NOT_FINITE)
                            for key, tokens, cut_off in ended
                        }
                        journalling.submit(queue.finish, writer, answers)
                    writer.tokens, writer.seconds = batch.tokens_written, time.monotonic() - loaded
            self.targets.append(target)
        except (UserError, RuntimeError, MemoryError) as error:
            # Its traceback would keep the target in the device's memory.
            queue.retire(writer, error.with_traceback(None), str(error).partition("\n")[0])

    def _ask_server(self, queue: ReplyQueue, writer: Writer, model: str) -> None:
        from blockdraft.data.writing.connection import ServerDown
        from blockdraft.data.writing.server import Server

        with closing(Server(writer.name, model, self.settings, self.tokenizer, self.compute.seed)) as server:
            try:
                while not queue.is_closed:
                    for request in queue.take(writer, server.wanted, wait=not server.pending):
                        server.add(request.key, request.prompt, request.draw)
                    if server.pending and (answers := server.step()):
                        writer.tokens += sum(len(each.tokens) for each in answers.values() if isinstance(each, Reply))
                        queue.finish(writer, answers)
            except ServerDown as error:
                queue.retire(writer, error, error.cause)
