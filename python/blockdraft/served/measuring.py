"""Has a server write the replies, and reads its counts of them."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from blockdraft.console import ProgressBar
from blockdraft.data.prompts import Prompt, with_follow_ups
from blockdraft.data.rows import NoReply, Reply
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.data.writing.server import Server, first_model
from blockdraft.errors import UserError
from blockdraft.served.meters import METERS, Counts, VllmMeter
from blockdraft.settings import ServerSettings


@dataclass(frozen=True)
class Served:
    engine: str
    version: str | None
    prompts: list[Prompt]  # with the turns that waited for a reply
    replies: list[Reply]
    counts: Counts


def measure(
    settings: ServerSettings, tokenizer: Tokenizer, prompts: list[Prompt], seed: int, progress: ProgressBar
) -> Served:
    name = settings.server_model or first_model(settings)
    with closing(Server(settings.servers[0], name, settings, tokenizer, seed)) as server:
        prompts = with_follow_ups(prompts, partial(_ask_all, server, partial(progress, "Answering earlier turns")))
        tokens = [prompt.tokens for prompt in prompts]
        meter = METERS.get(str(server.model().get("owned_by")), VllmMeter)(settings, name, min(tokens, key=len))
        server.on_answer = meter.add
        replies = _ask_all(server, partial(progress, "Writing replies"), tokens)
    if all(len(reply.tokens) < 2 for reply in replies):
        raise UserError("Every reply ended with its first token, so nothing was drafted. Raise --max-new-tokens.")
    return Served(meter.engine, meter.version(), prompts, replies, meter.read())


def _ask_all(server: Server, report: Callable[[int, int], None], prompts: list[list[int]]) -> list[Reply]:
    """A request that fails may have been counted in part, so it ends the measurement."""
    replies: dict[int, Reply] = {}
    while len(replies) < len(prompts):
        sent = len(replies) + server.pending
        for index in range(sent, min(sent + server.wanted, len(prompts))):
            server.add(index, prompts[index], index)
        for index, reply in server.step().items():
            if isinstance(reply, NoReply):
                raise UserError(
                    f"For prompt {index + 1}, of {len(prompts[index]):,} tokens, {reply}. Check that the server is up, "
                    "and that --max-length is within its context."
                )
            replies[index] = reply
        report(len(replies), len(prompts))
    return [replies[index] for index in range(len(prompts))]
