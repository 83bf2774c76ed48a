"""The prompts that wait for a reply, and which writer has each. Any thread may call any method."""

import heapq
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from blockdraft.console import warn
from blockdraft.data.rows import NoReply, Reply

# For each request's key, what came of it.
Answers = dict[int, Reply | NoReply]


@dataclass(order=True)
class Request:
    position: int  # of its conversation. The earliest goes first, because the rows behind it wait in memory.
    key: int
    prompt: list[int] = field(compare=False)
    draw: int = field(compare=False)
    failures: dict["Writer", NoReply] = field(compare=False, default_factory=dict)


@dataclass(eq=False)
class Writer:
    """The queue's record of a device, a server or another process."""

    name: str
    replies: int = 0
    tokens: int = 0  # those of unfinished replies too
    seconds: float = 0  # that a device has spent since it loaded the target
    room: int = 0  # for more prompts, when it last took some
    loading: tuple[str, int, int] | None = None  # its progress, while it loads the target
    has_asked: bool = False
    held: dict[int, Request] = field(default_factory=dict)


class ReplyQueue:
    def __init__(self, writers: list[Writer], keep: Callable[[dict[int, Reply]], None]) -> None:
        """`keep` is given replies on their writer's thread, before `collect` returns them."""
        self.is_closed = False
        self._live, self._keep = list(writers), keep
        self._waiting: list[Request] = []
        self._failed: list[Request] = []  # on some writers, and not yet tried by all
        self._answers: Answers = {}
        self._error: BaseException | None = None
        self._changed = threading.Condition()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def put(self, requests: list[Request]) -> None:
        with self._changed:
            for request in requests:
                heapq.heappush(self._waiting, request)
            self._changed.notify_all()

    def take(self, writer: Writer, room: int, *, wait: bool = False) -> list[Request]:
        """At most `room`. With `wait`, it returns none only once the queue is closed."""
        with self._changed:
            while True:
                taken = [request for request in self._failed if writer not in request.failures][:room]
                self._failed = [request for request in self._failed if request not in taken]
                taken += [heapq.heappop(self._waiting) for _ in range(min(room - len(taken), self._share(writer)))]
                writer.held |= {request.key: request for request in taken}
                writer.room = room - len(taken)
                if taken or not writer.has_asked:
                    writer.has_asked = True
                    self._changed.notify_all()  # the others' shares have changed
                if taken or not wait or self.is_closed:
                    return taken
                self._changed.wait()

    def finish(self, writer: Writer, answers: Answers) -> None:
        """A request that failed goes to the other writers, so one that is about to go down loses no reply."""
        replies = {key: answer for key, answer in answers.items() if isinstance(answer, Reply)}
        try:
            if replies:
                self._keep(replies)
        except Exception as error:
            self.fail(error)
            return
        with self._changed:
            for key, answer in answers.items():
                request = writer.held.pop(key)
                if isinstance(answer, NoReply):
                    request.failures[writer] = answer
                    self._failed.append(request)
            writer.replies += len(replies)
            self._answers |= replies
            self._give_up_on_failed()

    def retire(self, writer: Writer, error: Exception, cause: str) -> None:
        """Its requests go to the others. If it was the last, `collect` raises the error."""
        with self._changed:
            self._live.remove(writer)
            if not self._live:
                self.fail(error)
                return
            self.put(list(writer.held.values()))
            writer.held, writer.room, writer.loading = {}, 0, None
            self._give_up_on_failed()
        if not self.is_closed:
            warn(f"Going on without {writer.name}: {cause}")

    def fail(self, error: BaseException) -> None:
        """Stops every writer, and has `collect` raise the error."""
        with self._changed:
            self._error = self._error or error
            self.close()

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()

    def collect(self, seconds: float) -> Answers:
        """Those that came since the last call. It waits this long for the first."""
        with self._changed:
            self._changed.wait_for(lambda: self._answers or self._error, seconds)
            if self._error:
                raise self._error
            answers, self._answers = self._answers, {}
            return answers

    def _share(self, writer: Writer) -> int:
        """How many it may take: up to an even part of all unfinished requests, and not the last few that writers
        which are still starting will want."""
        unfinished = len(self._waiting) + sum(len(each.held) for each in self._live)
        even = -(-unfinished // len(self._live)) - len(writer.held)
        spare = len(self._waiting) - sum(not each.has_asked for each in self._live if each is not writer)
        return min(len(self._waiting), max(min(even, spare), not writer.has_asked))

    def _give_up_on_failed(self) -> None:
        for request in self._failed:
            if all(writer in request.failures for writer in self._live):
                self._answers[request.key] = request.failures[self._live[0]]
        self._failed = [request for request in self._failed if request.key not in self._answers]
        self._changed.notify_all()
