# Adapts a published drafter to a fine-tune of its target, which you name with --target. The fine-tune writes every
# reply anew. The rate and the epochs are a starting point, and have not been tuned.
init: z-lab/Qwen3.6-27B-DFlash
keep_replies: false
lr: 1e-4
epochs: 2
