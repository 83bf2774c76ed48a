# Adapts a published drafter to a fine-tune of its target, which you name with --target. The fine-tune writes every
# reply anew. The rate is low, for a target that has changed little, and has not been tuned. For any drafter and other
# text, use `--recipe adapt`.
init: z-lab/Qwen3.6-27B-DFlash
keep_replies: false
optimizer: adamw
lr: 1e-4
epochs: 2
