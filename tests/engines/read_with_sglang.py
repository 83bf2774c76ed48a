"""Run in the engines' environment with OUT TARGET DRAFTER...: writes how SGLang's own code reads each drafter."""

import json
import sys
from pathlib import Path

from sglang.srt.hf_transformers import get_config, get_rope_config
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.models.dflash import _get_dflash_layer_attention_params
from sglang.srt.speculative.dflash_utils import parse_dflash_draft_config
from sglang.srt.speculative.dspark_components.dspark_config import parse_dspark_draft_config


def read(target_layers: int, drafter: str) -> dict | None:
    try:
        config = get_config(drafter, trust_remote_code=False)
        parsed = parse_dflash_draft_config(draft_hf_config=config)
        layers = [_get_dflash_layer_attention_params(config, layer) for layer in range(parsed.require_num_layers())]
    except ValueError:
        return None
    if "dspark" in Path(drafter).name:
        dspark = parse_dspark_draft_config(draft_hf_config=config)
        assert (dspark.target_layer_ids, dspark.mask_token_id) == (parsed.target_layer_ids, parsed.mask_token_id)
        assert (dspark.gamma, dspark.require_markov()) == (parsed.block_size, True)
    return {
        "taps": parsed.resolve_target_layer_ids(target_num_layers=target_layers),
        "windows": [reach + 1 for reach, _ in layers],  # it keeps the reach to the left, or -1
        "causal": [kind == AttentionType.DECODER for _, kind in layers],
        "rope_theta": get_rope_config(config)[0],
        "mask_token": parsed.mask_token_id,
        "block_size": parsed.block_size,
    }


if __name__ == "__main__":
    out, target_folder, *drafters = sys.argv[1:]
    layers = get_config(target_folder, trust_remote_code=False).num_hidden_layers
    Path(out).write_text(json.dumps({drafter: read(layers, drafter) for drafter in drafters}))
