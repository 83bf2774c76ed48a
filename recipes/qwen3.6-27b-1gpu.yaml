# Both models on one H200. On an 80 GB card, add --precision fp8.
target: Qwen/Qwen3.6-27B
device: cuda:0
accumulate: 8
