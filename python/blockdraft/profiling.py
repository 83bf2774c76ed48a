"""Where a GPU's time goes, by group of kernels."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import profiler
from torch.autograd import DeviceType

# The first pattern that a kernel's name matches decides.
_GROUPS = {
    "block convolutions": r"block_convolution",
    "selector": r"selector|top_candidates|embedding_gradient|RadixSort",
    "target attention": r"CausalMask|flash",
    "anchor attention": r"anchor|attention_kernel",
    "delta rule": r"delta|gated_norm",
    "matrix products": r"nvjet|gemm|cutlass|cublas|xmma|splitK",
    "head loss": r"head|cross_entropy|hidden_gradient|argmax|_terms",
    "optimizer": r"adamw|squared",
    "SwiGLU and gates": r"swiglu|sigmoid",
    "quantising": r"quantis|column_peaks|transpose_codes|balance_scales",
    "norms and RoPE": r"norm|rope|rotat|column_sum",
    "copies": r"^Mem|copy|Cat",
    "other": r"",
}


def profile_kernels(run: Callable[[Callable[[], None]], Any], steps: int) -> dict[str, Any]:
    """`run` takes a function to call when its `steps` begin. Times are milliseconds of one step."""
    recorder = profiler.profile(activities=[profiler.ProfilerActivity.CUDA], acc_events=True)
    run(recorder.start)
    recorder.stop()
    events = recorder.profiler.kineto_results.events()
    spans = sorted((e.start_ns(), e.end_ns(), e.name()) for e in events if e.device_type() == DeviceType.CUDA)

    groups: Counter[str] = Counter()
    kernels: Counter[str] = Counter()
    covered, reached = 0, spans[0][0]
    for start, end, name in spans:
        kernels[name] += end - start
        covered += max(end, reached) - max(start, reached)
        reached = max(end, reached)
    for name, time in kernels.items():
        groups[next(group for group, pattern in _GROUPS.items() if re.search(pattern, name, re.IGNORECASE))] += time
    return {
        "groups_ms": {name: time / steps / 1e6 for name, time in groups.most_common()},
        "kernels_ms": {name[:160]: time / steps / 1e6 for name, time in kernels.most_common(40)},
        "coverage": covered / (reached - spans[0][0]),
    }
