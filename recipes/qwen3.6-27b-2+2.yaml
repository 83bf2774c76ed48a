# Four cards of 80 GB or more.
target: Qwen/Qwen3.6-27B
target_devices: [cuda:0, cuda:1]
drafter_devices: [cuda:2, cuda:3]
accumulate: 8
