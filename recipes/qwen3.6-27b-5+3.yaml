# Eight cards of 80 GB or more, split about as the work is.
target: Qwen/Qwen3.6-27B
target_devices: [cuda:0, cuda:1, cuda:2, cuda:3, cuda:4]
drafter_devices: [cuda:5, cuda:6, cuda:7]
accumulate: 9
