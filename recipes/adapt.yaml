# Adapts a published drafter to a fine-tune of its target, which you name with --target. The fine-tune writes every
# reply anew. The rate and the epochs are a starting point, and have not been tuned. `--recipe adapt` suits any drafter.
init: z-lab/Qwen3.6-27B-DFlash
keep_replies: false
optimizer: adamw
lr: 1e-4
epochs: 2
