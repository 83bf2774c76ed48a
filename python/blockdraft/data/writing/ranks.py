"""Replies under torchrun. The first process reads the data and keeps the journal, and sends prompts to the others.

They go in rounds of two messages: the first process hands out prompts, and then each of the others reports.
"""

from collections.abc import Callable
from typing import Any, Protocol

from blockdraft.data.rows import NoReply, Reply
from blockdraft.data.writing.reply_queue import ReplyQueue, Request, Writer
from blockdraft.errors import UserError

SECONDS_IN_A_ROUND = 0.05
# Every process receives every message, so they are kept small.
PROMPTS_IN_A_ROUND = 32
# Beyond what a process has room for, to fill the places that become free during a round.
PROMPTS_IN_RESERVE = 8


class Ranks(Protocol):
    rank: int
    size: int

    def gather(self, value: Any = None) -> list[Any]: ...

    def broadcast(self, content: bytearray) -> None: ...


def relay(ranks: Ranks, queue: ReplyQueue, others: list[Writer]) -> None:
    """On the first process, until the queue is closed."""
    rooms = dict.fromkeys(others, 0)
    while not queue.is_closed:
        taken = [queue.take(writer, rooms[writer]) if rooms.get(writer) else [] for writer in others]
        ranks.gather([[(each.position, each.key, each.prompt, each.draw) for each in own] for own in taken])
        for writer, report in zip(others, ranks.gather()[1:], strict=True):
            if "error" not in report:
                rooms[writer], writer.tokens = report["room"], report["tokens"]
                queue.finish(writer, {key: _answer_from_json(answer) for key, answer in report["answers"]})
            elif rooms.pop(writer, None) is not None:
                queue.retire(writer, UserError(report["error"]), report["error"])
    ranks.gather(None)


def follow(ranks: Ranks, writers: list[Writer], start: Callable[[], ReplyQueue]) -> None:
    """On each of the other processes, until the first has all its replies. `start` starts the `writers`."""
    queue = None
    while (handed_out := ranks.gather()[0]) is not None:
        queue = queue or start()
        queue.put([Request(*each) for each in handed_out[ranks.rank - 1]])
        try:
            answers = queue.collect(SECONDS_IN_A_ROUND)
        except (UserError, RuntimeError, MemoryError) as error:
            ranks.gather({"error": str(error).partition("\n")[0]})
            continue
        room = sum(writer.room + PROMPTS_IN_RESERVE for writer in writers if writer.has_asked) - queue.waiting
        tokens = sum(writer.tokens for writer in writers)
        sent = [(key, _answer_to_json(answer)) for key, answer in answers.items()]
        ranks.gather({"answers": sent, "room": min(max(room, 0), PROMPTS_IN_A_ROUND), "tokens": tokens})


def _answer_to_json(answer: Reply | NoReply) -> Reply | str:
    return str(answer) if isinstance(answer, NoReply) else answer


def _answer_from_json(value: list[Any] | str) -> Reply | NoReply:
    return NoReply(value) if isinstance(value, str) else Reply(*value)
