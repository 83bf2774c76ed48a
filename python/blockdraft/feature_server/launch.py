"""The command that starts a feature server for a run."""

import json
import shlex

STORAGE = "/dev/shm/blockdraft-states"


def launch_line(model: str, layer_ids: list[int], context: int) -> str:
    """With prefix caching, some releases of vLLM leave out the states of the tokens that they found cached."""
    extraction = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": layer_ids}},
    }
    transfer = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": STORAGE},
    }
    configs = ["--speculative-config", json.dumps(extraction), "--kv-transfer-config", json.dumps(transfer)]
    return shlex.join(["vllm", "serve", model, *configs, "--max-model-len", str(context), "--no-enable-prefix-caching"])
