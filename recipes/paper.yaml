# The DFlash paper's recipe, here for Qwen3-8B. The paper gives no batch size; 8 rows a step is SpecForge's.
target: Qwen/Qwen3-8B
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
clip: 1
