"""The command with which each engine serves a target and its drafter."""

import json
import shlex
from pathlib import Path

from blockdraft.adapters.joined_folder import has_tokenizer
from blockdraft.export import readers
from blockdraft.export.stored import Json, Settings, StoredDrafter, Target

MERGED_MODEL = "MERGED_MODEL"  # stands for the target where an engine cannot apply its adapter
EXPORTED_DRAFTER = "EXPORTED_DRAFTER"  # stands for a checkpoint, which an engine reads only after `export`
_VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def lines_without_drafter(target: Target) -> dict[str, str]:
    return {
        "vLLM": f"vllm serve {shlex.join(_in_vllm(target))}",
        "SGLang": f"python -m sglang.launch_server --model-path {shlex.join(_in_sglang(target))}",
        "llama.cpp": "llama-server -m target.gguf",
    }


def launch_lines(
    layout: str, config: Json, settings: Settings, target: Target, drafter: str, drafts: int | None = None
) -> dict[str, str]:
    """The command of each engine that serves this layout of the drafter as it was trained, or with other `drafts`."""
    drafts, method = drafts or settings.drafts, settings.variant.engine_method
    speculation = json.dumps({"method": method, "model": drafter, "num_speculative_tokens": drafts})
    path = shlex.quote(drafter)
    flags = {
        "vLLM": f"--speculative-config {shlex.quote(speculation)}",
        "SGLang": f"--speculative-algorithm {method.upper()} "
        f"--speculative-draft-model-path {path} --speculative-num-draft-tokens {drafts + 1}",
        "llama.cpp": f"-md {path} --spec-type draft-{method} --spec-draft-n-max {drafts}",
    }

    def serves(engine: str) -> bool:
        try:
            read = readers.llama_cpp_with_export if layout == "gguf" else readers.ENGINES[engine]
            return read(config, settings, target) == settings
        except readers.CannotLoad:
            return False

    engines = ["llama.cpp"] if layout == "gguf" else ["vLLM", "SGLang"]
    plain = lines_without_drafter(target)
    return {engine: f"{plain[engine]} {flags[engine]}" for engine in engines if serves(engine)}


def lines_for_drafts(stored: StoredDrafter, name: str | Path, drafts: int) -> dict[str, str]:
    """For the drafter that `open_drafter` found by `name`. With 0 drafts it is left out."""
    if not drafts:
        return {engine: line for engine, line in lines_without_drafter(stored.target).items() if engine != "llama.cpp"}
    if not (path := Path(name).expanduser()).is_dir():
        drafter = str(name)  # a Hub id
    else:
        drafter = str(stored.folder) if stored.folder.is_relative_to(path) else EXPORTED_DRAFTER
    layout = "speculators" if readers.is_speculators(stored.config) else "hf"
    return launch_lines(layout, stored.config, stored.settings, stored.target, drafter, drafts)


def launch_notes(target: Target, lines: dict[str, str]) -> list[str]:
    """What `lines_for_drafts` cannot say."""
    if not lines:
        return ["No engine serves the drafter as it is stored. `blockdraft check` says why."]
    notes = adapter_notes(target, lines)
    if any(EXPORTED_DRAFTER in line for line in lines.values()):
        notes.append(f"`{EXPORTED_DRAFTER}` is the folder that `blockdraft export` writes from the checkpoint.")
    return notes


def older_vllm_notes(lines: dict[str, str], drafts: int) -> list[str]:
    """Those releases reserve `drafts` - 1 of a step's tokens for each sequence, and by default have 8 for each."""
    if "vLLM" not in lines or drafts <= 8:
        return []
    return [
        f"vLLM before 0.28 refuses {drafts} drafts at its default limits. "
        "For it, add `--max-num-seqs 256 --max-num-batched-tokens 8192`."
    ]


def adapter_notes(target: Target, lines: dict[str, str]) -> list[str]:
    """What the launch lines cannot say of a target that is an adapter."""
    if not target.lora:
        return []
    notes = []
    if any("--enable-lora" in line for line in lines.values()):
        name = Path(target.name).name
        notes.append(f"A request must name the adapter, as `{name}` in vLLM and `{target.base}:{name}` in SGLang.")
    merged = f"`{target.base}` with the adapter merged, as PEFT's `merge_and_unload` gives it"
    if any(MERGED_MODEL in line for line in lines.values()):
        notes.append(f"`{MERGED_MODEL}` is {merged}. That engine cannot apply this adapter itself.")
    if "llama.cpp" in lines:
        notes.append(f"Convert `target.gguf` from {merged}.")
    return notes


def _in_vllm(target: Target) -> list[str]:
    if not (lora := target.lora):
        return [target.name]
    rank = max((update.rank for update in lora.updates.values()), default=0)
    if not _engines_can_apply_adapter(target) or rank > _VLLM_LORA_RANKS[-1]:
        return [MERGED_MODEL]
    flags = ["--max-lora-rank", str(next(limit for limit in _VLLM_LORA_RANKS if limit >= rank))]
    return [*_with_lora(target, "--lora-modules"), *flags, *(["--tokenizer", target.name] * has_tokenizer(lora.folder))]


def _in_sglang(target: Target) -> list[str]:
    """It scales every update by lora_alpha / r, and says nothing of the keys that it passes over."""
    if not (lora := target.lora):
        return [target.name]
    if not _engines_can_apply_adapter(target) or any(
        map(lora.config.get, ("use_rslora", "rank_pattern", "alpha_pattern"))
    ):
        return [MERGED_MODEL]
    return [*_with_lora(target, "--lora-paths"), *(["--tokenizer-path", target.name] * has_tokenizer(lora.folder))]


def _engines_can_apply_adapter(target: Target) -> bool:
    """They take no module that was saved whole, and give the drafter the base's own embedding and head."""
    lora = target.lora
    return bool(lora and not lora.copies and not lora.changes_tables and target.base != target.name)


def _with_lora(target: Target, flag: str) -> list[str]:
    revision = ["--revision", target.revision] if target.revision else []
    return [target.base, *revision, "--enable-lora", flag, f"{Path(target.name).name}={target.name}"]
