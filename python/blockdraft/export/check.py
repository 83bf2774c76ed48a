"""Finds what would lower a drafter's acceptance in a serving engine without any error there."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from blockdraft.data.tokenizer import Tokenizer
from blockdraft.drafters import open_drafter
from blockdraft.errors import UserError
from blockdraft.export import readers, rope
from blockdraft.export.card import read_figures
from blockdraft.export.stored import Settings, StoredDrafter, Target
from blockdraft.export.versions import Needs, oldest_release
from blockdraft.hub import TargetName
from blockdraft.mask_token import MaskFindings
from blockdraft.model_files import read_json
from blockdraft.settings import DataSettings

_LABELS = {
    "taps": "the tapped layers (target_layer_ids)",
    "windows": "the layers' windows (sliding_window, layer_types)",
    "causal": "the layers' causality within a block (is_causal)",
    "rope_theta": "the RoPE base (rope_theta)",
    "rope_scaling": "the RoPE scaling (rope_scaling)",
    "scales": "the scales of the embedding and the logits",
    "unshifted": "whether the anchor's slot is idle (sample_from_anchor: false)",
    "mask_token": "the mask token (mask_token_id)",
    "block_size": "the block size (block_size)",
    "arch": "the kind of drafter (architectures)",
    "draft_vocabulary": "the size of the reduced vocabulary (draft_vocab_size)",
}
SHORT_WINDOW = (
    "A bidirectional layer's window is shorter than the block. It hides later slots too, here and in vLLM, but not in "
    "llama.cpp. To serve it there, adapt it with `blockdraft train --init` and a --window of at least the block size."
)
_ORDINARY = "a piece of ordinary text"


@dataclass(frozen=True)
class Diagnosis:
    problems: list[str]
    engines: dict[str, str]  # what each would do
    settings: Settings | None  # None if blockdraft refuses the drafter
    notes: list[str] = field(default_factory=list)  # what could not be checked
    oldest_releases: dict[str, Needs] = field(default_factory=dict)  # of the engines that load it


def check_drafter(target: TargetName, drafter: str | Path) -> list[str]:
    return diagnose(target, drafter).problems


def diagnose(
    target: TargetName, drafter: str | Path, data: DataSettings | None = None, *, engine: str | None = None
) -> Diagnosis:
    """The mask token is looked for in `data`, or else in what the drafter's model card says of its training data.

    With an `engine`, the problems are only those that could set it apart from blockdraft.
    """
    found = Target.find(target)
    with open_drafter(drafter, target) as folder:
        return _diagnose(found, folder, data, engine)


def _diagnose(found: Target, folder: Path, data: DataSettings | None, engine: str | None) -> Diagnosis:
    read_json(folder / "config.json")  # without one, the mistake is in the command and not in a drafter
    try:
        stored = StoredDrafter(folder, found)
    except UserError as refusal:
        return Diagnosis([str(refusal)], dict.fromkeys(readers.ENGINES, "not judged"), None)

    mask = _mask_findings(stored, data)
    problems = [*edits(stored), *_ambiguities(stored), *([] if engine else _mask_problems(mask, found))]
    programs = dict(readers.ENGINES)
    if readers.is_speculators(stored.config):
        programs["speculators"] = readers.speculators
    engines, oldest = {}, {}
    for name, read in ({engine: programs[engine]} if engine else programs).items():
        try:
            wrong = misreadings(name, read(stored.config, stored.settings, found), stored.settings)
        except readers.CannotLoad as reason:
            engines[name] = f"stops with an error: {reason}"
        else:
            engines[name] = "runs, and misreads it" if wrong else "reads the config as blockdraft does"
            problems += [f"{problem} {_remedy(name, stored)}" for problem in wrong]
            if needs := oldest_release(name, stored.config, stored.settings):
                oldest[name] = needs
    problems += [
        f"The drafter's {name} is not the target's. vLLM and llama.cpp use the drafter's, SGLang and blockdraft the "
        "target's. Name the target that it was trained for, or adapt it to this one with `blockdraft train --init`."
        for name in stored.foreign_vocabulary()
    ]
    notes = [*_unchecked(mask), *_resizing(stored), *_context_limits(stored)]
    return Diagnosis(problems, engines, stored.settings, notes, oldest)


def misreadings(reader: str, theirs: Settings, ours: Settings) -> list[str]:
    return [f"{reader} would take {label} to be {a}, not {b}." for label, a, b in _differences(theirs, ours)]


def edits(stored: StoredDrafter) -> Iterator[str]:
    """Settings of config.json that are no longer those with which the weights were written."""
    if written := stored.settings_when_written():
        now = replace(stored.settings, block_size=max(stored.settings.block_size, written.block_size))
        for label, stated, trained in _differences(now, written):
            yield f"By config.json, {label} would be {stated}, but the weights were written with {trained}. Restore it."


def _differences(one: Settings, other: Settings) -> Iterator[tuple[str, Any, Any]]:
    for key, value in asdict(one).items():
        if value != getattr(other, key):
            yield _LABELS[key], *_differing_parts(value, getattr(other, key))


def _differing_parts(one: Any, other: Any) -> tuple[Any, Any]:
    if not isinstance(one, dict):
        return one, other
    return dict(sorted(one.items() - other.items())) or "none", dict(sorted(other.items() - one.items())) or "none"


def _remedy(reader: str, stored: StoredDrafter) -> str:
    ours, written = stored.settings, stored.settings_when_written()
    if reader == "SGLang" and ours.draft_vocabulary:
        return "Serve it elsewhere, or widen its vocabulary with `blockdraft train --init`."
    if len(set(ours.causal)) > 1:
        trained_so = written and written.causal == ours.causal
        return (
            "Only the z-lab layout with no causality key, under vLLM or SGLang, has causal sliding layers beside "
            "bidirectional full ones. "
        ) + ("Serve it there." if trained_so else 'If all were trained bidirectional, add "is_causal": false.')
    if reader != "llama.cpp" and ours.taps != sorted(ours.taps):
        return "It captures layers in ascending order, so train with ascending --taps."
    if readers.EMBEDDING_SCALE in ours.scales and (reader, ours.arch) != ("vLLM", "dflash2"):
        return f"Only llama.cpp, and vLLM for DFlash 2, apply {readers.EMBEDDING_SCALE}. Serve it there."
    if reader == "llama.cpp" and readers.lacks_gemmas_scale(stored.config, stored.target):
        return (
            f"For Gemma, its converter assumes that scale, and vLLM and SGLang assume 1. State the "
            f"{readers.EMBEDDING_SCALE} of training in dflash_config. `eval` with each shows which that was."
        )
    if reader == "llama.cpp" and rope.in_llama_cpp_converter(ours) != ours:
        if rope.in_our_gguf(ours, stored.target) == ours:
            return "That is its converter's doing. `blockdraft export --format gguf` keeps the scaling."
        return "No GGUF file for this target can hold it. `blockdraft train --init --rope-scaling` changes it."
    return "`blockdraft export --format hf` writes a config that leaves no doubt."


def _ambiguities(stored: StoredDrafter) -> Iterator[str]:
    """Keys that are missing, or that contradict their other spelling."""
    found, ours = stored.ambiguities(), stored.settings
    for pair in found.contradictions:
        yield (
            f"{pair.key} is {pair.value} but {pair.other_key} is {pair.other_value}, and engines and their versions "
            "differ in which they read. Set both to the value of training."
        )
    if found.lacks_rope_theta:
        yield "There is no rope_theta, so engines assume a RoPE base of 1e4 or 1e6. State the base of training."
    if found.has_mrope_section:
        yield "The RoPE settings hold the target's mrope_section, and a drafter takes only the base. Remove it."
    if ours.window_hides_later_slots:
        yield SHORT_WINDOW
    if found.lacks_block_size:
        yield f"There is no block_size, so {ours.block_size} is assumed. State the block size of training."
    if found.lacks_taps:
        yield f"There are no target_layer_ids, so engines guess. If {ours.taps} were tapped, add them to dflash_config."
    if stored.target.layers - 1 in ours.taps:
        yield (
            f"Layer {stored.target.layers - 1} is tapped, the target's last, which some programs take before the final "
            "norm and some after. Train with other --taps, or lower the ids by 1 if they count the embedding."
        )


def _resizing(stored: StoredDrafter) -> Iterator[str]:
    size = readers.backbone(stored.config).get("vocab_size") or stored.target.vocabulary
    if size != stored.target.vocabulary:
        yield (
            f"The drafter has a vocabulary of {size:,} and the target one of {stored.target.vocabulary:,}, which "
            "engines may not accept. `blockdraft export` writes it for this target."
        )


def _context_limits(stored: StoredDrafter) -> Iterator[str]:
    if stored.settings.rope_type != "yarn":
        return
    scaling = stored.settings.rope_scaling
    reach = int(scaling["original_max_position_embeddings"] * scaling["factor"])
    if reach < stored.target.max_positions:
        yield (
            f"The drafter's YaRN reaches {reach:,} of the target's {stored.target.max_positions:,} positions, and vLLM "
            "serves no longer a context with it."
        )


def _mask_findings(stored: StoredDrafter, data: DataSettings | None) -> MaskFindings:
    """What can be measured here replaces what training recorded. The target's weights are not downloaded for it."""
    from blockdraft.data.occurrences import occurrences_in
    from blockdraft.embedding import Embedding

    token = stored.settings.mask_token or 0
    mask = _recorded_findings(stored.folder, token)
    if embedding := Embedding.find(stored.target.folder):
        mask = replace(mask, relative_norm=embedding.relative_norm(token))
    if data and data.data:
        seen = occurrences_in(data, Tokenizer(stored.target.folder, data))
        mask = replace(mask, occurrences=int(seen.counts[token]), scanned_tokens=seen.scanned)
    return mask


