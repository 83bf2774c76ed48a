# A small drafter for SmolLM2, sized for two CPU cores. Paths start at the repository's root.
target: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/quickstart/train.jsonl
eval_data: examples/quickstart/held_out.jsonl
out: runs/quickstart
max_rows: 400
max_new_tokens: 80

layers: 1
block_size: 4
taps: [14, 22, 26, 28]

epochs: 3
batch_tokens: 256
anchors: 96
optimizer: adamw  # on a CPU, Muon would make each step much slower
lr: 2e-3
cache_features: memory
eval_every: 300
