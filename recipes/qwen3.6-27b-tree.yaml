# Long blocks, for tree decoding. The plan places it on whatever GPUs there are.
target: Qwen/Qwen3.6-27B
block_size: 32
anchors: 1024
batch_tokens: 8192
accumulate: 8
