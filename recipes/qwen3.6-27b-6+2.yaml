# Eight cards of 80 GB or more. Half the anchors leave the two drafter workers about half the work.
target: Qwen/Qwen3.6-27B
target_devices: [cuda:0, cuda:1, cuda:2, cuda:3, cuda:4, cuda:5]
drafter_devices: [cuda:6, cuda:7]
anchors: 256
accumulate: 12
