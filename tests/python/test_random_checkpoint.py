"""The model folders that the benchmarks give to blockdraft and to vLLM."""

import pytest
from baseline import WORKLOADS
from blockdraft.engine import engine
from random_checkpoint import QWEN_WORKLOADS, write_config
from transformers import AutoConfig


@pytest.mark.parametrize("name", QWEN_WORKLOADS)
def test_a_config_has_its_workloads_sizes(name, tmp_path):
    write_config(WORKLOADS[name], tmp_path)
    config, workload = engine.target_config(tmp_path), WORKLOADS[name]
    assert (config["layers"], config["hidden"]) == (workload.layers, workload.hidden)


def test_the_hybrid_asks_vllm_for_states_in_fp32_as_the_real_model_does(tmp_path):
    write_config(WORKLOADS["qwen3.6-27b"], tmp_path)
    assert AutoConfig.from_pretrained(tmp_path).text_config.mamba_ssm_dtype == "float32"
