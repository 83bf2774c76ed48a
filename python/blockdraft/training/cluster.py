"""The processes that torchrun starts for one run."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from blockdraft.errors import UserError

# The others wait while the first process prepares data. One that dies closes its sockets, which ends the wait at once.
_PATIENCE = timedelta(days=7)
_LOST_CONTACT = "Lost contact with another process of this run. Its own log has the cause."
_CANNOT_CONNECT = (
    "The processes of this run cannot connect. They meet through Gloo, which listens where the host's name resolves, "
    "and that may be a loopback address. Set GLOO_SOCKET_IFNAME to the interface that joins the machines, as in "
    "GLOO_SOCKET_IFNAME=eth0. torch.distributed reported:"
)


@dataclass
class Cluster:
    rank: int = 0
    size: int = 1
    process_group: str = ""  # for gradients and weights
    local_rank: int | None = None
    messages: distributed.ProcessGroup | None = None  # for `gather`
    local_size: int = 0  # the processes on this machine, if the launcher says

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: Any = None) -> list[Any]:
        """Waits for every process. Values travel as JSON, because torch would pickle them."""
        if self.size == 1:
            return [value]
        text = bytearray(json.dumps(value).encode())
        longest = torch.tensor(len(text))
        try:
            distributed.all_reduce(longest, distributed.ReduceOp.MAX, self.messages)
            own = torch.frombuffer(text.ljust(int(longest)), dtype=torch.uint8)
            texts = [torch.empty_like(own) for _ in range(self.size)]
            distributed.all_gather(texts, own, self.messages)
        except RuntimeError as error:
            raise UserError(_LOST_CONTACT) from error
        return [json.loads(each.numpy().tobytes()) for each in texts]

    def broadcast(self, content: bytearray) -> None:
        """Fills it with the first process's, which has the same length."""
        try:
            distributed.broadcast(torch.frombuffer(content, dtype=torch.uint8), 0, self.messages)
        except RuntimeError as error:
            raise UserError(_LOST_CONTACT) from error


@contextmanager
def join_cluster(stall_timeout: float) -> Iterator[Cluster]:
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        yield Cluster()
        return
    backends = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    try:
        distributed.init_process_group("gloo", timeout=_PATIENCE)
        group = distributed.new_group(backend=backends, timeout=timedelta(seconds=stall_timeout + 5))
        cluster = Cluster(group.rank(), group.size(), group.group_name, int(os.environ.get("LOCAL_RANK", 0)))
        cluster.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
        cluster.messages = distributed.new_group(timeout=_PATIENCE)
    except RuntimeError as error:
        raise UserError(f"{_CANNOT_CONNECT}\n{error}") from error
    try:
        yield cluster
    finally:
        # Its threads take the GIL to free a message, which aborts a Python that is exiting. This joins them.
        distributed.destroy_process_group(cluster.messages)
        cluster.messages = None
    distributed.destroy_process_group()  # after an error it could wait for a process that is gone
