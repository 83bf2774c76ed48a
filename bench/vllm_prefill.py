"""Times vLLM's prefill as the target's half of the baseline, and prints one line of JSON as bench/baseline.py does.

    python bench/vllm_prefill.py qwen3.6-27b

Training stops after the last tap, so vLLM is charged only for that share of its layers. It is not asked for the hidden
states. Both choices favour it.
"""

import argparse
import json
from typing import Any

from baseline import WORKLOADS
from random_checkpoint import QWEN_WORKLOADS
from replies import Workload, model_folder, open_vllm, seconds_in_vllm

ROWS = 16


def time_prefill(model: Any, name: str) -> dict[str, Any]:
    workload = WORKLOADS[name]
    prompts = Workload(2 * ROWS, workload.tokens, 1).draw_prompts(workload.vocabulary)
    seconds_in_vllm(model, prompts[: ROWS // 4], [1] * (ROWS // 4), temperature=0.0)
    seconds = seconds_in_vllm(model, prompts[ROWS:], [1] * ROWS, temperature=0.0)
    ms = seconds / ROWS * 1e3 * (max(workload.taps) + 1) / workload.layers
    return {"workload": name, "part": "target in vLLM", "ms": round(ms, 3), "steps": ROWS}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=QWEN_WORKLOADS)
    chosen = parser.parse_args().workload
    print(json.dumps(time_prefill(open_vllm(model_folder(chosen)), chosen)))
