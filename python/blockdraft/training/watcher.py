"""Earlier names of what blockdraft.training.observer defines."""

from blockdraft.training.observer import Json, describe_kernels
from blockdraft.training.observer import Observer as Watcher

__all__ = ["Json", "Watcher", "describe_kernels"]
