"""Sums over the differences between each row's neighbours and the row itself."""

import torch
from torch import Tensor

from .backend import at_least_float32, use_cpu_loops
from .neighbours import Neighbours
from .resampling import gather_reference


def difference_means(x: Tensor, neighbours: Neighbours) -> Tensor:
    """[2, T, C] the means over j of x_j - x_i and of |x_j - x_i|, for `x` [T, C]."""
    if neighbours.use_kernels(x):
        return torch.ops.dm3d.difference_moments(x, neighbours.index, neighbours.edges, neighbours.bounds, False)
    if use_cpu_loops(wide := at_least_float32(x)):
        from .cpu.differences import DifferenceMoments

        return DifferenceMoments.apply(wide, neighbours.index, False).to(x.dtype)
    differences = gather_reference(x, neighbours.index) - x[:, None]
    return torch.stack([differences.mean(1), differences.abs().mean(1)])


def difference_moments(x: Tensor, neighbours: Neighbours) -> Tensor:
    """[T, 2] the means over j and over the channels of x_j - x_i and of its square, in at least float32."""
    if neighbours.use_kernels(x):
        partial = torch.ops.dm3d.difference_moments(x, neighbours.index, neighbours.edges, neighbours.bounds, True)
        return partial.sum(2).T / x.shape[1]
    x = at_least_float32(x)
    if use_cpu_loops(x):
        from .cpu.differences import DifferenceMoments

        return DifferenceMoments.apply(x, neighbours.index, True).squeeze(2).T
    differences = (gather_reference(x, neighbours.index) - x[:, None]).flatten(1)
    return torch.stack([differences.mean(1), differences.square().mean(1)], 1)
