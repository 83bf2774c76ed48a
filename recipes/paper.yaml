# The DFlash paper's recipe, here for Qwen3-8B. The paper gives no batch size; 8 rows a step is SpecForge's.
# `--recipe paper` is the same for any target.
target: Qwen/Qwen3-8B
recipe: paper
layers: 5
block_size: 16
batch_tokens: 3072
anchors: 512
accumulate: 8
epochs: 6
loss: ce
weighting: decay
gamma: 7
optimizer: adamw
lr: 6e-4
warmup: 0.04
schedule: cosine
weight_decay: 0
clip: 1
copy_share: 0
