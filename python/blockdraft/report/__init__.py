"""What a run shows of itself: one self-contained page, and optionally TensorBoard and Weights & Biases."""

from blockdraft.report.page import write_report

__all__ = ["write_report"]
