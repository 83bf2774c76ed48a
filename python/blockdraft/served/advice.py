"""How many tokens to draft at each load, from the acceptance lengths of the replay and the times of real batches."""

from collections.abc import Callable, Iterable
from typing import Any

from blockdraft.export.launch import launch_notes, older_vllm_notes
from blockdraft.export.stored import Target
from blockdraft.settings.schema import Range

Result = dict[str, Any]
Launch = Callable[[int], dict[str, str]]  # each engine's command, for a number of drafts

CONCURRENCY = Range(1, 1024)


def loads_to_time(concurrency: int | Iterable[int]) -> list[int]:
    loads = [concurrency] if isinstance(concurrency, int) else list(concurrency)
    for load in loads:
        CONCURRENCY.check("concurrency", load)
    return sorted(set(loads))


def advise(by_block_size: list[Result], batch_speed: Result, launch: Launch) -> list[Result]:
    """For each load. A batch runs only a few rounds, so its acceptance length is taken from all the replies."""
    lengths = {0: 1.0} | {size["drafts"]: size["acceptance_length"] for size in by_block_size}
    times: dict[int, dict[int, float | None]] = {}
    for timing in batch_speed["rounds"]:
        times.setdefault(timing["concurrency"], {})[timing["drafts"]] = timing["round_ms"]
    advice = []
    for load, round_ms in times.items():
        rates = {drafts: 1e3 * load * lengths[drafts] / ms for drafts, ms in round_ms.items() if ms and round_ms[0]}
        speed_ups = {drafts: rate / rates[0] for drafts, rate in rates.items()}
        best = max(sorted(rates), key=rates.__getitem__, default=None)  # of equals, the fewest drafts
        options = [
            {
                "drafts": drafts,
                "round_ms": ms,
                "tokens_per_second": rates.get(drafts),
                "speed_up": speed_ups.get(drafts),
            }
            for drafts, ms in sorted(round_ms.items())
        ]
        advice.append(
            {
                "concurrency": load,
                "num_speculative_tokens": best,
                "speed_up": None if best is None else speed_ups[best],
                "launch": {} if best is None else launch(best),
                "device": batch_speed["device"],
                "by_drafts": options,
            }
        )
    return advice


def recommend(drafters: list[Result], target: Target) -> Result:
    """The drafter that is fastest at the highest load, where speculation can cost the most, or else at the next."""
    chosen = max(reversed(drafters), key=lambda each: [load["speed_up"] or 0 for load in reversed(each["advice"])])
    timed = [load for load in chosen["advice"] if load["speed_up"]]
    launch, notes = timed[-1]["launch"] if timed else {}, list(_free_alternatives(chosen))
    if timed:
        notes += launch_notes(target, launch) + older_vllm_notes(launch, timed[-1]["num_speculative_tokens"])
    return {
        "drafter": chosen["drafter"],
        "concurrency": timed[-1]["concurrency"] if timed else None,
        "sentence": _sentence(chosen["drafter"], timed),
        "launch": launch,
        "notes": notes,
    }


def _sentence(drafter: str, timed: list[Result]) -> str:
    if not timed:
        return "No batch fits in the device's memory, so give a lower --concurrency."
    opening = f"Timed in blockdraft's own engine on {timed[0]['device']}, {drafter}"
    if not any(load["num_speculative_tokens"] for load in timed):
        return f"{opening} does not pay at {_listed([_requests(load) for load in timed])}, so serve without it."
    choices = [
        f"{_count(load['num_speculative_tokens'], 'token')} at {_requests(load)} ({load['speed_up']:.2f} times as fast)"
        if load["num_speculative_tokens"]
        else f"nothing at {_requests(load)}"
        for load in timed
    ]
    which = f"; the launch line is for {_requests(timed[-1])}" if timed[1:] else ""
    return f"{opening} should draft {_listed(choices)}{which}."


def _free_alternatives(drafter: Result) -> list[str]:
    gains = {"N-gram lookup": ("ngram", drafter["gain_over_lookup"]), "The MTP head": ("mtp", drafter["gain_over_mtp"])}
    return [
        f'{name} accepts as much as {drafter["drafter"]} or more, and was not timed. Try vLLM\'s method "{method}" too.'
        for name, (method, gain) in gains.items()
        if gain and gain["difference"] <= 0
    ]


def _requests(load: Result) -> str:
    return _count(load["concurrency"], "request")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _listed(parts: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))
