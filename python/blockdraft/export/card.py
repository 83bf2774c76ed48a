"""The model card. Its front matter holds the measured figures, so that they follow the drafter through exports."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from blockdraft.export.launch import adapter_notes, launch_lines, older_vllm_notes
from blockdraft.export.stored import Json, Settings, StoredDrafter, Target
from blockdraft.export.versions import oldest_release
from blockdraft.hub import TargetName
from blockdraft.report.records import read_settings

CARD = "README.md"
_FIGURES = (
    "acceptance_length",
    "lookup_acceptance_length",
    "held_out",
    "steps",
    "tokens",
    "longest_row",
    "temperature",
    "acceptance_by_position",
    "mask_token",
)


def write_model_card(folder: Path, target: TargetName, figures: Mapping[str, Any]) -> None:
    """For the z-lab drafter in `folder`. `figures` is a run's summary."""
    stored = StoredDrafter(folder, Target.find(target))
    settings, data = _run_settings(folder) | (figures.get("settings") or {}), figures.get("data") or {}
    known = {"temperature": settings.get("temperature"), "longest_row": data.get("longest_row"), **figures}
    measured = {key: known[key] for key in _FIGURES if known.get(key) is not None}
    lines = launch_lines("hf", stored.config, stored.settings, stored.target, ".")
    card = model_card(stored.config, stored.settings, stored.target, measured | {"target": stored.target.name}, lines)
    (folder / CARD).write_text(card, encoding="utf-8")


def _run_settings(folder: Path) -> Json:
    """Those of the run that holds this drafter, if one does. Its summary has only the engine's."""
    run = folder.resolve().parent
    return read_settings(run) if (run / "metrics.jsonl").is_file() else {}


def read_figures(folder: Path) -> Json:
    """Those of a card that blockdraft wrote. Anyone else's card has none."""
    try:
        front = yaml.safe_load((folder / CARD).read_text(encoding="utf-8").split("\n---\n")[0])
        figures = dict(front["blockdraft"])
        _measurements(figures)
    except (OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
        return {}
    return figures


def model_card(
    config: Json, settings: Settings, target: Target, figures: Json, lines: dict[str, str], gguf: str | None = None
) -> str:
    """`gguf` is the file's name, for a drafter that is one file and not a folder."""
    front: Json = {"tags": [settings.arch, "speculative-decoding", "blockdraft"]}
    if not Path(target.name).is_absolute():
        front["base_model"] = target.name
    if figures:
        front["blockdraft"] = figures
    layers = [
        f"{f'window {window}' if window else 'full'} {'causal' if causal else 'bidirectional'}"
        for window, causal in zip(settings.windows, settings.causal, strict=True)
    ]
    shape = {
        "Block size": settings.block_size,
        "Layers": ", ".join(layers),
        "Tapped target layers, from 0": ", ".join(map(str, settings.taps)),
        "RoPE base": f"{settings.rope_theta:,.0f}",
        **({"RoPE scaling": _describe_scaling(settings.rope_scaling)} if settings.rope_scaling else {}),
        **{f"`{key}`": f"{value:g}" for key, value in settings.scales.items()},
        "Mask token": settings.mask_token,
    }
    launches = []
    for engine, line in lines.items():
        launches.append(f"{engine}:\n\n```sh\n{line}\n```")
        if needs := oldest_release(engine, config, settings):
            launches.append(f"It needs {engine} {needs}.")
    sections = [
        f"---\n{yaml.safe_dump(front, default_flow_style=None, sort_keys=False)}---",
        f"# {settings.variant.title} drafter for `{target.name}`",
        "It drafts a block of tokens in one pass for the target to verify, with the target's embedding and head.",
        *([f"The target is a LoRA adapter on `{target.base}`."] if target.lora else []),
        _table("Setting", shape),
        "## Measurements",
        *_measurements(figures),
        "## Serving",
        *(["From this folder.", *launches] if launches else ["`blockdraft check` says why no engine serves it."]),
        *older_vllm_notes(lines, settings.drafts),
        *adapter_notes(target, lines),
        "## Uploading",
        "From this folder, with your account and the repository's name in place of `USER/REPO`:",
        f"```sh\n{_upload_lines(gguf)}\n```",
    ]
    return "\n\n".join(sections) + "\n"


def _describe_scaling(scaling: Json) -> str:
    length = scaling.get("original_max_position_embeddings")
    return f"{scaling['rope_type']}, by {scaling['factor']:g}" + (f" from {length:,} tokens" if length else "")


def _upload_lines(gguf: str | None) -> str:
    """A GGUF file's folder may hold anything else, so only the file and its card go."""
    paths = [(f"./{gguf}",), (f"./{gguf}.md", CARD)] if gguf else [(".", ".")]
    return "\n".join(shlex.join(["hf", "upload", "USER/REPO", *each]) for each in paths)


def _measurements(figures: Json) -> list[str]:
    rows: Json = {}
    if "acceptance_length" in figures:
        prompts = "held-out" if figures.get("held_out") else "training"
        rows[f"Acceptance length (tokens per target pass) on {prompts} prompts"] = f"{figures['acceptance_length']:.2f}"
    if "lookup_acceptance_length" in figures:
        rows["Acceptance length of n-gram lookup, which needs no drafter"] = (
            f"{figures['lookup_acceptance_length']:.2f}"
        )
    if shares := figures.get("acceptance_by_position"):
        rows["Acceptance by position in the block"] = ", ".join(f"{share:.0%}" for share in shares)
    rows |= {f"Training {key}": f"{figures[key]:,}" for key in ("steps", "tokens") if key in figures}
    if "longest_row" in figures:
        rows["Longest trained row, in tokens"] = f"{figures['longest_row']:,}"
    if "temperature" in figures:
        # Replies that came with the data were written at a temperature that the run cannot know.
        rows["Temperature of the replies that the run wrote"] = f"{figures['temperature']:g}"
    advice = "`blockdraft eval` measures it on your own prompts."
    if not rows:
        return [f"None came with this drafter. {advice}"]
    return [_table("Figure", rows), f"From `blockdraft train` with the target `{figures['target']}`. {advice}"]


def _table(heading: str, rows: Json) -> str:
    return "\n".join([f"| {heading} | Value |", "|---|---|", *(f"| {key} | {value} |" for key, value in rows.items())])
