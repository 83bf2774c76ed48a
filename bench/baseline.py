"""Times the PyTorch baseline of `blockdraft bench`, and prints one line of JSON for each half of a step.

The drafter is SpecForge's, with FlexAttention and its own chunked loss and optimizer. The target is transformers',
with flash-linear-attention, and stops after its last tap. Both are compiled, which neither project does by default.
A step takes the sum of its halves' times. bench/vllm_prefill.py times vLLM as the target's half.

    python bench/baseline.py qwen3-8b
    python bench/baseline.py qwen3.6-27b --part delta-rule
"""

import argparse
import gc
import importlib.util
import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import nn

Step = Callable[[], torch.Tensor]

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
HYBRID_PERIOD = 4  # three delta-rule layers, then attention


@dataclass(frozen=True)
class Workload:
    hidden: int
    mlp: int
    vocabulary: int
    layers: int
    heads: int
    drafter_heads: int
    taps: tuple[int, ...]
    kv_heads: int = 8
    head_size: int = 128
    family: str = "qwen3"
    drafter_layers: int = 5
    window: int | None = None  # of all the drafter's layers but the last
    tokens: int = 4096
    anchors: int = 512
    block_size: int = 16
    dtype: torch.dtype = torch.bfloat16

    @property
    def hybrid(self) -> bool:
        return self.family == "qwen3_5"


QWEN_27B = Workload(
    hidden=5120,
    mlp=17408,
    vocabulary=248320,
    layers=64,
    heads=24,
    kv_heads=4,
    head_size=256,
    family="qwen3_5",
    drafter_heads=32,
    taps=(1, 16, 31, 46, 61),
    window=2048,
)
WORKLOADS = {
    "qwen3.6-27b": QWEN_27B,
    "qwen3.6-27b-long": replace(QWEN_27B, tokens=8192, anchors=1024, block_size=32),
    "qwen3-8b": Workload(
        hidden=4096, mlp=12288, vocabulary=151936, layers=36, heads=32, drafter_heads=32, taps=(1, 9, 17, 25, 33)
    ),
    "qwen3-0.6b": Workload(
        hidden=1024, mlp=3072, vocabulary=151936, layers=28, heads=16, drafter_heads=16, taps=(1, 7, 13, 19, 25)
    ),
    "gemma-4-31b": Workload(
        hidden=5376,
        mlp=21504,
        vocabulary=262144,
        layers=60,
        heads=32,
        kv_heads=16,
        head_size=256,
        family="gemma4",
        drafter_heads=32,
        taps=(1, 15, 29, 43, 57),
    ),
}


def on_gpu() -> bool:
    return torch.get_default_device().type == "cuda"


def compile_modules(model: nn.Module, *suffixes: str) -> None:
    for module in model.modules():
        if type(module).__name__.endswith(suffixes):
            module.forward = torch.compile(module.forward)


def sizes_of(workload: Workload) -> dict[str, Any]:
    return {"hidden_size": workload.hidden, "intermediate_size": workload.mlp, "vocab_size": workload.vocabulary}


def target_config(workload: Workload, layers: int) -> transformers.PreTrainedConfig:
    sizes = sizes_of(workload) | {
        "num_hidden_layers": layers,
        "num_attention_heads": workload.heads,
        "num_key_value_heads": workload.kv_heads,
        "head_dim": workload.head_size,
    }
    if workload.family == "gemma4":
        full_layers = {"attention_k_eq_v": True, "num_global_key_value_heads": 4}
        return transformers.Gemma4TextConfig(**sizes, **full_layers, sliding_window=1024, hidden_size_per_layer_input=0)
    if not workload.hybrid:
        return transformers.Qwen3Config(**sizes)
    return transformers.Qwen3_5TextConfig(**sizes, linear_num_key_heads=16, linear_num_value_heads=48)


def compile_convolution() -> None:
    from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

    # Without the package, transformers would take a slow path and only warn.
    importlib.import_module("fla.ops.gated_delta_rule")
    modeling.causal_conv1d_fn = torch.compile(modeling.causal_conv1d_fn)


