"""What runs show of themselves: self-contained pages, and optionally TensorBoard and Weights & Biases."""

from blockdraft.report.comparison import write_comparison
from blockdraft.report.page import write_report

__all__ = ["write_comparison", "write_report"]
