"""Whether an engine took as many rounds as the replay of its own replies, and if not, why that may be."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from blockdraft.export import Diagnosis
from blockdraft.served.measuring import Served

LEAST_NOISE = 0.03


def compare(served: Served, result: dict[str, Any], diagnosis: Diagnosis, temperature: float) -> dict[str, Any]:
    """`result` is the drafter's replay, and `diagnosis` what `check` finds for this engine."""
    counts, sizes = served.counts, result["by_block_size"]
    replayed = min(sizes, key=lambda size: abs(size["drafts"] - counts.drafts))
    length = counts.tokens / max(counts.rounds, 1)
    gap = length / replayed["acceptance_length"] - 1
    # Both saw the same text, so only rounding differs. It flips a draft here and there, which matters in few rounds.
    noise = max(LEAST_NOISE, replayed["rounds"] ** -0.5)
    problems = [*_outdated(served, diagnosis), *diagnosis.problems]
    causes = [*problems, *_other_causes(served, replayed["drafts"], gap, temperature)]
    return {
        "engine": served.engine,
        "version": served.version,
        "acceptance_length": length,
        **asdict(counts),
        "replayed_acceptance_length": replayed["acceptance_length"],
        "gap": gap,
        "noise": noise,
        "agrees": abs(gap) <= noise,
        "problems": problems,
        "causes": causes if abs(gap) > noise else [],
    }


def _outdated(served: Served, diagnosis: Diagnosis) -> Iterator[str]:
    needs = diagnosis.oldest_releases.get(served.engine)
    if needs and served.version and needs.rules_out(served.version):
        yield f"{served.engine} {served.version} is too old for this drafter, which needs {needs}. Upgrade it."


def _other_causes(served: Served, replayed_drafts: int, gap: float, temperature: float) -> Iterator[str]:
    """Those that `check` cannot see, the likeliest first."""
    if replayed_drafts != served.counts.drafts:
        yield (
            f"The server drafts {served.counts.drafts} tokens a round, and the nearest block that can be replayed has "
            f"{replayed_drafts}. Launch it with that many."
        )
    if temperature > 0 and gap > 0:
        yield "At a temperature an engine may sample its drafts, and then accepts more. Compare at --temperature 0."
    yield (
        "The server may hold another drafter, or a copy of this one with other settings, such as taps that are off by "
        "one. Run `blockdraft check` on what it was launched with, or export it again."
    )
    yield "The server's target may differ from --target, by its quantisation, revision or adapter."
    if served.engine == "llama.cpp" and gap < 0:
        yield "--spec-draft-p-min or --spec-draft-n-min may be cutting its drafts short."
