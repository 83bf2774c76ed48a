"""How other programs read a drafter's config. Each function states where one departs from blockdraft's reading.

They follow the releases named in docs/serving.md; `make test-engines` compares them with those releases' own code.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from blockdraft.export import rope
from blockdraft.export.stored import Json, Settings, Target


class CannotLoad(Exception):
    """The program would stop with an error of its own."""


Reader = Callable[[Json, Settings, Target], Settings]

SPECULATORS_DSPARK = "DSparkDraftModel"  # the one architecture that SGLang reads in that layout
EMBEDDING_SCALE = "input_embedding_scale"
_NEMO_ARCHITECTURES = (["Qwen3DFlashDraftModel"], ["Qwen3DFlash2DraftModel"])


def is_speculators(config: Json) -> bool:
    return config.get("speculators_model_type") is not None


def backbone(config: Json) -> Json:
    """The part that is a transformers config."""
    return dict(config["transformer_layer_config"]) if is_speculators(config) else config


def nested(config: Json) -> Json:
    return config.get("dflash_config") or {}


def first_stated(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def stated_taps(config: Json) -> list[int] | None:
    return nested(config).get("target_layer_ids") or config.get("target_layer_ids") or None


def lacks_gemmas_scale(config: Json, target: Target) -> bool:
    stated = first_stated(nested(config).get(EMBEDDING_SCALE), config.get(EMBEDDING_SCALE))
    return stated is None and target.family.startswith("gemma")


def vllm(config: Json, ours: Settings, target: Target) -> Settings:
    ours = _with_stated_architecture(config, ours)
    _require_rope_factor(config, ours)
    ours = _with_stated_shift(config, ours, default=not is_speculators(config))
    ours = _with_nested_scales(config, ours, scales_embedding=ours.arch == "dflash2")
    if is_speculators(config):
        everywhere = first_stated(backbone(config).get("is_causal"), not config.get("sliding_window_non_causal", True))
        unwraps = ours.variant.engines_unwrap_speculators
        causal = _causal_by_layer(config, ours) if unwraps else [everywhere] * len(ours.causal)
        try:
            drafts = int(config["speculators_config"]["proposal_methods"][0]["speculative_tokens"])
        except (LookupError, TypeError, ValueError):
            raise CannotLoad("speculators_config does not give speculative_tokens") from None
        excess = max(drafts - ours.drafts, 0)  # a narrower block costs next to nothing
        ours = replace(ours, causal=causal, block_size=ours.block_size + excess)
    elif states := config.get("eagle_aux_hidden_state_layer_ids"):
        if not isinstance(states, list) or not all(isinstance(state, int) for state in states):
            raise CannotLoad("eagle_aux_hidden_state_layer_ids is not a list of layers")
        return _with_captured([state - 1 for state in states], ours)
    elif not stated_taps(config):
        return _with_captured([1, target.layers // 2 - 1, target.layers - 4], ours)  # EAGLE-3's layers
    return _with_captured(ours.taps, ours)


def sglang(config: Json, ours: Settings, target: Target) -> Settings:
    _require_layer_inputs(ours, target)
    if is_speculators(config) and config.get("architectures") != [SPECULATORS_DSPARK]:
        raise CannotLoad("it does not read this speculators layout; use `blockdraft export --format hf`")
    _require_rope_factor(config, ours)
    if not isinstance(rope.stated_scaling(backbone(config)).get("attn_factor", 1), int | float):
        raise CannotLoad("attn_factor is not a number")
    if ours.draft_vocabulary and ours.arch != "dflash":
        raise CannotLoad("it does not read a reduced vocabulary")
    ours = replace(_with_typed_windows(config, _with_stated_architecture(config, ours)), draft_vocabulary=0)
    ours = _with_stated_shift(config, ours, default=True)
    ours = _with_nested_scales(config, rope.in_sglang(backbone(config), ours), scales_embedding=False)
    return _with_captured(ours.taps, replace(ours, causal=_causal_by_layer(config, ours)))


def llama_cpp(config: Json, ours: Settings, target: Target) -> Settings:
    """Through its convert_hf_to_gguf.py."""
    _require_layer_inputs(ours, target)
    _require_rope_factor(config, ours)
    ours = _with_typed_windows(config, _with_stated_architecture(config, ours))
    ours = _with_stated_shift(config, rope.in_llama_cpp_converter(ours), default=not is_speculators(config))
    ours = _with_gemmas_embedding_scale(config, ours, target)
    if ours.variant.engines_unwrap_speculators:
        return as_gguf(backbone(config), ours, target)
    if is_speculators(config):
        raise CannotLoad("it does not read this speculators layout; use `blockdraft export --format gguf`")
    if ours.draft_vocabulary:
        raise CannotLoad("its converter reads a reduced vocabulary only for DSpark; use `blockdraft export`")
    if not stated_taps(config):
        raise CannotLoad("the config has no target_layer_ids")
    return replace(as_gguf(config, ours, target), mask_token=nested(config).get("mask_token_id"))


def llama_cpp_with_export(config: Json, ours: Settings, target: Target) -> Settings:
    """Given the file that `export` writes."""
    _require_layer_inputs(ours, target)
    return as_exported_gguf(config, ours, target)


def as_exported_gguf(config: Json, ours: Settings, target: Target) -> Settings:
    return as_gguf(config, rope.in_our_gguf(ours, target), target)


def as_gguf(config: Json, ours: Settings, target: Target) -> Settings:
    """GGUF has one causality switch for all layers."""
    if (candidates := nested(config).get("selector_top_k", 0)) * (candidates + 1) > config.get("hidden_size", 0):
        raise CannotLoad(f"the hidden size is too small for its selector of {candidates} candidates")
    causal = first_stated(config.get("is_causal"), nested(config).get("causal"), False)
    return replace(ours, causal=[causal] * len(ours.causal))


def speculators(config: Json, ours: Settings, target: Target) -> Settings:
    """The library that defines the layout. Its full layers are always bidirectional."""
    causal = not config.get("sliding_window_non_causal", ours.variant.speculators_non_causal)
    return replace(ours, causal=[causal and window > 0 for window in ours.windows], scales={})


ENGINES: dict[str, Reader] = {"vLLM": vllm, "SGLang": sglang, "llama.cpp": llama_cpp}


def _with_captured(taps: list[int], ours: Settings) -> Settings:
    """A layer is captured as the target runs: once, and in the target's order."""
    captured = sorted(set(taps))
    if len(captured) != len(ours.taps):
        raise CannotLoad(f"it would capture the layers {captured}, and fc takes {len(ours.taps)}")
    return replace(ours, taps=captured)


