"""Decoding with a drafter, and measuring how well it drafts."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from blockdraft.console import ProgressBar, say, warn
from blockdraft.data.prompts import Prompt, read_prompts, with_follow_ups
from blockdraft.data.rows import Reply
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.devices import backends_for_one_target
from blockdraft.drafters import open_drafter
from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.export import diagnose
from blockdraft.export.launch import lines_for_drafts
from blockdraft.export.stored import StoredDrafter, Target
from blockdraft.hub import TargetName, model_folder, with_adapter
from blockdraft.served.advice import advise, loads_to_time, recommend
from blockdraft.served.comparison import compare
from blockdraft.served.measuring import measure
from blockdraft.settings import Compute, DataSettings, SamplingSettings, ServerSettings, TemplateSettings
from blockdraft.settings.schema import SomeGroup, refuse_unknown, require_at_least, take_group
from blockdraft.streaming import TextStream

CHAIN = 0
DEFAULT_TREE_BUDGETS = (15, 31, 63, 127, 255)
DEFAULT_PROMPTS_PER_SOURCE = 1000

_Sampling = TypeVar("_Sampling", bound=SamplingSettings)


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
    target_devices: str | Sequence[str] | None = None,
    **settings: Any,
) -> Generation:
    """Replies to a user's message, or continues token ids. `on_text` is given the text as it is decoded.

    `settings` are the command's other flags, such as `temperature` and `device`.
    """
    target = with_adapter(target, settings.pop("adapter", None))
    template, sampling, compute = _take_groups(TemplateSettings, SamplingSettings, settings)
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
    backends = backends_for_one_target(tokenizer.folder, target_devices, compute)
    with ProgressBar() as progress, _open_drafters([] if drafter is None else [drafter], target) as folders:
        model = engine.Target(model_folder(target), backends, progress=progress)
        draft_model = engine.Drafter(folders[0], model) if folders else None
    decoded = engine.decode(model, draft_model, tree_budget, tokens, request, stream.add if stream else lambda _: None)
    return Generation(text=stream.finish() if stream else None, **decoded)


def evaluate(
    target: TargetName,
    drafter: str | Path | Sequence[str | Path],
    *,
    tree_budgets: Sequence[int] = (),
    timed_prompts: int = 0,
    concurrency: int | Sequence[int] = (),
    target_devices: str | Sequence[str] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Acceptance lengths on the target's own replies to the data's prompts; docs/decoding.md lists the keys.

    The headline figures are those of the first of `tree_budgets`. With none they are the chain's, and a range of
    budgets is measured beside it. `timed_prompts` of the prompts are also really decoded, to measure the speed-up.
    Batches of each `concurrency` are timed, to advise a number of drafts. Several drafters are compared on the same
    replies, and the headline is the last one's. `settings` are the command's other flags, such as `data` and `server`.
    """
    target = with_adapter(target, settings.pop("adapter", None))
    data, sampling, compute = _take_groups(DataSettings, ServerSettings, settings)
    names = [drafter] if isinstance(drafter, str | os.PathLike) else list(drafter)
    if not names:
        raise UserError("There is nothing to measure. Name a drafter with --drafter.")
    if len(sampling.servers) > 1:
        raise UserError("`eval` measures one server at a time. Give --server once.")
    if sampling.server_model and not sampling.servers:
        raise UserError("--server-model names a model on a server. Give its URL with --server.")
    for budget in tree_budgets:
        engine.check_tree_budget(budget)
    require_at_least(0, speed_prompts=timed_prompts)
    loads = loads_to_time(concurrency)
    tokenizer = Tokenizer(model_folder(target, weights=False), data)
    prompts = _prompts_to_measure(tokenizer, data, compute.seed)
    request = sampling.for_engine(tokenizer.stop_tokens, compute.seed)
    backends = backends_for_one_target(tokenizer.folder, target_devices, compute)
    with ProgressBar() as progress, _open_drafters(names, target) as folders:
        served = measure(sampling, tokenizer, prompts, compute.seed, progress) if sampling.servers else None
        model = engine.Target(weights := model_folder(target), backends, progress=progress)
        prompts = served.prompts if served else with_follow_ups(prompts, partial(_answer, model, request, progress))
        results = engine.evaluate(
            model,
            weights,
            folders,
            [prompt.tokens for prompt in prompts],
            [prompt.source for prompt in prompts],
            served.replies if served else [],
            request,
            list(tree_budgets or DEFAULT_TREE_BUDGETS),
            min(timed_prompts, len(prompts)),
            served.counts.drafts if served else 0,
            loads,
            progress,
        )
        drafters = _with_headlines(results, list(map(str, names)), tree_budgets[0] if tree_budgets else CHAIN)
        recommendation = {"recommendation": _advise(drafters, folders, target)} if loads else {}
        result = {**drafters[-1], "drafters": drafters, **recommendation}
        if served:
            diagnosis = diagnose(target, folders[-1], engine=served.engine)
            result["server"] = compare(served, result, diagnosis, sampling.temperature)
    return result


