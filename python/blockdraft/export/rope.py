"""Scaled RoPE, as SGLang and llama.cpp read it. vLLM, `speculators` and z-lab's code read it as transformers does."""

import math
from dataclasses import replace

from blockdraft.export.stored import Json, Settings, Target

# llama.cpp reads no other values for a drafter, whatever its file says.
_LLAMA_CPP_YARN = {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": True}


def stated_scaling(model: Json) -> Json:
    """The section of a transformers config that counts."""
    return model.get("rope_scaling") or model.get("rope_parameters") or {}


def yarn_growth(factor: float, rate: float = 1) -> float:
    """The attention factor of a YaRN that states none."""
    return 1 + 0.1 * rate * math.log(factor) if factor > 1 else 1.0


def in_sglang(model: Json, ours: Settings) -> Settings:
    """It ignores attention_factor, has an attn_factor of its own, and takes an mscale of 0 as it stands."""
    if ours.rope_type != "yarn":
        return ours
    stated, factor = stated_scaling(model), ours.rope_scaling["factor"]
    growth = yarn_growth(factor)
    if stated.get("mscale") is not None and stated.get("mscale_all_dim") is not None:
        growth = yarn_growth(factor, stated["mscale"]) / yarn_growth(factor, stated["mscale_all_dim"])
    return _with_attention_factor(ours, growth * stated.get("attn_factor", 1))


def in_llama_cpp_converter(ours: Settings) -> Settings:
    """It drops Llama 3's scaling, and of YaRN's keys only the factor and the original length take effect."""
    if ours.rope_type == "llama3":
        return replace(ours, rope_scaling={})
    if ours.rope_type == "yarn":
        return _with_attention_factor(_with_llama_cpp_yarn(ours), yarn_growth(ours.rope_scaling["factor"]))
    return ours


def in_our_gguf(ours: Settings, target: Target) -> Settings:
    """What the keys cannot say goes into a table of frequencies, which llama.cpp ignores beside M-RoPE."""
    if fits_gguf_keys(ours) or not target.has_mrope:
        return ours
    return _with_llama_cpp_yarn(ours) if ours.rope_type == "yarn" else replace(ours, rope_scaling={})


def fits_gguf_keys(ours: Settings) -> bool:
    return ours == _with_llama_cpp_yarn(ours) if ours.rope_type == "yarn" else ours.rope_type != "llama3"


def _with_llama_cpp_yarn(ours: Settings) -> Settings:
    return replace(ours, rope_scaling=ours.rope_scaling | _LLAMA_CPP_YARN)


def _with_attention_factor(ours: Settings, theirs: float) -> Settings:
    if math.isclose(theirs, ours.rope_scaling["attention_factor"], rel_tol=1e-6):
        return ours
    return replace(ours, rope_scaling=ours.rope_scaling | {"attention_factor": theirs})
