# DSpark's published block and loss, here for Qwen3-8B. Its 0.9 of the L1 distance is 1.8 of total variation.
target: Qwen/Qwen3-8B
arch: dspark
block_size: 7
loss: ce:0.1,tv:1.8
weighting: decay
gamma: 4
