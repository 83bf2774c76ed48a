"""A few layers of real models' shapes on a GPU, against transformers."""

import pytest
import torch
from blockdraft.engine import engine
from devices import NEEDS_GPU
from quantised_models import save_mxfp4
from tiny_models import LENGTHS, from_config, random_rows, randomise, reference, save_official, tiny_config

pytestmark = NEEDS_GPU

_HYBRID = {
    "num_hidden_layers": 3,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_27B = _HYBRID | {
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
}
_35B = _HYBRID | {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 16,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_8B = {
    "num_hidden_layers": 2,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
_GLIMMER = _8B | {
    "hidden_size": 6656,
    "intermediate_size": 19968,
    "num_key_value_heads": 2,
    "sliding_window": 70,
    "post_norm_eps": 1e-8,
}
_GEMMA_31B = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 4,
    "sliding_window": 70,
    "final_logit_softcapping": 30.0,
}
_GEMMA_26B = _GEMMA_31B | {
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "num_experts": 16,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
_GPT_OSS = {
    "num_hidden_layers": 2,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 70,
    "num_local_experts": 8,
    "num_experts_per_tok": 4,
}
ROWS = random_rows([*LENGTHS, 86])


def make_model(family, keys):
    with torch.device("cuda"):
        model = from_config(tiny_config(family, **keys), dtype=torch.bfloat16, attn_implementation="eager")
    return randomise(model).eval()


def outputs_of(model):
    return [torch.cat(part).float().cpu() for part in zip(*(reference(model, row) for row in ROWS), strict=True)]


def errors(outputs, exact):
    return [((torch.as_tensor(a) - b).norm() / b.norm()).item() for a, b in zip(outputs, exact, strict=True)]


def run(folder, kernels):
    backend = engine.Backend("cuda", "bf16", kernels, None)
    target = engine.Target(folder, backend)
    outputs = target.forward(ROWS, range(target.config["layers"]))
    assert not [op for op, path in backend.paths().items() if "ATen" in path]
    return outputs


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_5", _27B),
        ("qwen3_5_moe", _35B),
        ("qwen3", _8B),
        ("mistral", _8B | {"sliding_window": 70}),
        ("muse_glimmer", _GLIMMER),
        ("gemma4", _GEMMA_31B),
        ("gemma4_moe", _GEMMA_26B),
        ("gpt_oss", _GPT_OSS),
    ],
)
def test_bf16_is_as_close_to_fp32_as_transformers_bf16(family, keys, tmp_path):
    model = make_model(family, keys)
    (save_mxfp4 if family == "gpt_oss" else save_official)(model, tmp_path)
    narrow = outputs_of(model)
    exact = outputs_of(model.float())
    theirs = errors(narrow, exact)
    slack = 2 if any("experts" in key for key in keys) else 1.2  # a rounding may change a token's experts
    for kernels in ("auto", "portable"):
        ours = errors(run(tmp_path, kernels), exact)
        print(f"{family}, {kernels}: taps and logits are off by {ours}, transformers' by {theirs}")
        assert all(mine < slack * bound for mine, bound in zip(ours, theirs, strict=True))

    taps, _ = engine.Target(tmp_path, engine.Backend("cuda", "bf16", "auto", None)).forward_by_token(
        ROWS[-1], range(keys["num_hidden_layers"]), prompt=65
    )
    assert errors([taps[65:]], [exact[0][65 - len(taps) :]])[0] < slack * theirs[0]


@pytest.mark.parametrize(("family", "keys"), [("qwen3_5", _27B), ("qwen3_5_moe", _35B)])
def test_fp8_checkpoint(family, keys, tmp_path):
    model = make_model(family, keys | {"num_hidden_layers": 2}).float()
    save_official(model, tmp_path, fp8_scales=torch.bfloat16)
    exact = outputs_of(model)
    for kernels in ("auto", "portable"):
        ours = errors(run(tmp_path, kernels), exact)
        print(f"{family} in FP8, {kernels}: taps and logits are off by {ours}")
        assert max(ours) < 0.15  # activations are rounded to FP8 too, by about 3% in each GEMM