def _recorded_findings(folder: Path, token: int) -> MaskFindings:
    try:
        recorded = MaskFindings(**read_figures(folder)["mask_token"])
        list(recorded.faults())  # a card may have been edited
    except (LookupError, TypeError, ValueError):
        return MaskFindings(token)
    return recorded if recorded.token == token else MaskFindings(token)


def _unchecked(mask: MaskFindings) -> Iterator[str]:
    if mask.relative_norm is None:
        yield "The mask token's embedding was not checked, because the target's weights are not on this machine."
    if mask.occurrences is None:
        yield "Whether the mask token occurs in your data was not checked. Name the data with --data."


def _mask_problems(mask: MaskFindings, target: Target) -> Iterator[str]:
    yield from mask.faults()
    role = _role_of_token(mask.token, target)
    if role and not (role == _ORDINARY and mask.last_resort):
        yield (
            f"The mask token {mask.token} is {role}, so the drafter cannot tell it from a slot to fill. "
            "Train with --mask-token-id set to a reserved row of the embedding."
        )


def _role_of_token(token: int, target: Target) -> str | None:
    """None for a token that never occurs in a conversation."""
    if token in target.named_tokens:
        return "a stop, pad or other named token of the target"
    if not (target.folder / "tokenizer.json").is_file():
        return None
    tokenizer = read_json(target.folder / "tokenizer.json")
    text = next((added["content"] for added in tokenizer.get("added_tokens", []) if added["id"] == token), None)
    if text is None:
        return _ORDINARY if token in range(len(tokenizer["model"]["vocab"])) else None
    config, template = target.folder / "tokenizer_config.json", target.folder / "chat_template.jinja"
    keys = read_json(config) if config.is_file() else {}
    uses = [str(keys.get(key)) for key in ("chat_template", "bos_token", "eos_token", "pad_token")]
    uses += [template.read_text(encoding="utf-8", errors="replace")] if template.is_file() else []
    return f"{text}, which the tokenizer or chat template writes" if any(text in use for use in uses) else None