def _with_stated_architecture(config: Json, ours: Settings) -> Settings:
    """ModelOpt gives its DSpark drafters the architecture of DFlash."""
    if (names := config.get("architectures")) in _NEMO_ARCHITECTURES:
        raise CannotLoad(f"it does not know the architecture {names[0]}; use `blockdraft export`")
    return replace(ours, arch="dflash") if names == ["DFlashDraftModel"] and not is_speculators(config) else ours


def _with_typed_windows(config: Json, ours: Settings) -> Settings:
    """For a program that takes no window from ModelOpt's "use_swa" alone."""
    is_typed = not nested(config).get("use_swa") or "sliding_attention" in (config.get("layer_types") or [])
    return ours if is_typed or is_speculators(config) else replace(ours, windows=[0] * len(ours.windows))


def _with_stated_shift(config: Json, ours: Settings, *, default: bool) -> Settings:
    """For DSpark, engines look only at the top level."""
    return replace(ours, unshifted=ours.variant.shifted and not config.get("sample_from_anchor", default))


def _with_nested_scales(config: Json, ours: Settings, *, scales_embedding: bool) -> Settings:
    """Scaling and capping keep the order of the logits, so they matter only where a selector adds to them."""

    def is_kept(key: str) -> bool:
        if key == EMBEDDING_SCALE:
            return scales_embedding and key in nested(config)
        return ours.arch == "dflash" or key in nested(config)

    return replace(ours, scales={key: value for key, value in ours.scales.items() if is_kept(key)})


def _with_gemmas_embedding_scale(config: Json, ours: Settings, target: Target) -> Settings:
    """llama.cpp's converter takes it for a drafter that states no scale. vLLM and SGLang read raw rows."""
    if not lacks_gemmas_scale(config, target):
        return ours
    return replace(ours, scales=ours.scales | {EMBEDDING_SCALE: round(backbone(config)["hidden_size"] ** 0.5, 2)})


def _causal_by_layer(config: Json, ours: Settings) -> list[bool]:
    stated = backbone(config).get("is_causal")
    is_metas = config.get("model_type") == "muse_glimmer_assistant"
    return [first_stated(stated, window > 0 and not is_metas) for window in ours.windows]


def _require_rope_factor(config: Json, ours: Settings) -> None:
    if ours.rope_scaling and rope.stated_scaling(backbone(config)).get("factor") is None:
        raise CannotLoad("the scaled RoPE has no factor")


def _require_layer_inputs(ours: Settings, target: Target) -> None:
    if target.family == "qwen2":
        raise CannotLoad("it captures no layers of a Qwen2 target for DFlash")
    if target.layers - 1 in ours.taps:
        raise CannotLoad("it captures the inputs of layers, so it cannot tap the last one")
