"""Run in the engines' environment with OUT TARGET DRAFTER...: writes how vLLM's own code reads each drafter."""

import json
import sys
from pathlib import Path

from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig
from vllm.model_executor.models.qwen3_dflash import _resolve_layer_attention
from vllm.transformers_utils.config import set_default_rope_theta
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

ARCHS = {"DFlashDraftModel": "dflash", "DFlash2DraftModel": "dflash2", "Qwen3DSparkModel": "dspark"}


def read(target: ModelConfig, drafter: str) -> dict:
    speculation = SpeculativeConfig(
        method="dspark" if "dspark" in Path(drafter).name else "dflash",
        model=drafter,
        num_speculative_tokens=5,
        target_model_config=target,
        target_parallel_config=ParallelConfig(),
    )
    config = speculation.draft_model_config.hf_config
    set_default_rope_theta(config, default_theta=1000000)  # as its decoder layer does
    layers = [_resolve_layer_attention(config, layer) for layer in range(config.num_hidden_layers)]
    return {
        "taps": [state - 1 for state in get_eagle3_aux_layers_from_config(speculation)],
        "windows": [window or 0 for window, _ in layers],
        "causal": [causal for _, causal in layers],
        "rope_theta": config.rope_parameters["rope_theta"],
        "mask_token": getattr(config, "dflash_config", vars(config))["mask_token_id"],
        "arch": ARCHS[speculation.draft_model_config.architecture],
    }


if __name__ == "__main__":
    out, target_folder, *drafters = sys.argv[1:]
    target = ModelConfig(target_folder, skip_tokenizer_init=True, dtype="bfloat16")
    Path(out).write_text(json.dumps({drafter: read(target, drafter) for drafter in drafters}))
