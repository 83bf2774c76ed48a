"""Decoding with a drafter, and measuring how well it drafts."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from blockdraft.console import ProgressBar, say, warn
from blockdraft.data.prompts import read_prompts, with_follow_ups
from blockdraft.data.rows import Reply
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.drafters import open_drafter
from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.hub import TargetName, model_folder, with_adapter
from blockdraft.settings import Compute, DataSettings, SamplingSettings, TemplateSettings
from blockdraft.settings.schema import SomeGroup, refuse_unknown, require_at_least, take_group
from blockdraft.streaming import TextStream

CHAIN = 0
DEFAULT_TREE_BUDGETS = (15, 31, 63, 127, 255)
DEFAULT_PROMPTS_PER_SOURCE = 1000


@dataclass(frozen=True)
class Generation:
    tokens: list[int]
    """The new ids, with the stop token if one came."""
    text: str | None
    """None if the target has no tokenizer."""
    cut_off: bool
    round_lengths: list[int]
    """The tokens that each pass of the target added. The first token comes from the prefill, and is in none."""
    seconds: float
    """The time that those rounds took."""

    @property
    def rounds(self) -> int:
        return len(self.round_lengths)

    @property
    def acceptance_length(self) -> float | None:
        return sum(self.round_lengths) / self.rounds if self.rounds else None

    @property
    def tokens_per_second(self) -> float | None:
        return sum(self.round_lengths) / self.seconds if self.rounds else None


def generate(
    target: TargetName,
    prompt: str | Sequence[int],
    *,
    drafter: str | Path | None = None,
    tree_budget: int = CHAIN,
    system: str | None = None,
    on_text: Callable[[str], None] | None = None,
    **settings: Any,
) -> Generation:
    """Replies to a user's message, or continues token ids. `on_text` is given the text as it is decoded.

    `settings` are the command's other flags, such as `temperature` and `device`.
    """
    target = with_adapter(target, settings.pop("adapter", None))
    template, sampling, compute = _take_groups(TemplateSettings, settings)
    engine.check_tree_budget(tree_budget)
    if system is not None and not isinstance(prompt, str):
        raise UserError("--system goes with --prompt, and not with --tokens.")
    if tree_budget != CHAIN and drafter is None:
        raise UserError("--tree-budget needs a drafter. Name one with --drafter.")
    tokenizer = Tokenizer(model_folder(target, weights=False), template)
    tokens = tokenizer.prompt(prompt, system) if isinstance(prompt, str) else _checked_ids(prompt, tokenizer)
    _warn_of_long_prompts([tokens], tokenizer.folder)
    stream = TextStream(tokenizer, on_text) if tokenizer.exists else None
    request = sampling.for_engine(tokenizer.stop_tokens, compute.seed)
    with ProgressBar() as progress:
        models = _load(target, drafter, compute, progress)
    decoded = engine.decode(*models, tree_budget, tokens, request, stream.add if stream else lambda _: None)
    return Generation(text=stream.finish() if stream else None, **decoded)


def evaluate(
    target: TargetName,
    drafter: str | Path,
    *,
    tree_budgets: Sequence[int] = (),
    timed_prompts: int = 0,
    **settings: Any,
) -> dict[str, Any]:
    """Acceptance lengths on the target's own replies to the data's prompts; docs/decoding.md lists the keys.

    The headline figures are those of the first of `tree_budgets`. With none they are the chain's, and a range of
    budgets is measured beside it. `timed_prompts` of the prompts are also really decoded, to measure the speed-up.
    `settings` are the command's other flags, `data` among them.
    """
    target = with_adapter(target, settings.pop("adapter", None))
    data, sampling, compute = _take_groups(DataSettings, settings)
    for budget in tree_budgets:
        engine.check_tree_budget(budget)
    require_at_least(0, speed_prompts=timed_prompts)
    tokenizer = Tokenizer(model_folder(target, weights=False), data)
    limit = None if data.max_rows or data.sample else DEFAULT_PROMPTS_PER_SOURCE
    prompts = read_prompts(tokenizer.folder, data, limit, seed=compute.seed)
    if limit and (len(prompts) >= limit or data.selects):
        say(f"Of each source, at most {limit:,} records or about as many turns are used; --max-rows changes that.")
    _warn_of_long_prompts([prompt.tokens for prompt in prompts], tokenizer.folder)
    request = sampling.for_engine(tokenizer.stop_tokens, compute.seed)
    with ProgressBar() as progress:
        model, draft_model = _load(target, drafter, compute, progress)
        assert draft_model is not None
        prompts = with_follow_ups(prompts, partial(_answer, model, request, progress))
        result = engine.evaluate(
            model,
            draft_model,
            [prompt.tokens for prompt in prompts],
            [prompt.source for prompt in prompts],
            request,
            list(tree_budgets or DEFAULT_TREE_BUDGETS),
            min(timed_prompts, len(prompts)),
            progress,
        )
    headline = tree_budgets[0] if tree_budgets else CHAIN
    return {**next(method for method in result["methods"] if method["tree_budget"] == headline), **result}


def _answer(
    model: engine.Target, request: dict[str, Any], progress: ProgressBar, prompts: list[list[int]]
) -> list[Reply]:
    replies: dict[int, Reply] = {}

    def keep(index: int, tokens: Sequence[int], cut_off: bool) -> None:
        replies[index] = Reply(list(tokens), cut_off)
        progress("Answering earlier turns", len(replies), len(prompts))

    engine.generate_replies(model, prompts, range(len(prompts)), request, keep)
    return [replies[index] for index in range(len(prompts))]


def _take_groups(first: type[SomeGroup], settings: dict[str, Any]) -> tuple[SomeGroup, SamplingSettings, Compute]:
    groups = take_group(first, settings), take_group(SamplingSettings, settings), take_group(Compute, settings)
    refuse_unknown(settings)
    return groups


def _checked_ids(tokens: Sequence[int], tokenizer: Tokenizer) -> list[int]:
    for token in tokens:
        if not 0 <= token < tokenizer.vocabulary_size:
            raise UserError(
                f"The token id {token} is outside the target's vocabulary of 0 to {tokenizer.vocabulary_size - 1}."
            )
    return list(tokens)


def _warn_of_long_prompts(prompts: list[list[int]], target: Path) -> None:
    longest, limit = max(map(len, prompts)), engine.target_config(target)["max_positions"]
    if longest >= limit:
        warn(f"A prompt has {longest:,} tokens, and the target was made for {limit:,}. Its reply may be nonsense.")


def _load(
    target: TargetName, drafter: str | Path | None, compute: Compute, progress: ProgressBar
) -> tuple[engine.Target, engine.Drafter | None]:
    """A drafter that does not fit is refused before the target's weights are fetched."""
    backend = compute.backend()
    with nullcontext() if drafter is None else open_drafter(drafter, target) as folder:
        if folder:
            engine.require_drafter_fits(folder, model_folder(target, weights=False))
        loaded = engine.Target(model_folder(target), backend, progress=progress)
        return loaded, engine.Drafter(folder, loaded) if folder else None