def _prompts_to_measure(tokenizer: Tokenizer, data: DataSettings, seed: int) -> list[Prompt]:
    limit = None if data.max_rows or data.sample else DEFAULT_PROMPTS_PER_SOURCE
    prompts = read_prompts(tokenizer.folder, data, limit, seed=seed)
    if limit and (len(prompts) >= limit or data.selects):
        say(f"Of each source, at most {limit:,} records or about as many turns are used; --max-rows changes that.")
    _warn_of_long_prompts([prompt.tokens for prompt in prompts], tokenizer.folder)
    return prompts


def _with_headlines(results: list[dict[str, Any]], names: list[str], budget: int) -> list[dict[str, Any]]:
    """Each gains its name, the names of those that it is compared with, and the figures of one method."""
    drafters = []
    for name, result in zip(names, results, strict=True):
        headline = next(method for method in result["methods"] if method["tree_budget"] == budget)
        gains = [{"drafter": other, **gain} for other, gain in zip(names, result["gain_over_drafters"], strict=False)]
        drafters.append({"drafter": name, **headline, **result, "gain_over_drafters": gains})
    return drafters


def _advise(drafters: list[dict[str, Any]], folders: list[Path], target: TargetName) -> dict[str, Any]:
    """Turns each drafter's times into its `advice`, and returns the recommendation that follows from all of them."""
    found = Target.find(target)
    for drafter, folder in zip(drafters, folders, strict=True):
        launch = partial(lines_for_drafts, StoredDrafter(folder, found), drafter["drafter"])
        drafter["advice"] = advise(drafter["by_block_size"], drafter.pop("batch_speed"), launch)
    return recommend(drafters, found)


def _answer(
    model: engine.Target, request: dict[str, Any], progress: ProgressBar, prompts: list[list[int]]
) -> list[Reply]:
    replies: dict[int, Reply] = {}

    def keep(index: int, tokens: Sequence[int], cut_off: bool) -> None:
        replies[index] = Reply(list(tokens), cut_off)
        progress("Answering earlier turns", len(replies), len(prompts))

    engine.generate_replies(model, prompts, range(len(prompts)), request, keep)
    return [replies[index] for index in range(len(prompts))]


def _take_groups(
    text: type[SomeGroup], sampling: type[_Sampling], settings: dict[str, Any]
) -> tuple[SomeGroup, _Sampling, Compute]:
    groups = take_group(text, settings), take_group(sampling, settings), take_group(Compute, settings)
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


@contextmanager
def _open_drafters(names: Sequence[str | Path], target: TargetName) -> Iterator[list[Path]]:
    """One that does not fit is refused before the target's weights are fetched."""
    with ExitStack() as opened:
        folders = [opened.enter_context(open_drafter(name, target)) for name in names]
        for folder in folders:
            engine.require_drafter_fits(folder, model_folder(target, weights=False))
        yield folders
