"""What `eval` prints. The chain comes first, since that is what engines serve."""

from collections.abc import Callable, Iterator
from typing import Any

Result = dict[str, Any]
Columns = dict[str, dict[str, str]]  # cells, by their column's heading and then their row's


def sections(result: Result) -> Iterator[str]:
    drafters = result["drafters"]
    names = [f"drafter {number}" for number in range(1, len(drafters) + 1)] if drafters[1:] else ["chain"]
    named = dict(zip(names, drafters, strict=True))
    yield _headline(result, named)
    chains = {name: drafter["methods"][0] for name, drafter in named.items()}
    free = {"n-gram lookup": result["lookup"], "MTP head": result["mtp"]}
    yield _table("", {name: _breakdown(each) for name, each in (chains | free).items() if each})
    yield _table("paired gain (95%)", dict(_gains(named)))
    yield _block_sizes(named)
    for name, drafter in named.items():
        yield from _trees_and_speed(drafter, name if drafters[1:] else "")
    if "server" in result:
        yield _server_beside_replay(result["server"])
    if "recommendation" in result:
        for name, drafter in named.items():
            yield _loads(drafter["advice"], name if drafters[1:] else "")
        yield _recommendation(result["recommendation"])


def _method(budget: int) -> str:
    return f"tree {budget}" if budget else "chain"


def _figure(group: Result) -> str:
    if group["acceptance_length"] is None:
        return "-"
    interval = " ({:.2f}-{:.2f})".format(*group["interval"]) if group["interval"] else ""
    return f"{group['acceptance_length']:.2f}{interval}"


def _difference(group: Result) -> str:
    if group["difference"] is None:
        return "-"
    interval = " ({:+z.2f} to {:+z.2f})".format(*group["interval"]) if group["interval"] else ""
    return f"{group['difference']:+z.2f}{interval}"


def _table(corner: str, columns: Columns, order: Callable[[str], int] | None = None) -> str:
    labels = list(dict.fromkeys(label for column in columns.values() for label in column))
    rows = [[corner, *columns]]
    for label in sorted(labels, key=order) if order else labels:
        rows.append([label, *(column.get(label, "-") for column in columns.values())])
    return _aligned(rows)


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _headline(result: Result, named: dict[str, Result]) -> str:
    replies = f"on {result['prompts']:,} prompts ({result['cut_off']:,} replies cut off)"
    if len(named) > 1:
        legend = [f"{name}: {drafter['drafter']}" for name, drafter in named.items()]
        return "\n".join([f"Acceptance lengths with the chain, {replies}.", *legend])
    tree = f", and the {_method(result['tree_budget'])} {_figure(result)}" if result["tree_budget"] else ""
    mtp = f", the target's MTP head {result['mtp']['acceptance_length']:.2f}" if result["mtp"] else ""
    return (
        f"Acceptance length {_figure(result['methods'][0])} with the chain, {replies}. "
        f"N-gram lookup gets {result['lookup_acceptance_length']:.2f}{mtp}{tree}."
    )


def _breakdown(method: Result) -> dict[str, str]:
    return {
        "tokens / rounds (95%)": _figure(method),
        "mean of replies": f"{method['mean_of_replies']:.2f}",
        **{group["source"]: _figure(group) for group in method["by_source"]},
        **{"context {from}-{to}".format_map(group): _figure(group) for group in method["by_context"]},
    }


def _gains(named: dict[str, Result]) -> Iterator[tuple[str, dict[str, str]]]:
    for name, drafter in named.items():
        gains = [drafter["gain_over_lookup"], drafter["gain_over_mtp"], *drafter["gain_over_drafters"]]
        for baseline, gain in zip(["lookup", "MTP", *named], gains, strict=False):
            if not gain:
                continue
            by_source = {group["source"]: _difference(group) for group in gain["by_source"]}
            yield f"{name} - {baseline}", {"all sources": _difference(gain), **by_source}


def _block_sizes(named: dict[str, Result]) -> str:
    columns = {
        name: {str(size["drafts"]): _figure(size) for size in drafter["by_block_size"]}
        for name, drafter in named.items()
    }
    if heads := [size for drafter in named.values() if drafter["mtp"] for size in drafter["mtp"]["by_drafts"]]:
        columns["MTP head"] = {str(size["drafts"]): _figure(size) for size in heads}
    return _table("drafts in a round", columns, order=int)


def _trees_and_speed(drafter: Result, title: str) -> Iterator[str]:
    methods = {_method(method["tree_budget"]): method for method in drafter["methods"]}
    if trees := {name: _breakdown(method) for name, method in methods.items() if method["tree_budget"]}:
        yield _table(title, trees)

    rows = [["accepted at draft", *map(str, range(1, len(methods["chain"]["by_position"]) + 1))]]
    for name, method in methods.items():
        rows.append([f"{title} {name}".lstrip(), *(f"{share:.0%}" for share in method["by_position"])])
    yield _aligned(rows)

    if speed := drafter.get("speed"):
        rows = [[f"{speed['device']}, prompts: {speed['prompts']}", "tokens/s", "ms a round", "speed-up"]]
        for name, timing in zip(["plain", *methods], [speed["plain"], *speed["methods"]], strict=True):
            times = f"{timing['tokens_per_second']:,.1f}", f"{timing['round_ms']:.2f}"
            rows.append([f"{title} {name}".lstrip(), *times, f"{timing.get('speed_up', 1):.2f}"])
        best = _method(speed["best_tree_budget"]) if speed["speed_up"] > 1 else "plain decoding"
        yield f"{_aligned(rows)}\nFastest: {best}."


def _server_beside_replay(server: Result) -> str:
    engine = " ".join(filter(None, (server["engine"], server["version"])))
    lines = [
        f"{engine} gets {server['acceptance_length']:.2f} with {server['drafts']} drafts in a round, and blockdraft "
        f"{server['replayed_acceptance_length']:.2f} on the same replies. The gap of {server['gap']:+z.1%} is "
        f"{'within' if server['agrees'] else 'beyond'} the noise of {server['noise']:.1%}."
    ]
    if server["agrees"]:
        return "\n".join([*lines, *(f"problem: {problem}" for problem in server["problems"])])
    return "\n".join([*lines, "The likeliest causes:", *(f"- {cause}" for cause in server["causes"])])


def _loads(advice: list[Result], title: str) -> str:
    def cell(option: Result) -> str:
        return "{tokens_per_second:,.0f} ({speed_up:.2f})".format_map(option) if option["speed_up"] else "too large"

    columns = {
        f"{load['concurrency']:,} at once": {str(option["drafts"]): cell(option) for option in load["by_drafts"]}
        for load in advice
    }
    caption = "Tokens/s of all requests (speed-up) in blockdraft's own engine. A serving engine's times will differ."
    return f"{caption}\n{_table(f'{title} drafts in a round'.lstrip(), columns)}"


def _recommendation(recommendation: Result) -> str:
    first_line = list(recommendation["launch"].values())[:1]  # vLLM's, if that serves the drafter
    return "\n".join([*recommendation["notes"], recommendation["sentence"], *first_line])