@torch.compiler.disable
def gemma_attention(_module, q, k, v, _mask, scaling, sliding_window=None, **_):
    """Flash attention within windows, where transformers' SDPA would take a mask. It has no heads of 512."""
    if sliding_window:
        by_token = (each.transpose(1, 2) for each in (q, k, v))
        sizes, window = (q.size(2), k.size(2)), {"window_size_left": sliding_window - 1, "window_size_right": 0}
        flash = torch.ops.aten._flash_attention_forward
        return flash(*by_token, None, None, *sizes, 0.0, True, False, scale=scaling, **window)[0], None
    k, v = (each.repeat_interleave(q.size(1) // each.size(1), 1) for each in (k, v))
    return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling).transpose(1, 2), None


def as_graph(step: Step) -> Step:
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()

    def launch(_owner_of_weights: Step = step) -> torch.Tensor:
        graph.replay()
        return result

    return launch


def target_step(workload: Workload) -> Step:
    model = transformers.AutoModel.from_config(target_config(workload, workload.layers), dtype=workload.dtype).eval()
    del model.layers[max(workload.taps) + 1 :]
    if workload.family == "gemma4" and on_gpu():
        transformers.AttentionInterface.register("gemma", gemma_attention)
        model.config._attn_implementation = "gemma"
    compile_modules(model, "MLP", "RMSNorm", "RMSNormGated", "Attention")
    if workload.hybrid:
        compile_convolution()
    tapped: list[torch.Tensor] = []
    for tap in workload.taps:
        model.layers[tap].register_forward_hook(lambda _layer, _inputs, output: tapped.append(output))
    ids = torch.randint(workload.vocabulary, (1, workload.tokens))
    no_masks = dict.fromkeys(model.config.layer_types)  # or one is built under capture, and attention slows

    @torch.no_grad()
    def step() -> torch.Tensor:
        tapped.clear()
        model(input_ids=ids, attention_mask=no_masks, use_cache=False)
        return torch.cat(tapped, dim=-1)

    return as_graph(step) if on_gpu() and not workload.hybrid else step


def drafter_config(workload: Workload) -> transformers.Qwen3Config:
    early = "sliding_attention" if workload.window else "full_attention"
    return transformers.Qwen3Config(
        **sizes_of(workload),
        num_hidden_layers=workload.drafter_layers,
        num_attention_heads=workload.drafter_heads,
        num_key_value_heads=8,
        head_dim=128,
        layer_types=[early] * (workload.drafter_layers - 1) + ["full_attention"],
        sliding_window=workload.window,
        use_sliding_window=workload.window is not None,
        block_size=workload.block_size,
        num_target_layers=workload.layers,
        dflash_config={"target_layer_ids": list(workload.taps)},
    )


def skip_package_init(name: str) -> None:
    """Lets the package's modules be imported without running its __init__."""
    if name not in sys.modules:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def drafter_step(workload: Workload) -> Step:
    skip_package_init("specforge.modeling.draft")  # it imports every other method, and their dependencies
    from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
    from specforge.modeling.draft.dflash import DFlashDraftModel
    from specforge.optimizer import BF16Optimizer

    attention = "flex_attention" if on_gpu() else "sdpa"  # FlexAttention has no backward pass on the CPU
    drafter = DFlashDraftModel._from_config(
        drafter_config(workload), dtype=workload.dtype, attn_implementation=attention
    )
    compile_modules(drafter, "MLP", "RMSNorm")
    head = nn.Linear(workload.hidden, workload.vocabulary, bias=False, dtype=workload.dtype)
    embedding = nn.Embedding(workload.vocabulary, workload.hidden, dtype=workload.dtype)
    model = OnlineDFlashModel(
        drafter,
        head.requires_grad_(False),
        embedding.requires_grad_(False),
        mask_token_id=workload.vocabulary - 1,
        block_size=workload.block_size,
        attention_backend=attention,
        num_anchors=workload.anchors,
        loss_decay_gamma=7,
    )
    optimizer = BF16Optimizer(drafter, lr=1e-4, max_grad_norm=1, total_steps=1000)
    ids = torch.randint(workload.vocabulary, (1, workload.tokens))
    taps = torch.randn(1, workload.tokens, len(workload.taps) * workload.hidden, dtype=workload.dtype)
    trained = torch.ones(1, workload.tokens)

    def step() -> torch.Tensor:
        loss, _, _ = model(ids, taps, trained)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def delta_rule_step(workload: Workload) -> Step:
    """One layer's rule alone: no convolution, no norms, and 16 key heads that the 48 value heads share."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(1, workload.tokens, *shape, dtype=torch.bfloat16)

    queries, keys = (nn.functional.normalize(random(16, 128), dim=-1) for _ in range(2))
    values, decay, beta = random(48, 128), nn.functional.logsigmoid(random(48).float()), random(48).sigmoid()
    return as_graph(lambda: chunk_gated_delta_rule(queries, keys, values, g=decay, beta=beta)[0])


PARTS = {"target": target_step, "drafter": drafter_step, "delta-rule": delta_rule_step}


def build(part: str, workload: Workload, device: str) -> Step:
    # A default device slows every call, so it is set only here.
    with torch.device(device):
        return PARTS[part](workload)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def measure(step: Step, steps: int, device: str) -> dict[str, Any]:
    backend = torch.get_device_module(device)
    for _ in range(2):
        step()
    backend.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        result = step()
    backend.synchronize()
    figures: dict[str, Any] = {"ms": round((time.perf_counter() - start) / steps * 1e3, 3), "steps": steps}
    if not result.isfinite().all():
        raise SystemExit("The step's result is not finite, so its time means nothing")
    if device == "cuda":
        figures |= {"peak_gib": round(backend.max_memory_allocated() / 2**30, 1), "card": backend.get_device_name()}
        backend.reset_peak_memory_stats()
    return figures


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--part", choices=PARTS, help="time only this; by default, the target and then the drafter")
    parser.add_argument("--steps", type=int, default=8, help="timed, after two that are not (default: %(default)s)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--precision", choices=DTYPES, default="bf16")
    parser.add_argument("--tokens", type=int, help="instead of the workload's")
    parser.add_argument("--anchors", type=int, help="instead of the workload's")
    return parser.parse_args()


def chosen_workload(name: str, arguments: argparse.Namespace) -> Workload:
    workload = WORKLOADS[name]
    tokens, anchors = arguments.tokens or workload.tokens, arguments.anchors or workload.anchors
    return replace(workload, tokens=tokens, anchors=anchors, dtype=DTYPES[arguments.precision])


def main() -> None:
    arguments = parse_arguments()
    torch._dynamo.config.automatic_dynamic_shapes = False  # every shape gets kernels of its own
    torch._dynamo.config.recompile_limit = 64
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    parts = [arguments.part] if arguments.part else ["target", "drafter"]
    runs = [(name, part) for name in arguments.workloads for part in parts]
    for name, part in runs:
        workload = chosen_workload(name, arguments)
        figures = measure(build(part, workload, arguments.device), arguments.steps, arguments.device)
        print(json.dumps({"workload": name, "part": part} | figures), flush=True)
        release_memory()


if __name__ == "__main__":
    main()
