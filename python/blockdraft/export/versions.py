"""The oldest release of each engine that serves a drafter as it was trained, found by reading the releases' sources."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from blockdraft.export import readers
from blockdraft.export.stored import Json, Settings

# The first release of each engine that serves a variant. vLLM 0.20 and 0.21 load DFlash too, but take every tap a layer
# too early.
_FIRST_RELEASES = {
    "dflash": {"vLLM": "0.22", "SGLang": "0.5.11"},
    "dspark": {"vLLM": "0.25", "SGLang": "0.5.16"},
    "dflash2": {"vLLM": "0.28", "SGLang": "0.5.19"},
}


@dataclass(frozen=True)
class Needs:
    version: str
    feature: str

    def __str__(self) -> str:
        return f"{self.version} or later, for {self.feature}"

    def rules_out(self, version: str) -> bool:
        """A build that has no release's number, or the 0.0 or 0.1 of a checkout without tags, is trusted."""
        return (0, 2, 0) <= _numbers(version) < _numbers(self.version)


def oldest_release(engine: str, config: Json, settings: Settings) -> Needs | None:
    """None for a program or a variant whose releases were not compared."""
    if not (first := _FIRST_RELEASES.get(settings.arch, {}).get(engine)):
        return None
    features = {"vLLM": _in_vllm, "SGLang": _in_sglang}[engine](config, settings)
    return max([Needs(first, settings.variant.title), *features], key=lambda needs: _numbers(needs.version))


def _numbers(version: str) -> tuple[int, ...]:
    found = re.match(r"(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", version)
    return tuple(map(int, found.groups("0"))) if found else ()


def _in_vllm(config: Json, ours: Settings) -> Iterator[Needs]:
    sliding, in_speculators = _sliding(ours), readers.is_speculators(config)
    if any(ours.causal):
        yield Needs("0.23", "causal layers")
    if any(sliding):
        yield Needs("0.25", "sliding layers") if all(sliding) else Needs("0.26", "sliding layers beside full ones")
    if in_speculators and not ours.variant.engines_unwrap_speculators:
        if any(sliding) or any(ours.causal):
            yield Needs("0.26", "sliding_window_non_causal")
    elif ours.causal != sliding and readers.nested(config).get("causal") is None:
        yield Needs("0.28", "is_causal")
    if ours.arch == "dspark" and ours.shifted == in_speculators:  # before that, the layout decided
        yield Needs("0.27", "sample_from_anchor")
    if ours.arch == "dflash2" and in_speculators:
        yield Needs("0.29", "DFlash 2 in the speculators layout")


def _in_sglang(config: Json, ours: Settings) -> Iterator[Needs]:
    for slides, causal in zip(_sliding(ours), ours.causal, strict=True):
        if slides:
            yield Needs("0.5.14", "sliding layers") if causal else Needs("0.5.18", "bidirectional sliding layers")
        elif causal:
            yield Needs("0.5.17", "causal full layers")
    if ours.unshifted:
        yield Needs("0.5.19", "sample_from_anchor")
    if readers.is_speculators(config):
        yield Needs("1.0.1", "the speculators layout")


def _sliding(ours: Settings) -> list[bool]:
    return [window > 0 for window in ours.windows]
