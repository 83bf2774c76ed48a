"""Python's arguments for two processes on this machine, which meet on loopback."""

TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
