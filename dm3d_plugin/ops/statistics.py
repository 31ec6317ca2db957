"""BatchNorm's running statistics, for the kernels and loops that take its place."""

from typing import Any

from torch import Tensor


def track_statistics(norm: Any, mean: Tensor, variance: Tensor, rows: int) -> None:
    """Update `norm` as its own forward pass would, from the `mean` and biased `variance` [C] of so many `rows`."""
    norm.running_mean.lerp_(mean, norm.momentum)
    norm.running_var.lerp_(variance * (rows / (rows - 1)), norm.momentum)
    norm.num_batches_tracked.add_(1)
